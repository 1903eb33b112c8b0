"""Putting a pipeline together from the data module's settings and the agent's needs."""

import contextlib
import copy
import dataclasses
import math
import socket
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from gymnasium.vector import VectorEnv

from lightning_rl.buffers.base import Buffer
from lightning_rl.buffers.compact import CompactStorage
from lightning_rl.buffers.hindsight import ACHIEVED, DESIRED, Hindsight
from lightning_rl.buffers.replay import ReplayBuffer
from lightning_rl.buffers.rollout import RolloutBuffer
from lightning_rl.buffers.storage import Allocator, Storage
from lightning_rl.collect.acting import Acting
from lightning_rl.collect.asynchronous import AsyncCollector
from lightning_rl.collect.collector import Collector, Source
from lightning_rl.collect.compiled import CompiledCollector
from lightning_rl.compiler.graph import Graph
from lightning_rl.core.memory import check_fits, free_memory
from lightning_rl.core.ranks import Ranks
from lightning_rl.core.seeds import derive
from lightning_rl.datasets.dataset import Idle
from lightning_rl.datasets.transitions import Transitions
from lightning_rl.envs import wrappers
from lightning_rl.envs.adapters import open_envs
from lightning_rl.envs.base import Envs
from lightning_rl.envs.factory import EnvFactory
from lightning_rl.envs.faults import EnvWarnings
from lightning_rl.envs.layout import Layout
from lightning_rl.envs.repeat import ActionRepeat
from lightning_rl.envs.vector import Vector
from lightning_rl.errors import ConfigError
from lightning_rl.multiagent.chain import TeamChain
from lightning_rl.multiagent.env import TeamEnv
from lightning_rl.multiagent.policy import AnyPolicy, TeamPolicy
from lightning_rl.multiagent.self_play import Pool
from lightning_rl.pipeline.config import DataConfig
from lightning_rl.pipeline.pipeline import Pipeline
from lightning_rl.pipeline.view import AgentView
from lightning_rl.postproc.chain import Chain
from lightning_rl.postproc.nstep import NStep
from lightning_rl.workers import cpus
from lightning_rl.workers.parallel import ParallelEnvs
from lightning_rl.workers.worker import Supervision

_CPU = torch.device("cpu")
#: One step of this many separate envs takes seconds already.
_MOST_COPIES = 100_000


def plan_roles(wanted: cpus.Roles, settings: DataConfig, agent: AgentView, ranks: Ranks) -> cpus.Roles:
    """Divide this host's CPUs among its ranks, and this rank's share among the roles."""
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
    envs: Envs, policy: AnyPolicy, agent: AgentView, settings: DataConfig, *, compile: bool = False
) -> Acting:
    """A policy of the agent on the device that suits these envs."""
    choice = settings.acting_device
    near_envs = (envs.device or _CPU) == _CPU and envs.num_envs <= 256 and agent.is_small
    device = _CPU if choice == "cpu" or (choice == "auto" and near_envs) else agent.device
    return Acting(envs, policy, device, Graph if compile else None)


