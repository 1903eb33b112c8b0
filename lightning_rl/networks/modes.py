"""Switching between training and evaluation mode at the rate of env steps."""

import functools
from collections.abc import Iterator

from torch import Tensor, nn


def running_statistics(layer: nn.Module) -> list[Tensor]:
    """The buffers that a layer moves in training mode, and that ranks must therefore average.

    A layer declares their names as `running_statistics`. By default they are those of torch's batch norm.
    """
    buffers = layer.named_buffers(recurse=False)
    if declared := tuple(getattr(layer, "running_statistics", ())):
        return [buffer for name, buffer in buffers if name in declared]
    return [buffer for name, buffer in buffers if name.endswith(("running_mean", "running_var"))]


def keep_in_eval(module: nn.Module) -> nn.Module:
    """Put a module in eval mode for good: `train` no longer reaches it or any of its layers."""
    for layer in module.eval().modules():
        vars(layer)["train"] = functools.partial(_unchanged, layer)
    return module


def is_kept_in_eval(layer: nn.Module) -> bool:
    """Whether `keep_in_eval` has reached this layer."""
    return getattr(vars(layer).get("train"), "func", None) is _unchanged


def _unchanged(layer: nn.Module, mode: bool = True) -> nn.Module:
    return layer


class Mode:
    """A reusable context in which a module tree is in training mode, or out of it.

    `Module.train` walks the tree through `__setattr__`, which costs more than a small forward pass.

    Args:
        module: The tree, or some of its layers.
        training: The mode to be in.
        having: Only the layers that have this attribute are switched.
    """

    def __init__(
        self, module: nn.Module | Iterator[nn.Module], *, training: bool, having: str = "training"
    ) -> None:
        layers = module.modules() if isinstance(module, nn.Module) else module
        self._modules = [layer for layer in layers if hasattr(layer, having)]
        self._training = training

    @classmethod
    def at_rest(cls, module: nn.Module) -> "Mode":
        """Running statistics are used and not moved, while dropout and noise go on as they were."""
        layers = (m for m in module.modules() if running_statistics(m) or hasattr(m, "running_mean"))
        return cls(layers, training=False)

    def __enter__(self) -> None:
        self._before = [module.training for module in self._modules]
        for module in self._modules:
            module.__dict__["training"] = self._training

    def __exit__(self, *_: object) -> None:
        for module, training in zip(self._modules, self._before, strict=True):
            module.__dict__["training"] = training
