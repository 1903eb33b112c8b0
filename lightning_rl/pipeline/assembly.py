"""Putting a pipeline together, with the user's source and buffer or those that other arguments ask for."""

import contextlib
import socket
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from gymnasium.vector import VectorEnv

from lightning_rl.buffers.base import Buffer
from lightning_rl.buffers.dataset import MixedBuffer
from lightning_rl.buffers.rollout import EpisodesBuffer, RolloutBuffer
from lightning_rl.collect.acting import Acting
from lightning_rl.collect.asynchronous import AsyncCollector
from lightning_rl.collect.collector import Collector
from lightning_rl.collect.compiled import CompiledCollector
from lightning_rl.collect.conformed import Conformed
from lightning_rl.collect.groups import GroupCollector
from lightning_rl.collect.source import Idle, Source
from lightning_rl.compiler.graph import Graph
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.memory import check_fits, free_memory
from lightning_rl.core.ranks import Ranks
from lightning_rl.core.seeds import derive
from lightning_rl.envs import wrappers
from lightning_rl.envs.adapted import AdaptedEnv
from lightning_rl.envs.adapters import copies, open_envs
from lightning_rl.envs.base import Envs
from lightning_rl.envs.factory import EnvFactory
from lightning_rl.envs.layout import Layout
from lightning_rl.envs.serial import WaitingEnvs
from lightning_rl.envs.vector import SeededVector, Vector
from lightning_rl.errors import ConfigError
from lightning_rl.needs import Needs
from lightning_rl.pipeline.config import DataConfig
from lightning_rl.pipeline.inputs import Inputs
from lightning_rl.pipeline.pipeline import Pipeline
from lightning_rl.pipeline.replays import Replays
from lightning_rl.pipeline.resuming import keeps_apart, saved_rows
from lightning_rl.pipeline.view import AgentView
from lightning_rl.policy.policy import BasePolicy
from lightning_rl.postproc.chain import ChunkStep
from lightning_rl.workers import cpus
from lightning_rl.workers.parallel import ParallelEnvs
from lightning_rl.workers.worker import Supervision

_CPU = torch.device("cpu")
#: One step of this many separate envs takes seconds already.
_MOST_COPIES = 100_000
#: With groups, an episode is taken to be endless after this many steps, unless the env has a time limit.
_MOST_STEPS = 10_000


def plan_cpus(wanted: cpus.Roles, settings: DataConfig, agent: AgentView, ranks: Ranks) -> cpus.Roles:
    """Divide this host's CPUs among its ranks, and this rank's share among learner and collectors."""
    found: list[Any] = [(socket.gethostname(), cpus.Machine.inspect(agent.device))] * ranks.size
    if ranks.size > 1:
        dist.all_gather_object(found, found[0], group=ranks.group)
    local = [rank for rank, (host, _) in enumerate(found) if host == socket.gethostname()]
    return cpus.plan(
        wanted,
        [found[rank][1] for rank in local],
        local.index(ranks.rank),
        settings.processes,
        asynchronous=settings.asynchronous,
        small=agent.is_small,
    )


def acting_for(
    envs: Envs, policy: BasePolicy, agent: AgentView, settings: DataConfig, *, compile: bool = False
) -> Acting:
    """A policy of the agent on the device that suits these envs."""
    choice = settings.acting_device
    near_envs = (envs.device or _CPU) == _CPU and envs.num_envs <= 256 and agent.is_small
    device = _CPU if choice == "cpu" or (choice == "auto" and near_envs) else agent.device
    return Acting(envs, policy, device, Graph if compile else None)


def obstacle_to_groups(settings: DataConfig, inputs: Inputs, needs: Needs, *, compile: bool) -> str | None:
    """What keeps a run from playing whole episodes in groups, if anything does."""
    obstacles = {
        f"{needs.name}, which learns from a replay buffer. Use GRPO": not needs.on_policy,
        "source, which starts its own episodes. Give an env": settings.has_source,
        "buffer. Leave that unset": settings.has_buffer,
        "asynchronous. Use workers alone": settings.asynchronous,
        "compile, since the number of rows changes all the time. Leave that unset": compile,
        "an env that exists only once. Give an id or a class, without share_env": inputs.is_shared,
    }
    if isinstance(inputs.first, AdaptedEnv):
        return inputs.first.description
    return next(filter(obstacles.get, obstacles), None)


