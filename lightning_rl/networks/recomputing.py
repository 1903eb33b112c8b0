"""Activation checkpointing: the backward pass computes again what the forward pass did not keep."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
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
        module.forward = _InRuns(module, _stacked)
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
        forward = functools.partial(type(self.module).forward, self.module, **kwargs)
        return _checkpointed([self.module], forward, *args)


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
    layers = [layer for part in parts for layer in part.modules()]
    again = _as_then(
        {layer: layer.training for layer in layers},
        {
            (layer, name): buffer.clone()
            for layer in layers
            for name, buffer in layer.named_buffers(recurse=False)
            if layer.training
        },
    )
    contexts = (contextlib.nullcontext(), again)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts)


@contextlib.contextmanager
def _as_then(modes: dict[nn.Module, bool], buffers: dict[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    """The second pass gets the modes and running statistics of the first, and moves only copies of them."""
    with contextlib.ExitStack() as undo:
        for (layer, name), value in ({(m, "training"): mode for m, mode in modes.items()} | buffers).items():
            undo.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)
        yield
