"""Gradients of networks that FSDP2 has sharded."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_rl.core import private_torch, shards
from lightning_rl.update.backend import GradientBackend, take_gradients
from lightning_rl.update.objective import Loss


class Root(nn.Module):
    """The parent that FSDP needs to overlap and free its units' messages. Its `forward` is a whole loss."""

    def __init__(self, units: Sequence[nn.Module]) -> None:
        super().__init__()
        self.units = nn.ModuleList(units)

    def forward(self, call: Callable[[], object]) -> None:
        call()


class ShardedBackend(GradientBackend):
    """A sharded parameter's gradient is sharded alike, and FSDP reduces it during the backward pass.

    Args:
        root: The sharded `Root`.
        agent: Has all parameters.
    """

    def __init__(self, root: Any, agent: nn.Module) -> None:
        self._root, self._agent = root, agent

    @contextlib.contextmanager
    def only(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Freeze all others for the time, since FSDP cannot be asked for some gradients alone."""
        own = set(parameters)
        others = [p for p in self._agent.parameters() if p.requires_grad and p not in own]
        for parameter in others:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in others:
                parameter.requires_grad = True

    def forward(self, compute: Callable[[], Loss], *, is_last: bool) -> Loss:
        """`compute()`. Unless `is_last`, its gradients wait to be reduced with those of the next."""
        self._root.set_requires_gradient_sync(is_last)
        outcome: list[Any] = []

        def call() -> None:
            try:
                outcome.append(compute())
            except BaseException as stop:  # FSDP must see the end of the pass first.
                outcome.append(stop)

        self._root(call)
        if isinstance(outcome[0], BaseException):
            raise outcome.pop()
        return outcome.pop()

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        loss.backward()  # `autograd.grad` would give zeros, since the loss has read gathered copies.
        return take_gradients(parameters)

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        norms = torch.stack(private_torch.foreach_norm(list(map(shards.local, gradients))))
        # Each rank adds its part of every number that several ranks hold.
        shares = norms.new_tensor([_pieces(gradient) / self.ranks.size for gradient in gradients])
        dist.all_reduce(total := (norms.square() * shares).sum())
        return total.sqrt()


def _pieces(tensor: Any) -> int:
    if not shards.is_sharded(tensor):
        return 1
    cuts = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in cuts if not placement.is_replicate())
