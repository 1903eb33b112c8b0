"""The postproc steps that an agent adds after the user's."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from tensordict import TensorDict
from torch import Tensor

from lightning_rl.core.fields import REWARD
from lightning_rl.core.ranks import Ranks
from lightning_rl.networks.modes import Mode
from lightning_rl.postproc.nstep import NStep
from lightning_rl.postproc.returns import RunningReturn, real_rows

if TYPE_CHECKING:
    from lightning_rl.module import RLModule


def agent_steps(agent: "RLModule", ranks: Ranks) -> list[Callable[[TensorDict], TensorDict]]:
    """In order: observation statistics, extensions, reward statistics, and n-step rows or `annotate`."""
    needs, extensions = agent.all_needs(), agent.extensions
    theirs, rewards = extensions.postproc(ranks), extensions.rewards if extensions.having("reward") else None
    steps: list[Callable[[TensorDict], TensorDict]] = []
    if agent.policy.normalizer.by_key:
        steps.append(functools.partial(_observe, agent))
    if theirs or rewards:
        steps += [functools.partial(_to_device, agent), *theirs]
    if rewards and needs.on_policy:
        steps.append(lambda chunk: chunk.set(REWARD, extensions.rewards(chunk)))
    if normalizer := agent.reward_normalizer:

        def rescale(returns: Tensor) -> None:
            # At once, unlike observations: even the first chunk's targets should be scaled.
            normalizer.observe(returns)
            normalizer.commit(ranks)

        # Replay keeps the env's rewards, but their scale must suit those that are learnt from.
        steps.append(RunningReturn(agent.gamma, rescale, None if needs.on_policy else rewards))
    if needs.n_step > 1:
        steps.append(NStep(needs.n_step, agent.gamma))
    return [*steps, functools.partial(_annotate, agent)] if needs.on_policy else steps


def _observe(agent: "RLModule", chunk: TensorDict) -> TensorDict:
    for key, moments in agent.policy.normalizer.by_key.items():
        moments.observe(real_rows(chunk, chunk[key]))
    return chunk


def _to_device(agent: "RLModule", chunk: TensorDict) -> TensorDict:
    return chunk if chunk[REWARD].device == agent.device else chunk.to(agent.device)


def _annotate(agent: "RLModule", chunk: TensorDict) -> TensorDict:
    with Mode(agent, training=False):
        return agent.annotate(_to_device(agent, chunk))
