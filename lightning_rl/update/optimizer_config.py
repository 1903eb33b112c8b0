"""The optimizers that an agent makes when its `configure_optimizers` is not overridden."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.core import names
from lightning_rl.errors import ConfigError, suggestion
from lightning_rl.schedules import Schedule, Scheduled
from lightning_rl.update.objective import Objective

#: An agent's parameters by the names that `lr_by_part` may use, the narrowest first.
Parts: TypeAlias = Mapping[str, set[Tensor]]


def own_rate(factory: Callable[..., Optimizer]) -> Any:
    """The `lr` that is bound to an optimizer's class, if any."""
    return factory.keywords.get("lr") if isinstance(factory, functools.partial) else None


class OptimizerConfig:
    """Makes an optimizer for each objective, with a group for each part that has a rate of its own.

    Frozen parameters are left out, and `group_for` finds their group once they thaw.

    Args:
        factory: Makes an optimizer, for objectives without their own.
        lr: The rate of those without their own.
        lr_by_part: See `RLModule`.
    """

    def __init__(
        self, factory: Callable[..., Optimizer], lr: Scheduled, lr_by_part: Mapping[str, Schedule]
    ) -> None:
        if not isinstance(lr_by_part, Mapping):
            raise ConfigError(
                f"lr_by_part must map parts to rates, as in {{critic: 1e-3}}; got {lr_by_part!r}."
            )
        self.factory, self._lr = factory, lr
        self.by_part = {part: Scheduled(rate, f"lr_by_part.{part}") for part, rate in lr_by_part.items()}

    def make(self, objectives: Sequence[Objective], named: Parts) -> list[Optimizer]:
        """The optimizers, each marked with the name of its objective."""
        optimizers, used = [], set()
        objectives = [part for objective in objectives for part in objective.divided()]
        for objective in objectives:
            parts = self._parts(objective, named)
            used |= {*parts.values()}
            groups: list[Any] = []
            for part in (part for part in (None, *self.by_part) if part in parts.values()):
                trained = [p for p, its in parts.items() if its == part and p.requires_grad]
                own = {} if part is None else {"name": part, "lr": self.by_part[part].number}
                groups.append({"params": trained} | own)
            plain = len(groups) == 1 and "name" not in groups[0] and groups[0]["params"]
            optimizer: Any = self._factory(objective)(
                plain or groups or [{"params": []}], lr=self.schedule(objective).number
            )
            optimizer.objective_name = objective.name
            optimizers.append(optimizer)
        if (part := next((part for part in self.by_part if part not in used), None)) is not None:
            known = {name for o in objectives for found in _candidates(o, named).values() for name in found}
            why = "has none left that another part does not cover" if part in known else "has no parameters"
            raise ConfigError(
                f"lr_by_part: {part} {why} in this agent, whose parts are {', '.join(sorted(known))}."
                + suggestion(part, known - {part})
            )
        return optimizers

    def schedule(self, objective: Objective, part: str | None = None) -> Scheduled:
        """The rate of one of an objective's groups, given by its name."""
        if part in self.by_part:
            return self.by_part[part]
        rate = objective.lr
        if rate is None and objective.optimizer:
            rate = own_rate(self._factory(objective))
        if rate is None:
            return self._lr
        return rate if isinstance(rate, Scheduled) else Scheduled(rate, f"{objective.name}_lr")

    def group_for(
        self, objective: Objective, named: Parts, optimizer: Optimizer, parameter: Tensor
    ) -> dict[str, Any]:
        """The group to which `make` would give a parameter."""
        part, groups = self._parts(objective, named)[parameter], optimizer.param_groups
        return next((group for group in groups if group.get("name") == part), groups[0])

    def _factory(self, objective: Objective) -> Callable[..., Optimizer]:
        own = objective.optimizer
        return (
            names.resolve_component(f"{objective.name}'s optimizer", own, Optimizer) if own else self.factory
        )

    def _parts(self, objective: Objective, named: Parts) -> dict[Tensor, str | None]:
        candidates = _candidates(objective, named).items()
        return {p: next((name for name in found if name in self.by_part), None) for p, found in candidates}


def _candidates(objective: Objective, parts: Parts) -> dict[Tensor, list[str]]:
    """The parts to which each of an objective's parameters belongs, the narrowest first."""
    return {
        parameter: [
            *(name for name, held in parts.items() if parameter in held),
            objective.name.split("/")[0],
        ]
        for parameter in objective.parameters(frozen=True)
    }
