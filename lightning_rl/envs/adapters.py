"""Choosing the adapter for an env."""

import psutil
from gymnasium.vector import SyncVectorEnv, VectorEnv

from lightning_rl.core.memory import check_fits, free_memory
from lightning_rl.envs.base import Envs
from lightning_rl.envs.factory import EnvFactory
from lightning_rl.envs.layout import Layout
from lightning_rl.envs.serial import SerialEnvs
from lightning_rl.envs.simulators import AnyEnv, SingleEnv
from lightning_rl.envs.vector import Vector

#: Less growth than this may be an import, and says nothing of an env's size.
_TELLING_BYTES = 16 << 20


def open_envs(
    factory: EnvFactory, layout: Layout, num_envs: int, replay_limit: int = 0, first: AnyEnv | None = None
) -> Envs:
    """`num_envs` envs in this process, or as many as the factory's vector env has.

    `first` is an env from the same factory, to be used instead of a new one.
    """
    env = factory(num_envs) if first is None else first
    if type(env) is SyncVectorEnv:
        # Stepping its envs directly needs no filler steps, and lets each be restored by itself.
        return SerialEnvs(env.envs, layout, replay_limit)
    if isinstance(env, VectorEnv):
        return Vector(env, layout, replay_limit)
    return SerialEnvs([env, *copies(factory, num_envs - 1)], layout, replay_limit)


def copies(factory: EnvFactory, count: int) -> list[SingleEnv]:
    """`count` single envs. Each time that their number has doubled, the rest must be likely to fit."""
    envs: list[SingleEnv] = []
    process = psutil.Process()
    while len(envs) < count:
        before, more = process.memory_info().rss, min(max(len(envs), 1), count - len(envs))
        envs += [factory(1) for _ in range(more)]
        if more > 2 and (grown := process.memory_info().rss - before) > _TELLING_BYTES:
            rest = count - len(envs)
            check_fits(f"num_envs: making {rest:,} more envs", rest * grown / more, free_memory())
    return envs