def assemble(
    settings: DataConfig,
    factory: EnvFactory | None,
    first: Any,
    postproc: Sequence[Callable[..., Any]],
    collector_role: cpus.Role,
    dataset: Transitions | None,
    saved_rows: int,
    agent: AgentView,
    ranks: Ranks,
    resources: contextlib.ExitStack,
    env_warnings: EnvWarnings,
) -> Pipeline:
    """Build one rank's pipeline. `first` is an env from `factory`; `resources` will close it all."""
    is_team = isinstance(first, TeamEnv)
    self_play = first.seats.self_play if is_team else None
    policy = agent.policy_for(first.env_spec if is_team else agent.policy.spec, with_rivals=bool(self_play))
    # A turn may be completed, and so learnt from, a cycle after it was taken.
    lags = settings.asynchronous or (is_team and first.env_spec.team.turn_based and agent.needs.corrects_lag)
    acted = policy.stored(lags and agent.needs.on_policy)
    layout = Layout(policy.spec, settings.info_keys, agent.dtype, acted, settings.info_metrics)
    _check_sizes(settings, first, layout, ranks)
    recorded = dataset and dataclasses.replace(dataset, layout=layout)
    if recorded and len(recorded) > settings.buffer_size:
        raise ConfigError(f"buffer_size must hold the dataset's {len(recorded):,} transitions.")
    # Twice the budget, since envs with filler steps do not fill their lanes evenly.
    collected = 0 if settings.offline else 2 * settings.total_frames
    most = collected + max(len(recorded or ()), saved_rows)
    chain = _chain(postproc, policy, agent, settings, ranks)
    lanes = len(chain.lanes(np.zeros(settings.num_envs)))
    buffer = _buffer(
        settings, first, agent, layout, ranks, lanes, most, lambda: pipeline.frames / settings.total_frames
    )
    supervision = Supervision(
        collector_role, settings.worker_timeout, settings.worker_restarts, settings.env_replay_limit > 0
    )
    source = _source(settings, factory, first, layout, supervision, policy, agent)
    if factory:
        resources.callback(factory.release, source)
    pool = None
    if self_play and isinstance(policy, TeamPolicy):
        pool = Pool(policy, self_play, settings.total_frames, settings.seed)
    pipeline = Pipeline(
        settings, ranks, source, chain, buffer, recorded, layout, env_warnings, agent.is_warm, pool
    )
    return pipeline


def _row_bytes(layout: Layout) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.stored().values())


