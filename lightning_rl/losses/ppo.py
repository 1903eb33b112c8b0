"""The terms of proximal policy optimisation, for each row. All tensors are `[rows]`."""

import torch
from torch import Tensor

from lightning_rl.errors import shape_error


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """-min(r A, clamp(r, 1 - clip, 1 + clip) A), where r is new over old probability."""
    if ratio.shape != advantage.shape:
        raise shape_error("clipped_surrogate takes tensors of one shape", ratio=ratio, advantage=advantage)
    if getattr(clip, "shape", ()) not in ((), (1,), ratio.shape):
        raise shape_error("clipped_surrogate takes one clip, or one for each ratio", ratio=ratio, clip=clip)
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def value_error(value: Tensor, target: Tensor, old: Tensor, clip: float | None) -> Tensor:
    """(v - target)^2; with `clip`, the larger of that and the error of v kept within `clip` of `old`."""
    if not value.shape == target.shape == old.shape:
        raise shape_error("value_error takes tensors of one shape", value=value, target=target, old=old)
    error = (value - target).square()
    if clip is None:
        return error
    return torch.maximum(error, (old + (value - old).clamp(-clip, clip) - target).square())
