"""Tensor parallelism among ranks that each have rows of their own."""

import fnmatch
import zlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from lightning_rl.core.private_torch import tree_leaves, tree_map
from lightning_rl.core.ranks import Ranks
from lightning_rl.errors import ConfigError, RunError, suggestion


def parallelize(unit: nn.Module, plan: Mapping[str, ParallelStyle], mesh: DeviceMesh, ranks: Ranks) -> None:
    """Apply a plan, which expects equal inputs on all ranks of `mesh`: so the unit gets all of their rows."""
    layers, kind = dict(unit.named_modules()), type(unit).__name__
    if unknown := next((name for name in plan if not fnmatch.filter(layers, name)), None):
        raise ConfigError(
            f"configure_sharding: {kind} has no layer {unknown!r}.{suggestion(unknown, layers)}"
        )
    for name, layer in layers.items():
        drops = layer.p if isinstance(layer, nn.Dropout) else getattr(layer, "dropout", 0)
        if (isinstance(drops, float) and drops > 0) or hasattr(layer, "explores"):
            raise ConfigError(
                f"configure_sharding: layer {name} of {kind} is random, and the ranks of a tensor-parallel "
                "unit must compute alike. Choose a unit without it."
            )
    parallelize_module(unit, mesh, dict(plan))
    rows = _JoinedRows(mesh, ranks)
    unit.register_forward_pre_hook(rows.join, with_kwargs=True)
    unit.register_forward_hook(rows.take_own)


class _JoinedRows:
    """Within the unit, gradients are divided by the number of ranks, so that their sum is the mean."""

    def __init__(self, mesh: DeviceMesh, ranks: Ranks) -> None:
        self._mesh, self._ranks, self._size = mesh, ranks, mesh.size()

    def join(self, unit: nn.Module, *inputs: Any) -> Any:
        shapes = [tuple(x.shape) for x in tree_leaves(inputs) if isinstance(x, Tensor)]
        (seen,) = self._ranks.exchange(zlib.crc32(repr(shapes).encode()))
        if len({*seen}) > 1 or len({shape[:1] for shape in shapes}) != 1:
            raise RunError(
                f"configure_sharding: a tensor-parallel {type(unit).__name__} needs [rows, ...] inputs of "
                f"the same shapes on every rank, and rank {self._ranks.rank} has {shapes}."
            )
        return tree_map(self._joined, inputs)

    def take_own(self, _: nn.Module, __: Any, outputs: Any) -> Any:
        return tree_map(self._own, outputs)

    def _joined(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        joined = DTensor.from_local(x.contiguous(), self._mesh, [Shard(0)]).full_tensor()
        return _with_gradient_times(joined, self._size)

    def _own(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        same = DTensor.from_local(_with_gradient_times(x, 1 / self._size), self._mesh, [Replicate()])
        return same.redistribute(placements=[Shard(0)]).to_local()


def _with_gradient_times(x: Tensor, factor: float) -> Tensor:
    if x.requires_grad:
        (x := x.clone()).register_hook(lambda gradient: gradient * factor)
    return x
