"""Which optimizer steps which of an objective's parameters."""

import collections
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.errors import ConfigError
from lightning_rl.update.adam import AdamStep, is_plain_adam
from lightning_rl.update.objective import Objective


@dataclasses.dataclass
class Share:
    """The parameters of one objective that one optimizer steps.

    Attributes:
        adams: Together they stand in for the optimizer's `step`. Empty if nothing can.
    """

    optimizer: Optimizer
    parameters: list[Tensor]
    adams: list[AdamStep] = dataclasses.field(default_factory=list)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of all of an optimizer's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def match(
    objectives: Sequence[Objective], optimizers: Sequence[Optimizer], *, fuse: bool
) -> list[list[Share]]:
    """Each objective's shares. Parameters are matched by identity, and those without an optimizer left out.

    A parameter may be in several optimizers if there is one for each objective, in their order. With `fuse`,
    our own step stands in for Adam's.
    """
    holders = collections.defaultdict(list)
    for optimizer in optimizers:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigError(
                "optimizer: LBFGS would compute each loss many times. Use Adam, SGD or the like."
            )
        for parameter in set(parameters_of(optimizer)):
            holders[parameter].append(optimizer)
    matched = []
    for index, objective in enumerate(objectives):
        own = optimizers[index] if len(optimizers) == len(objectives) else None
        shares: dict[Optimizer, Share] = {}
        for parameter in objective.parameters():
            found = [own] if own in holders[parameter] else holders[parameter]
            if len(found) > 1:
                raise ConfigError(
                    f"configure_optimizers: {len(found)} optimizers hold one parameter of the objective "
                    f"{objective.name!r}. Give it to one, or return one for each objective, in order."
                )
            for optimizer in filter(None, found):
                shares.setdefault(optimizer, Share(optimizer, [])).parameters.append(parameter)
        matched.append(list(shares.values()))
    for optimizer in filter(is_plain_adam, optimizers if fuse else ()):
        _add_adams(
            optimizer, [share for shares in matched for share in shares if share.optimizer is optimizer]
        )
    return matched


def _add_adams(optimizer: Optimizer, shares: Sequence[Share]) -> None:
    """Give one `AdamStep` to each set of parameters that always step together, and alike."""
    users = collections.defaultdict(list)
    for index, share in enumerate(shares):
        for parameter in share.parameters:
            users[parameter].append(index)
    if not all(parameter.is_contiguous() for parameter in users):
        return
    for group in optimizer.param_groups:
        alike = collections.defaultdict(list)
        for parameter in filter(users.__contains__, group["params"]):
            steps = float(optimizer.state[parameter].get("step", 0))
            alike[tuple(users[parameter]), steps, parameter.dtype].append(parameter)
        for (indices, *_), parameters in alike.items():
            adam = AdamStep(optimizer, group, parameters)
            for index in indices:
                shares[index].adams.append(adam)
