"""The objectives of an agent, its teammates and its extensions as one list."""

import dataclasses
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_rl.compiler.tracing import Accesses
from lightning_rl.update.objective import Objective

if TYPE_CHECKING:
    from lightning_rl.module import RLModule


def all_objectives(agent: "RLModule") -> list[Objective]:
    """See `RLModule.all_objectives`."""
    by_member = []
    for member in agent.role_agents:
        first, *rest = member.objectives()
        shared = [member.policy.trunk] if member.policy.trunk else []
        own = [dataclasses.replace(first, trains=[*first.trains, *shared]), *rest]
        by_member.append(member.extensions.add_objectives(own, for_team=False))
    joined = agent.role_team.objectives(by_member) if agent.role_team else by_member[0]
    return list(map(_with_constraints, agent.extensions.add_objectives(joined, for_team=True)))


def _with_constraints(objective: Objective) -> Objective:
    """After each step, call the `constrain` of every layer that has one and was trained."""
    trained = (layer for part in objective.trains if isinstance(part, nn.Module) for layer in part.modules())
    layers: list[Any] = [layer for layer in dict.fromkeys(trained) if hasattr(layer, "constrain")]
    calls = [layer.constrain for layer in layers if any(p.requires_grad for p in layer.parameters())]

    def after_step() -> None:
        for call in (*calls, *filter(None, [objective.after_step])):
            Accesses.enter(call)
            call()

    return dataclasses.replace(objective, after_step=after_step) if calls else objective
