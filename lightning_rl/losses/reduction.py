"""Means over a minibatch whose rows may carry weights."""

import torch
from torch import Tensor

from lightning_rl.errors import shape_error
from lightning_rl.losses.minibatch import whole_minibatch


def weighted_mean(values: Tensor, weight: Tensor | None) -> Tensor:
    """The mean of `values` `[..., rows]`, each row times its `weight` `[rows, 1]` if there is one."""
    if weight is None:
        return values.mean()
    by_row = _by_row(weight)
    if values.shape[-by_row.ndim :] != by_row.shape:
        rule = "weighted_mean takes values [..., rows] and weight [rows, 1]"
        raise shape_error(rule, values=values, weight=weight)
    return (values * by_row).mean()


def standardize(values: Tensor, weight: Tensor | None) -> Tensor:
    """`values` `[rows]` with mean 0 and standard deviation 1 over the minibatch's rows whose weight is 1."""
    if weight is None:
        if len(every := whole_minibatch(values)) < 2:
            return values
        std, centre = torch.std_mean(every)
        return (values - centre) / (std + 1e-8)
    if values.shape != (by_row := _by_row(weight)).shape:
        rule = "standardize takes values [rows] and weight [rows, 1]"
        raise shape_error(rule, values=values, weight=weight)
    every, by_row = whole_minibatch(values), whole_minibatch(by_row)
    centre = (every * by_row).sum() / by_row.sum().clamp(min=1)
    variance = ((every - centre).square() * by_row).sum() / (by_row.sum() - 1).clamp(min=1)
    return (values - centre) / (variance.sqrt() + 1e-8)


def _by_row(weight: Tensor) -> Tensor:
    return weight.squeeze(-1) if weight.ndim > 1 else weight