class Assembly:
    """Builds one rank's pipeline.

    Args:
        settings: The resolved ones.
        inputs: Has the env, the dataset and any source.
        agent: Whom the pipeline is for.
        postproc: The user's steps.
        ranks: The job's.
    """

    def __init__(
        self,
        settings: DataConfig,
        inputs: Inputs,
        agent: AgentView,
        postproc: Sequence[ChunkStep],
        ranks: Ranks,
    ) -> None:
        self._settings, self._inputs, self._agent, self._ranks = settings, inputs, agent, ranks
        self._intake = intake = agent.intake(inputs.first, postproc, settings, ranks)
        acted = intake.policy.stored((settings.asynchronous or intake.lags) and agent.needs.on_policy)
        self._layout = Layout(
            intake.policy.spec,
            settings.info_keys,
            agent.dtype,
            acted,
            settings.info_metrics,
            inputs.own_metrics,
        )
        self._check_sizes()

    def pipeline(
        self,
        buffer: Buffer | None,
        roles: cpus.Roles,
        saved: StateDict | None,
        resources: contextlib.ExitStack,
    ) -> Pipeline:
        """Make the buffer and the source, and join them.

        Args:
            buffer: The user's, if any.
            roles: The CPUs of the learner and of workers.
            saved: The `run` entry of the checkpoint that is resumed.
            resources: Will close what is opened.
        """
        settings, inputs, agent = self._settings, self._inputs, self._agent
        dataset, known = inputs.training, saved_rows(saved)
        seed = derive(settings.seed, "sampling", agent.frames, self._ranks.rank)
        window = agent.needs.sequences
        for name in ("batch_size", "microbatch_size"):
            if window and (size := getattr(settings, name)) and size % window.length:
                raise ConfigError(f"{name}={size} must be a multiple of sequence_length={window.length}.")
        device = {"cpu": torch.device("cpu"), "learner": agent.device}.get(settings.buffer_device)
        if buffer is not None:
            buffer.rng = np.random.default_rng(seed)
        elif settings.group_size:
            buffer = EpisodesBuffer(seed, window, settings.passes, self._ranks, device)
        elif agent.needs.on_policy:
            buffer = RolloutBuffer(seed, window, device)
        else:
            common = (settings, agent, self._layout, self._intake.chain, self._ranks, inputs.first, seed)
            replays = Replays(*common, lambda: pipeline.frames / settings.total_frames)
            if dataset and keeps_apart(dataset, settings, saved):
                own = replays.dataset(dataset, roles.learner.threads or 1)
                resources.callback(own.close)
                buffer = MixedBuffer(replays.collected(known), own, settings.dataset_share)
            elif dataset and len(dataset) > settings.buffer_size:
                raise ConfigError(f"buffer_size must hold the dataset's {len(dataset):,} transitions.")
            else:
                buffer = replays.collected(max(len(dataset or ()), known))
        source = self._source(roles.collector)
        if inputs.factory and inputs.source is None:
            resources.callback(inputs.factory.release, source)
        else:
            resources.callback(source.close)
        parts = (source, self._intake, buffer, dataset, self._layout, inputs.env_warnings)
        pipeline = Pipeline(settings, self._ranks, *parts, is_warm=agent.is_warm, is_compiled=agent.compiled)
        return pipeline

    def _check_sizes(self) -> None:
        settings = self._settings
        is_batched = isinstance(self._inputs.first, VectorEnv) or self._inputs.source is not None
        if settings.num_envs > _MOST_COPIES and not is_batched:
            raise ConfigError(
                f"num_envs={settings.num_envs:,} is too many separate envs: the most is {_MOST_COPIES:,}. "
                "Lower it, or give a vector env."
            )
        if settings.num_envs > settings.total_frames and not settings.offline:
            raise ConfigError(
                f"num_envs={settings.num_envs:,} exceeds total_frames={settings.total_frames:,}, and each "
                "env takes at least one step."
            )
        cycle = 0 if settings.offline else min(settings.frames_per_cycle, settings.total_frames)
        rows = {"num_envs": settings.num_envs, "frames_per_cycle": cycle, "batch_size": settings.batch_size}
        free = free_memory(self._ranks.size // self._ranks.nodes)
        for name, count in rows.items():
            check_fits(f"{name}: a batch of {count:,} transitions", count * self._layout.row_bytes(), free)

    def _source(self, collectors: cpus.Role) -> Source:
        settings, inputs, agent, policy = self._settings, self._inputs, self._agent, self._intake.policy
        if inputs.source is not None:
            parts = (inputs.source, self._layout, settings.num_envs, agent.inference)
            return Conformed(*parts, on_policy=agent.needs.on_policy)
        if settings.offline or inputs.factory is None:
            return Idle()
        if isinstance(inputs.first, VectorEnv) and settings.workers > settings.asynchronous:
            raise ConfigError(
                "workers divides single envs among processes, but env gives a vector env, which has "
                "its own way of batching. Leave workers unset, or give a single env."
            )
        common = (inputs.factory, self._layout, settings.num_envs, settings.env_replay_limit)
        supervision = Supervision(
            collectors, settings.worker_timeout, settings.worker_restarts, settings.env_replay_limit > 0
        )
        if settings.group_size:
            return self._groups(inputs.factory, supervision)
        if settings.asynchronous:
            steps = settings.frames_per_cycle // settings.num_envs
            return AsyncCollector(*common, settings.processes, supervision, policy, steps, settings.max_lag)
        if settings.workers:
            envs: Envs = ParallelEnvs(*common, settings.workers, supervision)
        else:
            envs = open_envs(*common, inputs.first)
            inputs.first = None  # It is the collector's to close now.
        acting = acting_for(envs, policy, agent, settings, compile=agent.compiled)
        if (
            agent.compiled
            and isinstance(envs, Vector)
            and envs.env.metadata.get("traceable")
            and not (acting.moves or self._layout.ragged())
        ):
            return CompiledCollector(envs, acting, Graph)
        return Collector(envs, acting)

    def _groups(self, factory: EnvFactory, supervision: Supervision) -> GroupCollector:
        settings, inputs, layout, count = self._settings, self._inputs, self._layout, self._settings.num_envs
        steps = wrappers.time_limit(inputs.first) or min(_MOST_STEPS, settings.total_frames)
        if settings.workers:
            envs: Envs = ParallelEnvs(factory, layout, count, 0, settings.workers, supervision, WaitingEnvs)
        elif not isinstance(first := inputs.first, VectorEnv):
            envs = WaitingEnvs([first, *copies(factory, count - 1)], layout, 0)
        elif first.num_envs != count:
            raise ConfigError(
                f"group_size={settings.group_size} needs a vector env of at least that many envs."
            )
        else:
            envs = SeededVector(first, layout, 0)
        if not settings.workers:
            inputs.first = None
        acting = acting_for(envs, self._intake.policy, self._agent, settings)
        return GroupCollector(envs, acting, settings.group_size, settings.seed, steps, self._ranks)