def _check_sizes(settings: DataConfig, env: Any, layout: Layout, ranks: Ranks) -> None:
    if settings.num_envs > _MOST_COPIES and not isinstance(env, VectorEnv):
        raise ConfigError(
            f"num_envs={settings.num_envs:,} is too many separate envs: the most is {_MOST_COPIES:,}. "
            "Lower it, or give a vector env."
        )
    if settings.num_envs > settings.total_frames and not settings.offline:
        raise ConfigError(
            f"num_envs={settings.num_envs:,} exceeds total_frames={settings.total_frames:,}, and each env "
            "takes at least one step."
        )
    cycle = 0 if settings.offline else min(settings.frames_per_cycle, settings.total_frames)
    rows = {"num_envs": settings.num_envs, "frames_per_cycle": cycle, "batch_size": settings.batch_size}
    free = free_memory(ranks.size // ranks.nodes)
    for name, count in rows.items():
        check_fits(f"{name}: a batch of {count:,} transitions", count * _row_bytes(layout), free)


def _chain(
    users: Sequence[Callable[..., Any]],
    policy: AnyPolicy,
    agent: AgentView,
    settings: DataConfig,
    ranks: Ranks,
) -> Chain | TeamChain:
    if not isinstance(policy, TeamPolicy):
        return Chain(users, agent.postproc(ranks))
    # A step may keep state for each lane, so every further role gets a copy.
    steps = [users, *(copy.deepcopy(users) for _ in range(len(agent.roles) - 1))]
    chains = [Chain(own, role.postproc(ranks)) for own, role in zip(steps, agent.roles.values(), strict=True)]
    joining = [NStep(step.n, step.gamma) for step in chains[0].agents if isinstance(step, NStep)]
    return TeamChain(policy, chains, Chain([], joining), settings.info_keys)


def _source(
    settings: DataConfig,
    factory: EnvFactory | None,
    first: Any,
    layout: Layout,
    supervision: Supervision,
    policy: AnyPolicy,
    agent: AgentView,
) -> Source:
    if settings.offline or factory is None:
        return Idle()
    common = (factory, layout, settings.num_envs, settings.env_replay_limit)
    if isinstance(first, VectorEnv) and settings.workers > settings.asynchronous:
        raise ConfigError(
            "workers divides single envs among processes, but env gives a vector env, which has "
            "its own way of batching. Leave workers unset, or give a single env."
        )
    if settings.asynchronous:
        steps = settings.frames_per_cycle // settings.num_envs
        processes = settings.processes
        return AsyncCollector(*common, processes, supervision, policy, steps, settings.max_lag)
    if settings.workers:
        envs: Envs = ParallelEnvs(*common, settings.workers, supervision)
    else:
        envs = open_envs(*common, first)
    acting = acting_for(envs, policy, agent, settings, compile=agent.compiled)
    if (
        agent.compiled
        and isinstance(envs, Vector)
        and envs.env.metadata.get("traceable")
        and not acting.moves
    ):
        return CompiledCollector(envs, acting, Graph)
    return Collector(envs, acting)


def _buffer(
    settings: DataConfig,
    env: Any,
    agent: AgentView,
    layout: Layout,
    ranks: Ranks,
    lanes: int,
    most: int,
    progress: Callable[[], float],
) -> Buffer:
    seed, window = derive(settings.seed, "sampling", agent.frames, ranks.rank), agent.needs.sequences
    if window and settings.batch_size % window.length:
        raise ConfigError(
            f"batch_size={settings.batch_size} must be a multiple of sequence_length={window.length}."
        )
    if agent.needs.on_policy:
        return RolloutBuffer(seed, window)
    rows = min(settings.buffer_size, most + settings.frames_per_cycle * ranks.size)
    capacity = math.ceil(rows / (ranks.size * lanes)) * lanes
    leaves = layout.spec.observations
    device = _buffer_device(settings, agent.device, capacity * _row_bytes(layout))
    allocator = Allocator(device, settings.buffer_dir, ranks.size // ranks.nodes)
    images = {key: leaf.shape for key, leaf in leaves.items() if leaf.is_image and settings.compact_images}
    # The storage checks again, once the first rows show the pools of images and what the postproc leaves.
    if not layout.spec.team:
        allocator.check(capacity * (_row_bytes(layout) - 2 * sum(map(math.prod, images.values()))))
    storage = Storage(capacity, allocator)
    if settings.compact_images:
        if not images:
            raise ConfigError(f"compact_images: {agent.policy.spec.observation} has no uint8 image.")
        storage = CompactStorage(capacity, allocator, images, lanes, agent.needs.n_step)
    hindsight = _hindsight(settings, env, agent, leaves) if settings.hindsight else None
    alpha, beta = settings.priority_alpha, settings.priority_beta
    return ReplayBuffer(
        storage, lanes, seed, window, alpha, lambda: beta + (1 - beta) * min(progress(), 1), hindsight
    )


def _buffer_device(settings: DataConfig, learner: torch.device, size: int) -> torch.device:
    choice, host_only = settings.buffer_device, settings.buffer_dir or settings.compact_images
    if choice == "learner" and host_only and learner != _CPU:
        raise ConfigError("buffer_device: buffer_dir and compact_images keep replay on the CPU.")
    if choice == "auto":
        fits = learner.type == "cuda" and size < torch.cuda.mem_get_info(learner)[0] / 2
        return learner if fits and not host_only else _CPU
    return learner if choice == "learner" else _CPU


def _hindsight(settings: DataConfig, env: Any, agent: AgentView, leaves: dict[Any, Any]) -> Hindsight:
    has_goals = DESIRED in leaves and ACHIEVED[1:] in leaves
    if isinstance(env, VectorEnv) or not (has_goals and env and env.has_wrapper_attr("compute_reward")):
        raise ConfigError(
            "hindsight needs a single goal env: one with the observation keys achieved_goal and "
            "desired_goal, and the method compute_reward."
        )
    if agent.needs.n_step > 1 or agent.needs.sequences or agent.policy.state_size:
        raise ConfigError(
            "hindsight relabels single steps, so it cannot be combined with n_step above 1 (whose "
            "summed rewards are for the old goal) or memory, sequences or a stateful actor (whose stored "
            "states are)."
        )
    for layer in wrappers.layers(env):
        if hasattr(layer, "compute_reward"):
            break
        if wrappers.changes_rewards(layer) or isinstance(layer, ActionRepeat):
            name = "action_repeat" if isinstance(layer, ActionRepeat) else type(layer).__name__
            raise ConfigError(
                f"hindsight takes rewards from the env's compute_reward, and {name} changes only the others. "
                "Change them in the env, and in that method."
            )
    return Hindsight(env, settings.hindsight)
