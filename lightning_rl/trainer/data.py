"""All that an `RLDataModule` does behind its public methods, so that a subclass may use any other name."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_rl.buffers.base import Buffer
from lightning_rl.checkpoint.format import pack
from lightning_rl.core import names
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.ranks import Ranks
from lightning_rl.core.seeds import derive, isolated
from lightning_rl.datasets.columns import stored_form
from lightning_rl.envs.calls import Call
from lightning_rl.envs.codec import codec_of
from lightning_rl.errors import ConfigError, RunError
from lightning_rl.needs import Needs
from lightning_rl.networks.actors import StatefulActor
from lightning_rl.pipeline.assembly import Assembly, obstacle_to_groups, plan_cpus
from lightning_rl.pipeline.config import DataConfig
from lightning_rl.pipeline.evaluator import Evaluation, Evaluator
from lightning_rl.pipeline.inputs import Inputs
from lightning_rl.pipeline.pipeline import Pipeline
from lightning_rl.specs import EnvSpec
from lightning_rl.trainer import private_lightning
from lightning_rl.trainer.agent import AgentInternals, agent_internals
from lightning_rl.workers.cpus import Machine, Roles
from lightning_rl.workers.placement import assume


class DataInternals:
    """Made in `RLDataModule.__init__`, from its arguments.

    Attributes:
        module: The data module.
        arguments: Those that the user gave, as plain data.
        settings: Its numbers: as they were given, until `resolve` fills in the rest.
        inputs: Its envs, dataset and source.
        pipeline: That of the latest fit in this process.
        resources: Closes whatever a stage of a Trainer has opened.
        validated: The `episodes` of the latest validation.
        start_early: While the callbacks' `on_train_start` runs: opens the envs ahead of their time.
    """

    pipeline: Pipeline | None = None
    _buffer: Buffer | None = None
    start_early: Callable[[], None] | None = None

    def __init__(
        self, module: LightningDataModule, arguments: dict[str, Any], given: Mapping[str, Any]
    ) -> None:
        self.module, self.arguments = module, arguments
        self._given = self.settings = DataConfig.given(given)
        self.inputs = Inputs(given)
        self.factory = self.inputs.factory
        stored = {f"{kind}_space": stored_form(space) for kind, space in self.inputs.spaces.items()}
        self._all_arguments = names.all_arguments(module) | stored
        arguments |= stored
        if not names.is_list(postproc := given["postproc"]):
            raise ConfigError(f"postproc must be a list, got {postproc!r}.")
        self._postproc = [names.instance("postproc", step, names.Storable) for step in postproc]
        self._given_buffer = given["buffer"]
        self._cpus = Roles.of(given["roles"])
        self.resources = contextlib.ExitStack()
        # Processes that are spawned or forked to train share this tensor, so the count comes back.
        self._frames = torch.tensor(0, device="cpu").share_memory_()
        self._evaluator: Evaluator | None = None
        self._is_open = False
        self.validated: dict[str, np.ndarray] = {}

    @property
    def frames(self) -> int:
        """See `RLDataModule.frames`."""
        return self.pipeline.frames if self.pipeline else int(self._frames)

    @property
    def ranks(self) -> Ranks:
        """This process's place in the job."""
        if (trainer := self.module.trainer) is None:
            return Ranks()
        timeout = private_lightning.strategy_timeout(trainer)
        return Ranks(trainer.global_rank, trainer.world_size, trainer.num_nodes, timeout)

    @property
    def score(self) -> str:
        """What validation ranks checkpoints by: the return, an extension's score, an estimate or a loss."""
        if not self.inputs.factories("val"):
            return "val/loss" if self.inputs.by_loss else "val/estimated_return"
        agent = self.module.trainer and self.module.trainer.lightning_module
        criteria = agent_internals(agent).agent.extensions.criteria() if agent else []
        return f"val/{next((c.name for c in reversed(criteria) if c.limit is None), 'return')}"

    @property
    def sign(self) -> int:
        """1 if a higher `score` is better, and else -1."""
        return -1 if self.score == "val/loss" else 1

    @property
    def shares_env(self) -> bool:
        """Whether the env that trains also evaluates."""
        return self.inputs.is_shared

    def evaluates(self, stage: str) -> bool:
        """Whether `val` or `test` has anything to do."""
        episodes = self.settings.val_episodes if stage == "val" else self.settings.test_episodes
        return bool(episodes and (self.inputs.factories(stage) or self.inputs.share))

    # Before a stage.

    def resolve(self, agent: AgentInternals, stage: str = "build") -> None:
        """Read the spaces from one env or from the dataset, and resolve the settings for an agent."""
        needs, inputs, spec = agent.all_needs(), self.inputs, agent.agent.spec
        given, seed = self._given, self.settings.seed
        if given.seed is None:
            seed = self.ranks.exchange(int(torch.randint(2**31, ())) if seed is None else seed)[0][0]
        if inputs.dataset is not None and needs.on_policy and (stage == "fit" or inputs.has_spaces):
            raise ConfigError(f"dataset does not apply to {needs.name}, which is on-policy.")
        if not (inputs.has_spaces or needs.on_policy):
            given = dataclasses.replace(given, offline=True)
        self.resources.callback(inputs.close)
        inputs.translate_with(codec_of(agent.architecture.actor))
        num_envs = inputs.open_env(given, needs)
        given = self._with_groups(inputs.fitted(given), agent, needs, stage)
        self.settings = given.resolve(
            needs, num_envs, seed, self.ranks.size, prefilled=inputs.dataset is not None
        )
        if stage == "fit":
            self._check_fit(agent, needs)
        if inputs.dataset is not None and (stage == "fit" or inputs.share or not inputs.has_spaces):
            self._read(agent, spec, agent.spec_is_inferred)
            self.divide(agent.dataset_split)
            self._size(needs, None)
        stages = {"fit": ("val", "test"), "validate": ("val",), "test": ("test",)}.get(stage, ())
        inputs.check_others(spec or inputs.spec, stages, self.settings.num_envs)
        self._evaluator = Evaluator(inputs, self.resources)

    def _with_groups(self, given: DataConfig, agent: AgentInternals, needs: Needs, stage: str) -> DataConfig:
        """The settings with any `group_size` of the agent's. Only a fit must be able to play groups."""
        size: Any = given.group_size or needs.data_defaults.get("group_size")
        obstacle = size and obstacle_to_groups(given, self.inputs, needs, compile=agent.compiled)
        if obstacle and stage == "fit":
            whose = "" if given.group_size else f", which {needs.name} needs,"
            raise ConfigError(f"group_size{whose} does not work with {obstacle}.")
        return dataclasses.replace(given, group_size=None if obstacle else size)  # type: ignore[arg-type]

    def _check_fit(self, agent: AgentInternals, needs: Needs) -> None:
        if self.settings.offline:
            if self.inputs.dataset is None:
                raise ConfigError("dataset is needed to learn offline. To use the env, set offline=False.")
            agent.agent.extensions.check_offline()
        if self._given_buffer is not None:
            self._buffer = names.part("buffer", self._given_buffer, Buffer)  # A class gives one for each fit.
            self._buffer.check(needs)
            kind, is_saved = type(self._buffer), self.settings.save_buffer and not needs.on_policy
            methods = ("state_dict", "load_state_dict")
            if is_saved and not all(names.overrides(self._buffer, Buffer, method) for method in methods):
                raise ConfigError(
                    f"buffer: checkpoints cannot hold {kind.__name__} without its state_dict and "
                    "load_state_dict. Define both, or set save_buffer=False."
                )

    def ignored(self) -> list[str]:
        """A message for each of the user's arguments that this fit would not use."""
        settings = self.settings
        has_workers = settings.workers or settings.asynchronous
        # With an exponent of 0, which a sweep may try, the importance weights are rightly 1.
        has_priorities = settings.priority_alpha or self._given.priority_alpha is not None
        needs = {
            "priority_beta": ("priority_alpha", has_priorities),
            "max_lag": ("asynchronous", settings.asynchronous),
            "worker_timeout": ("workers", has_workers),
            "worker_restarts": ("workers", has_workers),
        }
        return [
            f"{name} does not apply without {other}."
            for name, (other, is_there) in needs.items()
            if not is_there and not names.is_default(type(self.module), name, getattr(settings, name))
        ]

    def _read(self, agent: AgentInternals, spec: EnvSpec | None, is_inferred: bool) -> None:
        inputs, trainer = self.inputs, self.module.trainer
        if spec and inputs.has_spaces and (not is_inferred or spec.obstacle(inputs.spec)):
            spec = None
        is_wide = agent.module.dtype == torch.float64 or (trainer and trainer.precision == "64-true")
        inputs.read(spec, torch.float64 if is_wide else torch.float32, self.settings.info_keys)
        has_state = agent.architecture.memory or isinstance(agent.architecture.actor, StatefulActor)
        inputs.judge_for(agent.all_needs(), has_state=bool(has_state))
        if self._given.dataset_workers and not inputs.images:
            raise ConfigError("dataset_workers decode a dataset's videos, and this one has none.")

    def divide(self, record: dict[str, Any], *, resumes: bool = False) -> None:
        """Hold out episodes of any dataset that was read, in keeping with an agent's `dataset_split`."""
        if (inputs := self.inputs).rows is not None:
            before = inputs.training and inputs.summary()
            inputs.divide(record, resumes=resumes)
            if inputs.summary() != before:
                rank_zero_info(inputs.summary())

    def _size(self, needs: Needs, saved: StateDict | None) -> None:
        before = self.settings.batch_size
        self.settings = self.inputs.sized(self._given, self.settings, needs, saved)
        if (size := self.settings.batch_size) != before:
            rank_zero_info(f"batch_size is {size} instead of {before}, for the dataset's large pictures.")

    def serves(self, agent: AgentInternals, spec: EnvSpec, is_inferred: bool) -> bool:
        """Whether an agent with other spaces can act here. A dataset is read again, to fit it."""
        if self.inputs.rows is not None and (is_inferred or not self.inputs.has_spaces):
            self._read(agent, spec, is_inferred)
        return spec.obstacle(self.inputs.spec) is None

    def inspect(self) -> tuple[EnvSpec, int]:
        """The spaces and a rank's number of envs, without an agent."""
        with contextlib.closing(self.resources):
            self.resources.callback(self.inputs.close)
            num_envs = self.inputs.open_env(self._given, None)
            if not self.inputs.has_spaces:
                self.inputs.read(None, torch.float32, ())
        return self.inputs.spec, num_envs

    def resolved_arguments(self) -> dict[str, Any]:
        """The values that were worked out for the arguments that the user left unset."""
        given, resolved = self._given.arguments(), self.settings.arguments()
        # These follow the env, which a resume may change.
        anew = ["info_metrics", "env_replay_limit", "eval_max_steps"]
        anew += ["frames_per_cycle"] if self.settings.group_size else []
        return {name: value for name, value in resolved.items() if given[name] != value and name not in anew}

    def all_settings(self) -> dict[str, Any]:
        """Every argument as plain data, with the values that were worked out."""
        return self._all_arguments | names.plain(names.describe(self.settings.arguments()))

    def most_updates(self, steps: int | None) -> int:
        """How many updates the run can have, within any limit of Lightning batches."""
        uneven = isinstance(self.inputs.first, VectorEnv) or self.settings.has_source
        prefilled = self.inputs.dataset is not None
        return self.settings.updates(self.ranks.size, steps, uneven=uneven, prefilled=prefilled)

    def adopt_seed(self, seed: int) -> None:
        """Use a checkpoint's seed, unless the user gave one."""
        if self._given.seed is None:
            self.settings = dataclasses.replace(self.settings, seed=seed)

    # During a stage.

    def open(self, agent: AgentInternals, saved: StateDict | None) -> Pipeline:
        """Take the learner's CPUs, and build the pipeline for an agent that is on its device."""
        if self.inputs.training:  # A checkpoint's replay may hold a dataset that a new run would keep apart.
            self._size(agent.all_needs(), saved)
        settings, ranks, view, inputs = self.settings, self.ranks, agent.view(), self.inputs
        plan = plan_cpus(self._cpus, settings, view, ranks)
        self.resources.enter_context(assume("learner", plan.learner))
        workers = f"; {settings.processes} collectors: {plan.collector}" if settings.processes else ""
        rank_zero_info(f"Learner: {plan.learner}{workers}")
        requested = self._cpus.learner.cpus or self._cpus.collector.cpus
        if (requested or workers) and not Machine.inspect(torch.device("cpu")).can_pin:
            rank_zero_info("This system cannot pin processes to CPUs; only thread counts apply.")
        if inputs.dataset is None and settings.is_all_warm_up:
            rank_zero_warn("learning_starts is not below total_frames, so nothing will be learnt.")
        assembly = Assembly(settings, inputs, view, self._postproc, ranks)
        self.pipeline = assembly.pipeline(self._buffer, plan, saved, self.resources)
        if inputs.rows is not None:
            agent.dataset_split = inputs.record
        inputs.rows, inputs.training, self._is_open = None, None, True
        self.resources.callback(setattr, self, "_is_open", False)
        return self.pipeline

    def call_envs(self, call: Call) -> list[Any]:
        """See `RLDataModule.call_envs`."""
        if self.start_early:
            self.start_early()
        if not (self._is_open and self.pipeline):
            raise RunError(
                "call_envs works during fit, from on_train_start on. Give first values with env_kwargs."
            )
        if call.name in ("step", "reset", "close"):
            raise ConfigError(f"call_envs: only the collector may call {call.name}.")
        pack([call.args, call.kwargs], f"call_envs: an argument of {call.name}")
        return self.pipeline.call(call)

    def play(self, agent: AgentInternals, stage: str, episodes: range) -> Evaluation:
        """Play the episodes of `val` or `test` that have these numbers. The ranks divide them."""
        assert self._evaluator
        training = self.pipeline if self._is_open else None
        with torch.autocast(agent.module.device.type, enabled=False):
            return self._evaluator(stage, episodes, agent.view(), self.settings, self.ranks, training)

    def close(self) -> None:
        """End a stage."""
        self._frames.fill_(self.frames)
        self.resources.close()

    def __getstate__(self) -> dict[str, Any]:
        return (
            vars(self)
            | dict.fromkeys(("pipeline", "_buffer", "_evaluator"))
            | {"resources": contextlib.ExitStack()}
        )


def data_internals(data: object) -> DataInternals:
    """What is behind an `RLDataModule`."""
    if not isinstance(found := getattr(data, "_rl_internals", None), DataInternals):
        raise ConfigError("An agent needs an RLDataModule: trainer.fit(agent, data).")
    return found


def build_from(agent: AgentInternals, data: DataInternals) -> None:
    """Make an agent's networks for resolved data, with the first weights that its seed gives."""
    inputs, spec = data.inputs, agent.agent.spec
    if inputs.has_spaces:
        agent.spaces_from = "env" if inputs.factory else "source"
    else:
        agent.spaces_from = "dataset, with any observation_space and action_space,"
    if spec is None:
        agent.spec_is_inferred = not inputs.has_spaces
    elif agent.spec_is_inferred and inputs.has_spaces and not spec.obstacle(inputs.spec):
        return
    with isolated(derive(data.settings.seed, "weights"), torch.device("cpu")), contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # Orthogonal weights would round differently for each thread count.
        agent.build_for(inputs.spec)
        agent.start_warm()
