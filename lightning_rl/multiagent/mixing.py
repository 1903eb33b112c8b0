"""Value decomposition for a shared reward: VDN (Sunehag et al., 2018) and QMIX (Rashid et al., 2018)."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl import (
    DQN,
    Extension,
    Loss,
    Needs,
    Networks,
    Objective,
    Scalar,
    Step,
    Target,
    check_int,
    weighted_mean,
)

_LossFunction: TypeAlias = Callable[[TensorDict], Loss]


class VDN(Extension):
    """Trains the sum of DQN's values over all agents of a parallel env on their mean reward.

    Each agent still acts on its own values. One that is absent or has terminated counts as 0. This
    loss replaces DQN's own, and the terms that other extensions add to that are kept.
    """

    for_team = True

    def build(self, networks: Networks) -> None:
        agent = self.agent
        if not (isinstance(agent, DQN) and isinstance(agent.head, Scalar)):
            raise self.refusal("needs DQN with the Scalar critic_head")
        if agent.role_team is None or agent.role_team.spec.turn_based:
            raise self.refusal("needs a parallel env with several agents")
        if sum(isinstance(part, VDN) for part in agent.extensions) > 1:
            raise self.refusal("mixes the agents' values, and so does another extension")

    def mix(self, values: Tensor, step: Step, *, target: bool) -> Tensor:
        """The team's value `[steps, 1]` from the agents' `[steps, agents]`."""
        return values.sum(1, keepdim=True)

    def objectives(self, objectives: Sequence[Objective]) -> list[Objective]:
        terms = {
            role: _extended(_no_loss, objectives, (part for part in member.extensions if not part.for_team))
            for role, member in self.agent.role_team.members.items()
        }
        terms = {role: term for role, term in terms.items() if term is not _no_loss}
        earlier = itertools.takewhile(lambda part: part is not self, self.agent.extensions)
        mixed: _LossFunction = functools.partial(self.loss, terms=terms) if terms else self.loss
        loss = _extended(mixed, objectives, (part for part in earlier if part.for_team))
        return [dataclasses.replace(objectives[0], loss=loss), *objectives[1:]]

    def loss(self, batch: TensorDict, terms: Mapping[str, _LossFunction] | None = None) -> Loss:
        """mix(Q(s, a)) towards r + discount mix'(Q'(s', a')), plus any `terms` on each role's own rows."""
        agent: Any = self.agent
        team, columns, added = agent.role_team, [], []
        metrics: dict[str, Tensor] = {}
        for role, member in team.members.items():
            rows = team.rows(batch, role)
            (q, next_q), present = member.td_values(rows), rows["weight"] > 0
            own = (q * present, next_q * ~rows["next", "terminated"], rows["next", "reward"] * present)
            columns.append([team.by_step(values, batch, role) for values in own])
            if terms and role in terms:
                term, more = terms[role](rows)
                added.append(term)
                metrics |= {team.prefix(role) + name: number for name, number in more.items()}
        q, next_q, reward = (torch.cat(parts, 1) for parts in zip(*columns, strict=True))
        shared = team.shared(batch)
        with torch.no_grad():
            following = self.mix(next_q, shared["next"], target=True)
            target = reward.mean(1, keepdim=True) + agent.discount(shared) * following
        value = self.mix(q, shared, target=False)
        loss, td_error = agent.head.loss(value[None], target)
        metrics |= {"value": value.detach(), "td_error": td_error}
        return sum(added, weighted_mean(loss, shared.get("weight", None))), metrics


def _no_loss(rows: TensorDict) -> Loss:
    return rows["weight"].new_zeros(()), {}


def _extended(
    loss: _LossFunction, objectives: Sequence[Objective], parts: Iterable[Extension]
) -> _LossFunction:
    """`loss`, with what these extensions add to the first objective."""
    objectives = [dataclasses.replace(objectives[0], loss=loss), *objectives[1:]]
    for part in parts:
        objectives = part.objectives(objectives)
    return objectives[0].loss


class QMIX(VDN):
    """`VDN` with a network in place of the sum, which the env's global state shapes.

    The team's value rises with every agent's, so the best joint action is each agent's own best.

    Args:
        features: The width of the mixing network.
        hidden: The width of the networks that give its weights.
    """

    def __init__(self, features: int = 32, hidden: int = 64) -> None:
        super().__init__()
        self.features, self.hidden = check_int("features", features), check_int("hidden", hidden)

    def needs(self, needs: Needs) -> Needs:
        return dataclasses.replace(needs, global_state=True)

    def build(self, networks: Networks) -> None:
        super().build(networks)
        agent: Any = self.agent
        self.mixer = _Mixer(networks, agent.role_team.spec.size, self.features, self.hidden)
        self.target = Target(self.mixer, agent.tau, agent.target_every)

    def mix(self, values: Tensor, step: Step, *, target: bool) -> Tensor:
        return (self.target if target else self.mixer)(values, step)

    def objectives(self, objectives: Sequence[Objective]) -> list[Objective]:
        first, *rest = super().objectives(objectives)
        return [dataclasses.replace(first, trains=[*first.trains, self.mixer]), *rest]


class _Mixer(nn.Module):
    """|w2(s)| . elu(|w1(s)| q + b1(s)) + b2(s)"""

    def __init__(self, networks: Networks, agents: int, features: int, hidden: int) -> None:
        super().__init__()
        sizes = ((agents * features, (hidden,)), (features, ()), (features, (hidden,)), (1, (features,)))
        self.parts = nn.ModuleList(networks.separate(*size, keys=["global_state"]) for size in sizes)

    def forward(self, values: Tensor, step: Step) -> Tensor:
        w1, b1, w2, b2 = (part(step) for part in self.parts)
        hidden = F.elu((values[..., None] * w1.abs().unflatten(1, (values.shape[1], -1))).sum(1) + b1)
        return (hidden * w2.abs()).sum(1, keepdim=True) + b2
