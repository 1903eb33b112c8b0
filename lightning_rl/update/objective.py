"""What an agent asks to have minimised."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.compiler.tracing import Accesses
from lightning_rl.core.names import Component
from lightning_rl.errors import check_range
from lightning_rl.schedules import Schedule, Scheduled

Metrics: TypeAlias = dict[str, Tensor]
Loss: TypeAlias = tuple[Tensor, Metrics]
"""What a loss returns: a scalar to minimise, and named metrics."""


@dataclasses.dataclass(frozen=True)
class ParameterGroup:
    """Some of an objective's parameters, with an optimizer and a clipping limit of their own.

    What is unset is as for the rest of the objective.
    """

    name: str
    parameters: Sequence[nn.Parameter]
    lr: Scheduled | Schedule | None = None
    optimizer: Component | None = None
    max_grad_norm: float | None = None


@dataclasses.dataclass
class Objective:
    """A loss, the parameters that it trains, and how often.

    Args:
        name: Its metrics are logged as `name/metric`.
        loss: Maps a minibatch to a scalar and named metrics, whose means are logged. A metric
            called `td_error`, of shape `[rows]`, also sets the priorities of prioritised replay.
        trains: The modules and parameters to train. No other gets a gradient from this loss.
        every: It runs in one update out of this many.
        lr: Its learning rate, if not the agent's: a number, a schedule or a `Scheduled`.
        until: Maps the metrics, averaged over ranks, to a boolean tensor. When that is true the
            step is skipped, and so is the rest of the cycle.
        optimizer: Its optimizer, if not the agent's, in the same forms.
        max_grad_norm: The limit of its gradient's norm, if not the agent's; 0 for none.
        after_step: Called after each of its optimizer steps, without gradients. It is compiled with the
            update, so it should only change tensors in place.
        groups: With several agents: the roles that have an optimizer of their own. The agent fills this in.
    """

    name: str
    loss: Callable[[TensorDict], Loss]
    trains: Sequence[nn.Module | nn.Parameter]
    every: int = 1
    lr: Scheduled | Schedule | None = None
    until: Callable[[Metrics], Tensor] | None = None
    optimizer: Component | None = None
    max_grad_norm: float | None = None
    after_step: Callable[[], None] | None = None
    groups: Sequence[ParameterGroup] = ()

    def __post_init__(self) -> None:
        if self.max_grad_norm is not None:
            check_range(f"max_grad_norm of the objective {self.name!r}", self.max_grad_norm, 0)

    def plus(
        self, term: Callable[[TensorDict], Loss], trains: Sequence[nn.Module | nn.Parameter] = ()
    ) -> "Objective":
        """A copy whose loss is this one's plus `term`, and which also `trains` these."""

        def loss(batch: TensorDict) -> Loss:
            for function in (self.loss, term):
                Accesses.enter(function)
            (ours, metrics), (added, more) = self.loss(batch), term(batch)
            return ours + added, metrics | more

        return dataclasses.replace(self, loss=loss, trains=[*self.trains, *trains])

    def then(self, *calls: Callable[[], None]) -> "Objective":
        """A copy that also makes these calls after each optimizer step, once its own `after_step` has run."""
        own = [self.after_step] if self.after_step else []

        def after_step() -> None:
            for call in (*own, *calls):
                Accesses.enter(getattr(call, "func", call))
                call()

        return dataclasses.replace(self, after_step=after_step) if calls else self

    def divided(self) -> list["Objective"]:
        """One objective for each optimizer: `NAME/GROUP` for each of `groups`, then any rest."""
        if not self.groups:
            return [self]
        parts = []
        for group in self.groups:
            own = {name: getattr(group, name) for name in ("lr", "optimizer", "max_grad_norm")}
            own = {name: value for name, value in own.items() if value is not None}
            name = f"{self.name}/{group.name}"
            parts.append(dataclasses.replace(self, name=name, trains=group.parameters, groups=(), **own))
        taken = {parameter for group in self.groups for parameter in group.parameters}
        rest = [parameter for parameter in self.parameters(frozen=True) if parameter not in taken]
        return [*parts, dataclasses.replace(self, trains=rest, groups=())] if rest else parts

    def parameters(self, *, frozen: bool = False) -> list[nn.Parameter]:
        """The trainable parameters, and if asked the `frozen` ones too, each once."""
        groups = (p.parameters() if isinstance(p, nn.Module) else [p] for p in self.trains)
        return list({id(p): p for group in groups for p in group if frozen or p.requires_grad}.values())
