"""Tensors of which each rank may hold only a shard."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def is_sharded(tensor: object) -> bool:
    """Whether it is divided among ranks."""
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, in the same memory. A tensor that is not sharded is its own."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole(tensor: Tensor) -> Tensor:
    """All ranks' shards as one tensor. Every rank must call this."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def like(tensor: Tensor, model: Tensor) -> Tensor:
    """This rank's shard of a whole tensor, if `model` is sharded. It sends no message."""
    if not isinstance(model, DTensor) or isinstance(tensor, DTensor):
        return tensor
    return distribute_tensor(tensor.detach(), model.device_mesh, model.placements, src_data_rank=None)
