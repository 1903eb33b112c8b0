"""Where a run's data comes from: its env or source, the envs that it is judged in, and its dataset."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from lightning_rl.buffers.decoding import Images, picture_bytes
from lightning_rl.collect.source import Source
from lightning_rl.core import credentials, names
from lightning_rl.core.aliases import StateDict
from lightning_rl.datasets.columns import check_columns, given_space
from lightning_rl.datasets.dataset import open_dataset
from lightning_rl.datasets.pieces import Dataset, Selection
from lightning_rl.datasets.split import split
from lightning_rl.datasets.tables import listing
from lightning_rl.datasets.transitions import Transitions
from lightning_rl.envs.adapted import AdaptedEnv, Reads
from lightning_rl.envs.codec import Codec, CodedEnv
from lightning_rl.envs.factory import EnvFactory
from lightning_rl.envs.faults import EnvWarnings
from lightning_rl.envs.wrappers import time_limit
from lightning_rl.errors import ConfigError, check_range, suggestion
from lightning_rl.needs import Needs
from lightning_rl.pipeline.config import DataConfig
from lightning_rl.pipeline.resuming import keeps_apart
from lightning_rl.specs import EnvSpec, Space

_HELD_OUT = 0.3
_REPLAY_LIMIT = 100_000
#: An unset `batch_size` is halved until a minibatch has this many bytes of a dataset's pictures, or rows.
_MOST_PICTURES, _FEWEST_ROWS = 128 << 20, 8
_REPLACEABLE = ("env", "env_kwargs", "wrappers", "vectorize", "players", "opponent")
#: The arguments that mean something only with an env or only with a dataset, and their values if unset.
_FOR_ENVS = dict.fromkeys(EnvFactory.arguments()) | {
    "wrappers": (),
    "vectorize": "copies",
    "action_repeat": 1,
}
_FOR_COLLECTORS = {"share_env": False, "workers": 0, "asynchronous": False}
_FOR_DATASETS = (
    "columns",
    "held_out",
    "dataset_share",
    "dataset_workers",
    "observation_space",
    "action_space",
)


class Inputs:
    """Made from `RLDataModule`'s arguments.

    Attributes:
        factory: Makes the env that trains, if there is one.
        source: The user's, which then takes that env's place.
        first: Between `open_env` and `release`: one env from it, unless a collector has taken that over.
        spec: The spaces.
        rows: The dataset, from `read` until a pipeline has it.
        images: Those of its images that stay in their files.
        training: Its transitions to learn from.
        by_loss: Whether held-out episodes give a loss, since no return can be estimated.
        held_out: Its episodes for `val` and for `test`, or a sample of them if they are large.
        record: Which episodes are on which side, and the fingerprint of `training`, for the agent to keep.
        horizon: The steps of its longest episode.
        codec: The actor's, if it has one.
        own_metrics: What an adapted or coded env adds to `info_metrics`.
        variants: The kinds of episode that evaluation takes in turn.
    """

    spec: EnvSpec
    codec: Codec | None = None
    images: Images | None = None
    by_loss = False

    def __init__(self, given: Mapping[str, Any]) -> None:
        env, self.dataset = given["env"], given["dataset"]
        self._options = {name: given[name] for name in _FOR_ENVS}
        self.factory = None if env is None else EnvFactory.of(given)
        self.source = None if given["source"] is None else names.part("source", given["source"], Source)
        self._others = {stage: self._factories(stage, given[f"{stage}_envs"]) for stage in ("val", "test")}
        self._check(given)
        self._columns = check_columns(given["columns"] or {})
        spaces = {
            kind: given_space(f"{kind}_space", given[f"{kind}_space"]) for kind in ("observation", "action")
        }
        self.spaces = {kind: space for kind, space in spaces.items() if space}
        default = _HELD_OUT if env is None and self.source is None else 0
        self._has_share = given["held_out"] is not None
        self.share = check_range("held_out", given["held_out"] if self._has_share else default, 0, 1)
        self._wants_sharing, self.env_warnings = given["share_env"], EnvWarnings()
        for_env = names.describe({name: given[name] for name in ("env", "env_kwargs", "wrappers")})
        self._logs_in = bool(credentials.variables(credentials.hide(for_env)))
        self.first: Any = None
        self.rows: Dataset | None = None
        self.training: Selection | None = None
        self.held_out: dict[str, Transitions] = {}
        self._held: list[np.ndarray] = []
        self.record: dict[str, Any] = {}
        self.horizon = 0
        self.own_metrics: tuple[str, ...] = ()
        self.variants = 1

    def _check(self, given: Mapping[str, Any]) -> None:
        if self.factory is None and self.dataset is None and self.source is None:
            raise ConfigError("env is required, unless a dataset or a source is given.")
        for name, value in (_FOR_COLLECTORS | {"offline": False}).items():
            if self.source is not None and (given[name] or False) != value:
                raise ConfigError(f"{name} applies to the envs that we step, and source takes their place.")
        for name in (name for name in _FOR_DATASETS if given[name] is not None):
            if self.dataset is None:
                raise ConfigError(f"{name} applies to a dataset, and none is given.")
            if self.has_spaces and name.endswith("_space"):
                raise ConfigError(f"{name} is the env's own. It applies to a dataset without an env.")
        unset: dict[str, Any] = _FOR_COLLECTORS | {"hindsight": 0}
        unset |= {"offline": given["offline"] or None} if self.source is None else {}
        if not any(self._others.values()):
            unset |= _FOR_ENVS | {"info_metrics": None} | ({"info_keys": ()} if self.source is None else {})
        for name, value in unset.items():
            if self.factory is None and given[name] != value and (given[name] or given[name] is False):
                hint = " To decode a dataset's videos, set dataset_workers." if name == "workers" else ""
                raise ConfigError(f"{name}={given[name]} needs an env, and none is given.{hint}")
        if given["best_of"] and not self.factories("test"):
            raise ConfigError("best_of samples the episodes of a test, which needs an env.")
        for stage, default in (("val", 10), ("test", 100)):
            if not self.factories(stage) and given[f"{stage}_episodes"] not in (0, default):
                raise ConfigError(
                    f"{stage}_episodes counts episodes played in an env. For a dataset, set held_out."
                )
            if self._others[stage] and not given[f"{stage}_episodes"]:
                raise ConfigError(f"{stage}_envs would not be used with {stage}_episodes=0.")

    def _factories(self, stage: str, envs: Any) -> dict[str, EnvFactory]:
        argument, factories = f"{stage}_envs", {}
        form = f"{argument} must give a name to each env, as in {{spring: {{env_kwargs: ...}}}}"
        if not isinstance(envs or {}, Mapping):
            raise ConfigError(f"{form}; got {envs!r}.")
        for name, changes in (envs or {}).items():
            if not isinstance(changes, Mapping) or name in ("", *_REPLACEABLE):
                raise ConfigError(f"{form}; got {name}: {changes!r}.")
            if (key := next((key for key in changes if key not in _REPLACEABLE), None)) is not None:
                hint = suggestion(str(key), _REPLACEABLE)
                raise ConfigError(f"{argument}.{name}: {key} is none of {', '.join(_REPLACEABLE)}.{hint}")
            with _about(f"{argument}.{name}"):
                factories[str(name)] = EnvFactory.of(self._options | dict(changes))
        return factories

    def factories(self, stage: str) -> dict[str, EnvFactory]:
        """The envs of `val` or `test`, by name. The training env's like has an empty one."""
        return self._others[stage] or ({"": self.factory} if self.factory else {})

    @property
    def has_spaces(self) -> bool:
        """Whether an env or a source gives the spaces, which are else inferred from the dataset."""
        return self.factory is not None or self.source is not None

    @property
    def is_shared(self) -> bool:
        """Whether one env must both train and evaluate."""
        return bool(self.factory and (self._wants_sharing or self.factory.kept is not None))

    def translate_with(self, codec: Codec | None) -> None:
        """From now on, envs and the dataset pass through an actor's codec, or through none."""
        self.codec = codec
        for factory in self._all_factories():
            if factory.codec is not codec:
                factory.codec, factory.kept = codec, None
        if codec:
            if self.source is not None or self.spaces or (self._has_share and self.share):
                raise ConfigError(
                    "source, held_out, observation_space and action_space do not apply to this actor, which "
                    "translates the values itself. To judge it on other data, use val_envs and test_envs."
                )
            self.share = 0

    def _all_factories(self) -> list[EnvFactory]:
        others = [factory for envs in self._others.values() for factory in envs.values()]
        return [*others, self.factory] if self.factory else others

    def open_env(self, settings: DataConfig, needs: Needs | None) -> int:
        """Make one env if there is any, and take its spaces. Returns how many envs a rank has."""
        self.release()
        summed = dict.fromkeys(needs.info_keys if needs else (), "sum")
        for factory in self._all_factories():
            clash = (name for name, how in settings.info_metrics.items() if summed.get(name, how) != how)
            if factory.action_repeat > 1 and (name := next(clash, None)):
                raise ConfigError(f"info_metrics: under action_repeat, the agent needs the sum of {name}.")
            factory.combined = {**settings.info_metrics, **summed}
            stored = tuple(dict.fromkeys((*settings.info_keys, *summed)))
            logged = tuple(dict.fromkeys((*stored, *settings.info_metrics)))
            factory.reads = Reads(bool(needs and needs.global_state), stored, logged)
            # The user's object is wrapped anew, for what is wanted now.
            if isinstance(factory.kept, AdaptedEnv):
                factory.kept = None
        if self.factory is None:
            if self.source is not None:
                self.spec = _spec_of(self.source, None)
            return settings.num_envs
        self.first = self.factory(settings.num_envs)
        self.spec = self.factory.spec_of(self.first)
        if isinstance(env := self.first, CodedEnv):
            env.check()
            self.own_metrics = env.metrics
        if isinstance(env, AdaptedEnv):
            self.own_metrics, self.variants = tuple(env.metrics), env.variants
            used = {"dataset": self.dataset is not None, "source": self.source is not None}
            if name := next((n for n in env.refuses if used.get(n) or getattr(settings, n, None)), None):
                raise ConfigError(f"{name} does not apply to {env.description}.")
        if self.source is not None:
            if difference := _spec_of(self.source, self.spec).difference(self.spec):
                raise ConfigError(f"source does not fit the env: its {difference}.")
            return settings.num_envs
        is_vector = isinstance(self.first, VectorEnv)
        if is_vector and settings.num_envs not in (1, self.first.num_envs):
            raise ConfigError(
                f"num_envs is {settings.num_envs}, but env gives a vector env of {self.first.num_envs}."
            )
        copies = {"num_envs": settings.num_envs > 1 and not is_vector, "workers": settings.workers}
        copies |= {"asynchronous": settings.asynchronous}
        if self.is_shared and (name := next(filter(copies.get, copies), None)):
            raise ConfigError(
                f"{name} needs further envs, but this one exists only once: it is an object, a batched "
                "simulator, or has share_env=True."
            )
        return int(self.first.num_envs if is_vector else settings.num_envs)

    def fitted(self, given: DataConfig) -> DataConfig:
        """The settings with the env's own metrics and limits, and with as many episodes of each variant."""
        val, test = (
            math.ceil(n / self.variants) * self.variants for n in (given.val_episodes, given.test_episodes)
        )
        metrics = given.info_metrics | dict.fromkeys(self.own_metrics, "last")
        if given.env_replay_limit is None:
            may_be_real = self.is_shared or self._logs_in
            given = dataclasses.replace(given, env_replay_limit=0 if may_be_real else _REPLAY_LIMIT)
        steps = given.eval_max_steps or max(10_000, time_limit(self.first))
        return dataclasses.replace(
            given, info_metrics=metrics, val_episodes=val, test_episodes=test, eval_max_steps=steps
        )

    def read(self, spec: EnvSpec | None, floats: torch.dtype, info_keys: tuple[str, ...]) -> None:
        """Read the dataset, into the spaces of `spec` or else the env's, as far as there are any."""
        spec = spec or (self.spec if self.has_spaces else None)
        known = (vars(spec) if spec else {}) | self.spaces
        self._forget()
        dataset = self.codec.episodes(self.dataset) if self.codec else self.dataset
        self.rows = open_dataset(dataset, self._columns, known, floats, info_keys, self.env_warnings)
        if self.has_spaces and self.rows.layout.spec.action_mask != self.spec.action_mask:
            raise ConfigError("columns has an action_mask, so action_mask must name the env's.")
        self.spec, self.horizon = self.rows.layout.spec, int(self.rows.lengths.max())
        self.images = self.rows.images

    def judge_for(self, needs: Needs, *, has_state: bool) -> None:
        """Decide how the dataset judges an agent with these needs, whose policy may keep a state."""
        assert self.rows is not None
        if self.rows.no_rewards and needs.rewards:
            raise ConfigError(
                f"columns must say where the reward is, since {needs.name} learns from it. BC needs none. "
                + self.rows.no_rewards
            )
        has_images = any(leaf.is_image for leaf in self.spec.observations.values())
        self.by_loss = not needs.rewards and bool(self.rows.no_rewards or has_images or has_state)

    def divide(self, record: dict[str, Any], *, resumes: bool = False) -> None:
        """Hold episodes out, in keeping with an agent's `record`. A run that `resumes` keeps its share."""
        assert self.rows is not None
        if resumes and not self._has_share:
            self.share = record.get("share", self.share)
        if self.share and not self.by_loss and any(leaf.is_image for leaf in self.spec.observations.values()):
            raise ConfigError("held_out: a return cannot be estimated from images. Set held_out=0.")
        (training, *held), self.record = split(self.rows.sums, self.share, record)
        self.training = Selection(self.rows, training)
        self.record["learnt"] = self.training.fingerprint
        self.training.is_learnt = resumes and record.get("learnt") == self.record["learnt"]
        if not self.share:
            self.held_out, self._held = {}, []
        elif not np.array_equal(held, self._held):  # Gathering them takes a pass over the dataset.
            self.held_out = dict(zip(("val", "test"), self.rows.in_memory(held), strict=True))
            self._held = held

    def sized(
        self, given: DataConfig, settings: DataConfig, needs: Needs, run: StateDict | None
    ) -> DataConfig:
        """Resolved `settings`, with those that are unset in `given` fitted to `training`.

        `run` is the entry of the checkpoint that is resumed, once that is known.
        """
        assert self.training is not None
        rows, size = settings.buffer_size, settings.batch_size
        if rows and given.buffer_size is None and not keeps_apart(self.training, settings, run):
            rows = max(rows, len(self.training))
        if self.images and given.batch_size is None:
            most = max(_MOST_PICTURES // picture_bytes(self.images, needs), _FEWEST_ROWS)
            while size > most and size % (2 * needs.sequences.length if needs.sequences else 2) == 0:
                size //= 2
        return dataclasses.replace(settings, buffer_size=rows, batch_size=size)

    def summary(self) -> str:
        """What `read` has found."""
        parts = [f"Dataset: {len(self.training or ()):,} transitions to learn from"]
        for name, episodes in zip(self.held_out, self._held, strict=True):
            parts.append(f"{episodes.sum():,} episodes held out for {name}")
        parts += [f"observation {self.spec.observation}", f"action {self.spec.action}"]
        parts += [f"{name} counts {listing(texts)} from 0" for name, texts in self.spec.categories.items()]
        return "; ".join(parts)

    def check_others(self, spec: EnvSpec, stages: tuple[str, ...], num_envs: int) -> None:
        """Make each other env once, so that a mistake in it does not wait for the end of training."""
        for stage in stages:
            for name, factory in self._others[stage].items():
                with _about(f"{stage}_envs.{name}"):
                    if self.is_shared and self.factory and factory.env is self.factory.env:
                        raise ConfigError("the env exists only once, so no other can be made of it.")
                    found = factory.spec_of(env := factory(num_envs))
                    if isinstance(env, CodedEnv):
                        env.check()
                    factory.release(env)
                    if obstacle := spec.obstacle(found):
                        raise ConfigError(f"the agent cannot act in it: the agent's {obstacle}.")

    def release(self) -> None:
        """Close `first`."""
        if self.factory and self.first is not None:
            self.factory.release(self.first)
        self.first = None

    def close(self) -> None:
        """End a stage."""
        self.release()
        self._forget()

    def _forget(self) -> None:
        """Let the dataset go, since each stage reads it anew."""
        if self.images:
            self.images.close()
        self.rows, self.images, self.training, self.held_out, self._held = None, None, None, {}, []


def _spec_of(source: Source, env: EnvSpec | None) -> EnvSpec:
    """A source's spaces. Those that it does not state are the env's."""
    own = {kind: getattr(source, f"{kind}_space") for kind in ("observation", "action")}
    stated: dict[str, Any] = {
        kind: Space.of(space, kind, ragged=kind == "observation")
        for kind, space in own.items()
        if space is not None
    }
    if env is None and len(stated) < len(own):
        raise ConfigError(
            f"source: {type(source).__name__} needs the attributes observation_space and action_space, since "
            "there is no env to take them from."
        )
    spec = dataclasses.replace(env, **stated) if env else EnvSpec(**stated)
    return spec.choosing_from(spec.choose_from) if spec.choose_from else spec


@contextlib.contextmanager
def _about(argument: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{argument}: {error}") from error
