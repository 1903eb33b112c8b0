"""Activation checkpointing: the backward pass computes again what the forward pass did not keep."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_rl.networks.blocks import is_callable
from lightning_rl.networks.bodies import MLP, Ensemble


def recompute(module: nn.Module, *, is_listed: bool = False) -> int:
    """Keep only the inputs of each block in a `ModuleList`, and of each run of layers in a `Sequential`.

    Modules and their names stay as they are. Returns how many were changed.
    """
    if "forward" in vars(module) or not any(p.requires_grad for p in module.parameters()):
        return 0
    if isinstance(module, Ensemble) and module.stacked:
        module.forward = _InRuns(module, _stacked)  # type: ignore[method-assign]
        return 1
    if type(module).forward in (nn.Sequential.forward, MLP.forward):
        if not any(map(_has_blocks, module.children())):
            module.forward = _InRuns(module, _plain)
            return 1
    elif is_listed and is_callable(module) and any(module.children()) and not _has_blocks(module):
        module.forward = _Whole(module)
        return 1
    lists = isinstance(module, (nn.ModuleList, nn.Sequential))
    return sum(recompute(child, is_listed=lists) for child in module.children())


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _has_blocks(module: nn.Module) -> bool:
    """Whether it lists several trained parts of one class that have layers of their own."""
    for inner in (m for m in module.modules() if isinstance(m, (nn.ModuleList, nn.Sequential))):
        kinds = [type(part) for part in inner.children() if list(part.children()) and _has_weights(part)]
        if len(set(kinds)) < len(kinds):
            return True
    return False


class _Whole:
    """A module's `forward`. Unlike a closure, it follows the module into copies and other processes."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def forward(named: dict[str, Any], *given: Any) -> Any:
            return type(self.module).forward(self.module, *given, **named)

        # Torch finds the devices whose generators it must restore among the positional arguments.
        return _checkpointed([self.module], forward, kwargs, *args)


def _plain(module: nn.Module, x: Tensor) -> tuple[list[nn.Module], Tensor]:
    return list(module), x  # type: ignore[call-overload]


def _stacked(module: Any, x: Tensor) -> tuple[list[nn.Module], Tensor]:
    return list(module.layers), x.expand(module.copies, -1, -1)


class _InRuns(_Whole):
    """Cuts a chain of n layers into about sqrt(n) runs, which keeps the fewest activations."""

    def __init__(
        self, module: nn.Module, chain: Callable[[Any, Tensor], tuple[list[nn.Module], Tensor]]
    ) -> None:
        self.module, self.chain = module, chain

    def __call__(self, x: Tensor) -> Tensor:
        layers, x = self.chain(self.module, x)
        # A run starts with weights, since an activation may overwrite its input.
        starts = [index for index, layer in enumerate(layers) if _has_weights(layer)]
        starts = starts[:: math.ceil(math.sqrt(len(starts)))]
        x = _run(layers[: starts[0]], x)
        for start, end in itertools.pairwise([*starts, len(layers)]):
            x = _checkpointed(layers[start:end], functools.partial(_run, layers[start:end]), x)
        return x


def _run(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _checkpointed(parts: Sequence[nn.Module], forward: Callable[..., Any], *args: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args)
    contexts = (contextlib.nullcontext(), _AsNow([layer for part in parts for layer in part.modules()]))
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts)


class _AsNow:
    """A context with the layers' present modes and running statistics, in which only copies of those move."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._values: dict[tuple[nn.Module, str], Any] = {(m, "training"): m.training for m in layers}
        for layer in (layer for layer in layers if layer.training):
            self._values |= {(layer, name): own.clone() for name, own in layer.named_buffers(recurse=False)}

    def __enter__(self) -> None:
        self._later = {place: getattr(*place) for place in self._values}
        for place, value in self._values.items():
            setattr(*place, value.clone() if isinstance(value, Tensor) else value)

    def __exit__(self, *_: object) -> None:
        for place, value in self._later.items():
            setattr(*place, value)
