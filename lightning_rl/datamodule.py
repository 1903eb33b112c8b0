"""The LightningDataModule that owns envs, postproc and buffer."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_rl.buffers.base import Buffer
from lightning_rl.checkpoint.format import pack
from lightning_rl.core import credentials, names
from lightning_rl.core.ranks import Ranks
from lightning_rl.datasets.columns import stored_form
from lightning_rl.envs.calls import Call
from lightning_rl.errors import ConfigError, RunError
from lightning_rl.pipeline import assembly
from lightning_rl.pipeline.config import DataConfig
from lightning_rl.pipeline.evaluator import Evaluation, Evaluator
from lightning_rl.pipeline.inputs import Inputs
from lightning_rl.pipeline.pipeline import Pipeline
from lightning_rl.specs import EnvSpec
from lightning_rl.trainer import private_lightning
from lightning_rl.trainer.essentials import KeepsEssentials, essential
from lightning_rl.trainer.loader import CycleLoader
from lightning_rl.workers.cpus import Machine, Roles
from lightning_rl.workers.placement import assume

if TYPE_CHECKING:
    from lightning_rl.module import RLModule


class RLDataModule(names.RecordsArguments, KeepsEssentials, LightningDataModule):
    """Collects transitions from an env, and serves them to an agent.

    Whatever is left unset comes from the agent.

    Args:
        env: A Gymnasium id, or a class or function that returns an `Env` or a `VectorEnv`, or such an
            env itself; likewise a PettingZoo env. Leave it out to learn from `dataset` alone.
        total_frames: The env transitions to train for, over all envs and ranks.
        env_kwargs: Keyword arguments for the env.
        wrappers: Wrappers to apply, innermost first.
        num_envs: Envs on each rank. A vector env that `env` returns has its own number.
        vectorize: How an id becomes several envs: separate `copies`, its `native` vector env, or
            an `envpool`.
        action_repeat: Env steps for each decision. Their rewards are summed, and a frame is one decision.
        share_env: The env can exist only once, so validate and test in the one that trains.
        action_mask: The observation or `info` key that says which discrete actions are legal.
        agent_roles: Several agents: which of them share a policy, as in `{scout: [ann, bob]}`. The role of
            any other is its name without the final number.
        players: Several agents: roles or agents that do not learn, each with its player: `random`, a
            checkpoint, or a function from an observation to an action.
        opponent: Such a player, against which validation and tests play from every seat. With self-play,
            `random` if unset.
        self_play: Whether one agent learns against past selves in the other seats; if unset, in turn-based
            envs whose agents do not share their rewards. A mapping may set `pool` (how many are kept, 20),
            `every` (the frames between them, a hundredth of the run) and `latest` (the share of games in
            which all seats learn, 0.5).
        info_keys: Numbers in `info` to store under `next.info`, and to log at episode ends.
        info_metrics: Numbers in `info` to log for each episode, such as `{cost: sum, rewards.speed: mean}`;
            also `max`, `min` and `last`.
        frames_per_cycle: Frames that a rank collects between rounds of updates.
        cycles_per_step: Cycles in one Lightning batch. Learning is the same for any number. With cycles
            of a frame or two, 16 saves time where there are batch hooks or several ranks.
        batch_size: Rows in a rank's minibatch.
        passes: On-policy: how often each collected frame is learnt from.
        updates_per_frame: Off-policy: updates for each frame that a rank collects.
        learning_starts: Off-policy: frames of random actions before any update, over all ranks. After
            `init_from`, the policy acts in them.
        buffer_size: Off-policy: transitions to keep, over all ranks.
        buffer_dir: Keep replay in memory-mapped files in this folder.
        buffer_device: Where replay lives. `auto` is the learner's GPU if it takes under half of it.
        compact_images: Store each frame of uint8 images once, however they are stacked.
        save_buffer: Whether checkpoints hold replay. Without it, a resumed run refills the buffer.
        priority_alpha: The exponent of prioritised replay; 0, as for most agents, samples uniformly.
        priority_beta: The first exponent of its importance weights, which rises to 1 over the run.
        hindsight: The share of sampled rows whose goal is replaced by one reached later.
        dataset: Data that enters the buffer before training: a CSV, Parquet or NPZ file, or a Minari
            dataset's id or folder. From Python also a DataFrame, a dictionary of arrays, or any iterable of
            objects like Minari's episodes.
        columns: Which of a table's columns hold the `observation`, `action` and `reward`, and any
            `episode`, `time`, `terminated`, `truncated`, `next_observation` and `action_mask`; and under
            `categories`, the texts that a column may hold.
        observation_space: Without an env: the space, if it is not to come from the data.
        action_space: Likewise. In a config, write `{class: Discrete, n: 5}`.
        held_out: The share of the dataset's episodes on which the return is estimated, half to validate
            and half to test. If unset, 0.3 without an env, and else 0.
        offline: Learn from `dataset` alone, and use the env only to evaluate. A frame is then a
            unit of budget, worth `updates_per_frame` updates.
        postproc: Functions from TensorDict to TensorDict, which see every `[envs, time]` chunk
            once, before the agent's own steps.
        workers: Processes to step the envs in; 0 steps them in the learner's.
        asynchronous: Let workers also act, while the learner trains. For PPO and off-policy agents.
        max_lag: How many cycles asynchronous workers may be ahead of the learner.
        worker_timeout: Seconds after which a silent worker counts as lost.
        worker_restarts: How many lost workers to replace before giving up.
        roles: CPUs, threads and niceness for the learner and the collectors.
        acting_device: Where the policy acts. `auto` is the CPU for a small one with few CPU envs.
        env_replay_limit: The most actions kept for restoring an env in mid-episode, by taking them
            again. If unset, 100,000; but 0 for an env that may be a real machine or service: one that is
            shared, is an object, or is given credentials.
        frames_per_epoch: Frames between validations and checkpoints; a twentieth of the run if unset.
        frames_per_log: Frames between rows of metrics; a tenth of an epoch if unset.
        val_episodes: Episodes in a validation, over all ranks; 0 for none.
        test_episodes: Episodes in a test, over all ranks; 0 for none.
        val_envs: Envs to validate in, by name. Each may replace `env`, `env_kwargs`, `wrappers`,
            `vectorize`, `players` and `opponent`, and plays `val_episodes`. `val/return` is their mean.
        test_envs: Likewise, to test in.
        eval_max_steps: The step at which a validation or test episode is cut off. If unset, 10,000, or
            the env's own time limit if that is longer.
        seed: Decides initial weights, envs, exploration and sampling. If unset, it is drawn from
            torch's generator, so `seed_everything` decides it.
    """

    def __init__(
        self,
        env: names.Component | None = None,
        *,
        total_frames: int,
        env_kwargs: dict | None = None,
        wrappers: Sequence[names.Component] = (),
        num_envs: int = 1,
        vectorize: Literal["copies", "native", "envpool"] = "copies",
        action_repeat: int = 1,
        share_env: bool = False,
        action_mask: str | None = None,
        agent_roles: dict | None = None,
        players: dict | None = None,
        opponent: names.Component | None = None,
        self_play: bool | dict | None = None,
        info_keys: Sequence[str] = (),
        info_metrics: dict | None = None,
        frames_per_cycle: int | None = None,
        cycles_per_step: int = 1,
        batch_size: int | None = None,
        passes: int | None = None,
        updates_per_frame: float | None = None,
        learning_starts: int | None = None,
        buffer_size: int | None = None,
        buffer_dir: str | None = None,
        buffer_device: Literal["auto", "cpu", "learner"] = "auto",
        compact_images: bool = False,
        save_buffer: bool = True,
        priority_alpha: float | None = None,
        priority_beta: float = 0.4,
        hindsight: float = 0.0,
        dataset: str | names.PythonObject | None = None,
        columns: dict | None = None,
        observation_space: dict | names.PythonObject | None = None,
        action_space: dict | names.PythonObject | None = None,
        held_out: float | None = None,
        offline: bool | None = None,
        postproc: Sequence[names.Component] = (),
        workers: int = 0,
        asynchronous: bool = False,
        max_lag: int = 2,
        worker_timeout: float = 300.0,
        worker_restarts: int = 0,
        roles: Roles = Roles(),  # noqa: B008
        acting_device: Literal["auto", "cpu", "learner"] = "auto",
        env_replay_limit: int | None = None,
        frames_per_epoch: int | None = None,
        frames_per_log: int | None = None,
        val_episodes: int = 10,
        test_episodes: int = 100,
        val_envs: dict | None = None,
        test_envs: dict | None = None,
        eval_max_steps: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self._given = self.settings = DataConfig.given(locals())
        self._origin = Inputs(locals())
        self.factory = self._origin.factory
        stored = {f"{kind}_space": stored_form(space) for kind, space in self._origin.spaces.items()}
        self._all_arguments = self.all_arguments() | stored
        self.arguments |= stored
        if not names.is_list(postproc):
            raise ConfigError(f"postproc must be a list, got {postproc!r}.")
        self._postproc = [names.instance("postproc", step, names.Storable) for step in postproc]
        self._roles = Roles.of(roles)
        self.pipeline: Pipeline | None = None
        self.resources = contextlib.ExitStack()
        # Processes that are spawned or forked to train share this tensor, so the count comes back.
        self._frames = torch.tensor(0, device="cpu").share_memory_()
        self._evaluator: Evaluator | None = None
        self._is_open = False
        #: The `episodes` of the latest validation.
        self.validated: dict[str, np.ndarray] = {}
        #: While the callbacks' `on_train_start` runs: opens the envs ahead of their time.
        self.start_early: Callable[[], None] | None = None

    @property
    def trainer(self) -> Trainer | None:
        """The Trainer that this module is attached to."""
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # Frames end a run. No hook comes before Lightning, with a warning, limits it to 1000 epochs.
        if trainer and trainer.max_epochs is None:
            trainer.fit_loop.max_epochs = -1
        self._trainer = trainer

    @property
    def hparams_initial(self) -> Any:
        """What loggers get: the arguments, without credentials."""
        return credentials.hide(super().hparams_initial, "data")

    @property
    def frames(self) -> int:
        """Real env transitions so far, over all envs and ranks."""
        return self.pipeline.frames if self.pipeline else int(self._frames)

    @property
    def buffer(self) -> Buffer:
        """This rank's buffer, which has a `len` and `sample(rows)`."""
        if self.pipeline is None:
            raise RunError("There is no buffer in a process that has not run fit.")
        return self.pipeline.buffer

    @property
    def spec(self) -> EnvSpec:
        """The spaces, once a Trainer or `build_networks` has read them."""
        return self._origin.spec

    @property
    def score(self) -> str:
        """What validation ranks checkpoints by.

        That is `val/return`, an extension's own score, or without an env `val/estimated_return`.
        """
        if not self._origin.factories("val"):
            return "val/estimated_return"
        agent: Any = self.trainer and self.trainer.lightning_module
        criteria = agent.extensions.criteria() if agent else []
        return f"val/{next((c.name for c in reversed(criteria) if c.limit is None), 'return')}"

    @property
    def holds_out(self) -> bool:
        """Whether returns are estimated on episodes of the dataset."""
        return bool(self._origin.share)

    @property
    def shares_env(self) -> bool:
        """Whether the env that trains also evaluates."""
        return self._origin.is_shared

    def evaluates(self, stage: str) -> bool:
        """Whether `val` or `test` has anything to do."""
        episodes = self.settings.val_episodes if stage == "val" else self.settings.test_episodes
        return bool(episodes and (self._origin.factories(stage) or self.holds_out))

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env that trains on this rank, and return the results.

        Use it in a callback's hooks, from `on_train_start` on. A resumed run repeats the calls in its new
        envs, so the arguments must be plain data or arrays. The name of an attribute gives its values.

        Args:
            name: The method of the env, or of a wrapper around it.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
        """
        if self.start_early:
            self.start_early()
        if not (self._is_open and self.pipeline):
            raise RunError(
                "call_envs works during fit, from on_train_start on. Give first values with env_kwargs."
            )
        if name in ("step", "reset", "close"):
            raise ConfigError(f"call_envs: only the collector may call {name}.")
        pack([args, kwargs], f"call_envs: an argument of {name}")
        return self.pipeline.call(Call(name, args, kwargs))

    @property
    def ranks(self) -> Ranks:
        """This process's place in the job."""
        if (trainer := self.trainer) is None:
            return Ranks()
        timeout = private_lightning.strategy_timeout(trainer)
        return Ranks(trainer.global_rank, trainer.world_size, trainer.num_nodes, timeout)

    @essential
    def setup(self, stage: str) -> None:
        """Make one env, read its spaces, resolve the settings, and let the agent prepare for them."""
        assert self.trainer is not None
        agent = cast("RLModule", self.trainer.lightning_module)
        if stage != "predict" or getattr(agent, "spec", None) is None:
            self.resolve(agent, stage)
        # Lightning sets callbacks up between the data and the agent, and some need both.
        agent.before_setup(stage)

    def resolve(self, agent: "RLModule", stage: str = "build") -> None:
        """Read the spaces from one env or from the dataset, and resolve the settings for an agent."""
        if not hasattr(agent, "all_needs"):
            raise ConfigError(f"model must be an RLModule, got a {type(agent).__name__}.")
        needs, origin = agent.all_needs(), self._origin
        given, seed = self._given, self.settings.seed
        if given.seed is None:
            seed = self.ranks.exchange(int(torch.randint(2**31, ())) if seed is None else seed)[0][0]
        if origin.dataset is not None and needs.on_policy and (stage == "fit" or origin.factory):
            raise ConfigError(f"dataset does not apply to {needs.name}, which is on-policy.")
        if origin.factory is None and not needs.on_policy:
            given = dataclasses.replace(given, offline=True)
        self.resources.callback(origin.release)
        num_envs = origin.open_env(given, needs)
        given = origin.fitted(given)
        self.settings = given.resolve(needs, num_envs, seed, self.ranks.size, 0)
        if self.settings.offline and stage == "fit":
            if origin.dataset is None:
                raise ConfigError("dataset is needed to learn offline. To use the env, set offline=False.")
            agent.extensions.check_offline()
        if origin.dataset is not None and (stage == "fit" or origin.share or origin.factory is None):
            self._read(agent, agent.spec, agent.spec_is_inferred)
            self.divide(agent.dataset_split)
            self.settings = given.resolve(needs, num_envs, seed, self.ranks.size, len(origin.training or ()))
        stages = {"fit": ("val", "test"), "validate": ("val",), "test": ("test",)}.get(stage, ())
        origin.check_others(agent.spec or self.spec, stages, num_envs)
        self._evaluator = Evaluator(origin, self.resources)

    def _read(self, agent: "RLModule", spec: EnvSpec | None, is_inferred: bool) -> None:
        if spec and self.factory and (not is_inferred or spec.obstacle(self.spec)):
            spec = None
        is_wide = agent.dtype == torch.float64 or (self.trainer and self.trainer.precision == "64-true")
        self._origin.read(spec, torch.float64 if is_wide else torch.float32, self.settings.info_keys)

    def divide(self, record: dict[str, Any], *, resumes: bool = False) -> None:
        """Hold out episodes of any dataset that was read, in keeping with an agent's `dataset_split`."""
        if (origin := self._origin).rows is not None:
            before = origin.training and origin.summary()
            origin.divide(record, resumes=resumes)
            if origin.summary() != before:
                rank_zero_info(origin.summary())

    def serves(self, agent: "RLModule", spec: EnvSpec, is_inferred: bool) -> bool:
        """Whether an agent with other spaces can act here. A dataset is read again, to fit it."""
        if self._origin.rows is not None and (self.factory is None or is_inferred):
            self._read(agent, spec, is_inferred)
        return spec.obstacle(self.spec) is None

    def inspect(self) -> tuple[EnvSpec, int]:
        """The spaces and a rank's number of envs, without an agent."""
        with contextlib.closing(self.resources):
            self.resources.callback(self._origin.release)
            num_envs = self._origin.open_env(self._given, None)
            if self.factory is None:
                self._origin.read(None, torch.float32, ())
        return self.spec, num_envs

    def resolved_arguments(self) -> dict[str, Any]:
        """The values that were worked out for the arguments that the user left unset."""
        given, resolved = dataclasses.asdict(self._given), dataclasses.asdict(self.settings)
        # These follow the env, which a resume may change.
        anew = ("info_metrics", "env_replay_limit", "eval_max_steps")
        return {name: value for name, value in resolved.items() if given[name] != value and name not in anew}

    def all_settings(self) -> dict[str, Any]:
        """Every argument as plain data, with the values that were worked out."""
        return self._all_arguments | names.plain(names.describe(dataclasses.asdict(self.settings)))

    def most_updates(self, steps: int | None) -> int:
        """How many updates the run can have, within any limit of Lightning batches."""
        uneven, prefilled = isinstance(self._origin.first, VectorEnv), self._origin.dataset is not None
        return self.settings.updates(self.ranks.size, steps, uneven=uneven, prefilled=prefilled)

    def adopt_seed(self, seed: int) -> None:
        """Use a checkpoint's seed, unless the user gave one."""
        if self._given.seed is None:
            self.settings = dataclasses.replace(self.settings, seed=seed)

    def open(self, agent: "RLModule", saved_rows: int = 0) -> Pipeline:
        """Take up the learner's role, and build the pipeline for an agent that is on its device."""
        settings, ranks, view, origin = self.settings, self.ranks, agent.view(), self._origin
        plan = assembly.plan_roles(self._roles, settings, view, ranks)
        self.resources.enter_context(assume("learner", plan.learner))
        workers = f"; {settings.processes} collectors: {plan.collector}" if settings.processes else ""
        rank_zero_info(f"Learner: {plan.learner}{workers}")
        requested = self._roles.learner.cpus or self._roles.collector.cpus
        if (requested or workers) and not Machine.inspect(torch.device("cpu")).can_pin:
            rank_zero_info("This system cannot pin processes to CPUs; only thread counts apply.")
        if origin.dataset is None and settings.is_all_warm_up:
            rank_zero_warn("learning_starts is not below total_frames, so nothing will be learnt.")
        parts = (self.factory, origin.first, self._postproc, plan.collector, origin.training, saved_rows)
        self.pipeline = assembly.assemble(settings, *parts, view, ranks, self.resources, origin.env_warnings)
        if origin.rows is not None:
            agent.dataset_split = origin.record
        origin.rows, origin.training, self._is_open = None, None, True
        self.resources.callback(setattr, self, "_is_open", False)
        if not settings.processes and not settings.offline:
            origin.first = None  # The collector has taken it over.
        return self.pipeline

    def evaluate(self, agent: "RLModule", stage: str, episodes: int) -> Mapping[str, float]:
        """The metrics of `val` or `test`."""
        evaluation = self.play(agent, stage, range(episodes))
        self.validated = evaluation.episodes if stage == "val" else self.validated
        return evaluation.metrics

    def play(self, agent: "RLModule", stage: str, episodes: range) -> Evaluation:
        """Play the episodes of `val` or `test` that have these numbers. The ranks divide them."""
        assert self._evaluator
        training = self.pipeline if self._is_open else None
        return self._evaluator(stage, episodes, agent.view(), self.settings, self.ranks, training)

    def train_dataloader(self) -> CycleLoader:
        return CycleLoader(self.settings.steps_per_epoch(self.ranks.size))

    def val_dataloader(self) -> Any:
        return CycleLoader(1) if self.evaluates("val") else []

    def test_dataloader(self) -> Any:
        return CycleLoader(1) if self.evaluates("test") else []

    @essential
    def teardown(self, stage: str) -> None:
        self._frames.fill_(self.frames)
        self.resources.close()

    @essential
    def on_exception(self, exception: BaseException) -> None:
        self.resources.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pipeline": None, "_evaluator": None, "resources": contextlib.ExitStack()}
