"""Slowly moving copies of networks."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_rl.core import private_torch, shards
from lightning_rl.errors import check_int, check_range
from lightning_rl.networks.frozen import copy_around_frozen
from lightning_rl.networks.modes import Mode


class Target(nn.Module):
    """A frozen copy that follows `source`. Make it a submodule of an agent and it is kept up.

    It stays as it is if it belongs to another agent, or if its source is frozen and in no objective.
    Frozen encoders are shared with the source, and not copied.

    Args:
        source: The network to follow.
        tau: How far the parameters move at each step; 1 copies them. Buffers are always copied.
        every: The number of updates between steps. With `sys.maxsize` it keeps its first weights.
    """

    def __init__(self, source: nn.Module, tau: float = 1.0, every: int = 1) -> None:
        super().__init__()
        self.tau, self.every = check_range("tau", tau, 0, 1), check_int("target_every", every)
        self.network = copy_around_frozen(source).requires_grad_(False)
        self._mode = Mode.at_rest(self.network)
        # In a list, so that the source does not become a submodule and get saved twice.
        self._source = [source]

    def forward(self, *args: Any) -> Any:
        with self._mode:
            return self.network(*args)

    @property
    def source(self) -> nn.Module:
        """The network that it follows."""
        return self._source[0]

    def pairs(self) -> tuple[list[tuple[Tensor, Tensor]], list[tuple[Tensor, Tensor]]]:
        """The (own, source) pairs of parameters, and those of the buffers that are state."""
        source = self.source
        both = (
            dict(each.named_parameters(remove_duplicate=False)).values() for each in (self.network, source)
        )
        parameters = {own: other for own, other in zip(*both, strict=True) if own is not other}
        state, theirs = self.network.state_dict().keys(), dict(source.named_buffers(remove_duplicate=False))
        buffers = [(b, theirs[name]) for name, b in self.network.named_buffers() if name in state]
        return list(parameters.items()), [pair for pair in buffers if pair[0] is not pair[1]]


class Average(Target):
    """An exponential moving average of `source`'s weights, which spans about a tenth of its steps at first.

    Args:
        source: The network to follow.
        tau: How far the parameters move at each step, in the end.

    Attributes:
        steps: How often it has moved.
    """

    steps: Tensor

    def __init__(self, source: nn.Module, tau: float) -> None:
        super().__init__(source, tau)
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))


class Updater(Protocol):
    """Moves target networks when it is called, which is after every `every` updates."""

    every: int

    def __call__(self) -> None: ...


class TargetUpdater:
    """Moves a `Target`. Made once the networks are on their device, since it holds tensors."""

    def __init__(self, target: Target) -> None:
        self.target, self.every = target, target.every
        parameters, self.buffers = target.pairs()
        self.own, self.theirs = [own for own, _ in parameters], [p for _, p in parameters]
        self._is_sharded = any(map(shards.is_sharded, self.own))

    @torch.no_grad()
    def __call__(self) -> None:
        mine, followed = self.own, self.theirs
        if self._is_sharded:  # Both are cut alike.
            mine, followed = list(map(shards.local, mine)), list(map(shards.local, followed))
        if isinstance(target := self.target, Average):
            rate = (10 / (10 + target.steps)).clamp(min=target.tau)
            for own, theirs in zip(mine, followed, strict=True):
                own.lerp_(theirs, rate.to(own.dtype))
            target.steps.add_(1)
        elif mine:
            private_torch.foreach_lerp_(mine, followed, self.target.tau)
        for own, theirs in self.buffers:
            own.copy_(theirs)


def updaters(targets: Sequence[Target], trained: Iterable[Tensor]) -> list[TargetUpdater]:
    """An updater for each target whose source can move. `trained` are the objectives' parameters."""
    moving = {*trained, *(parameter for target in targets for parameter in target.parameters())}

    def can_move(source: nn.Module) -> bool:
        parameters = list(source.parameters())
        return not parameters or any(p.requires_grad or p in moving for p in parameters)

    return [TargetUpdater(target) for target in targets if can_move(target.source)]
