"""The maths of critics that predict a distribution of returns."""

import torch
import torch.nn.functional as F
from torch import Tensor


def project(values: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Share each probability between the two atoms around its value (Bellemare et al., 2017).

    Args:
        values: `[rows, n]`; those outside the support count as its nearest end.
        probabilities: `[rows, n]`.
        support: `[atoms]`, evenly spaced.

    Returns:
        `[rows, atoms]` probabilities.
    """
    atoms = len(support)
    place = ((values - support[0]) / (support[1] - support[0])).clamp(0, atoms - 1)
    below = place.floor().clamp(max=atoms - 2)
    above = (place - below) * probabilities
    projected = probabilities.new_zeros(len(values), atoms)
    index = below.nan_to_num().long()
    return projected.scatter_add(1, index, probabilities - above).scatter_add(1, index + 1, above)


def two_hot(values: Tensor, bins: Tensor) -> Tensor:
    """Weights on the two bins around each value, such that their weighted mean is the value.

    Args:
        values: `[...]`; those outside the bins count as the nearest one.
        bins: `[n]`, rising, at any distances.

    Returns:
        `[..., n]` probabilities.
    """
    passed = ((values[..., None] - bins[:-1]) / (bins[1:] - bins[:-1])).clamp(0, 1)
    return F.pad(passed, (1, 0), value=1.0) - F.pad(passed, (0, 1))


def quantile_huber(quantiles: Tensor, samples: Tensor) -> Tensor:
    """mean over i, j of |tau_i - [u < 0]| huber(u), with u = sample_j - quantile_i (Dabney et al., 2018).

    Args:
        quantiles: `[..., rows, n]`, at the levels tau_i = (i + 1/2) / n.
        samples: `[rows, m]`, equally likely returns.

    Returns:
        `[..., rows]`.
    """
    n = quantiles.shape[-1]
    levels = (torch.arange(n, dtype=quantiles.dtype, device=quantiles.device)[:, None] + 0.5) / n
    error = samples.unsqueeze(-2) - quantiles.unsqueeze(-1)
    huber = F.huber_loss(error, torch.zeros_like(error), reduction="none")
    return (torch.where(error < 0, 1 - levels, levels) * huber).mean((-2, -1))


def truncate(quantiles: Tensor, drop: int) -> Tensor:
    """Pool `[critics, rows, n]` quantiles and drop the top `drop` a critic (Kuznetsov et al., 2020)."""
    critics, _, n = quantiles.shape
    return quantiles.transpose(0, 1).flatten(1).sort(-1).values[:, : critics * (n - drop)]
