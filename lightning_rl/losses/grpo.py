"""The terms of group relative policy optimisation."""

import torch
from torch import Tensor

from lightning_rl.errors import shape_error


def group_advantages(returns: Tensor, *, leave_one_out: bool = False, normalize: bool = True) -> Tensor:
    """Each of the `[groups, episodes]` returns, less the mean of its group. Equal returns give exactly 0.

    Args:
        returns: One for each episode.
        leave_one_out: Take the mean of the group's other episodes.
        normalize: Divide by the group's sample standard deviation, plus 1e-4.
    """
    if returns.ndim != 2 or returns.shape[1] < 2:
        raise shape_error("group_advantages takes [groups, episodes], with several episodes", returns=returns)
    size, returns = returns.shape[1], returns - returns[:, :1]  # The mean of equal numbers may round.
    advantages = (returns - returns.mean(1, keepdim=True)) * (size / (size - 1) if leave_one_out else 1)
    return advantages / (returns.std(1, keepdim=True) + 1e-4) if normalize else advantages


def token_surrogate(
    log_ratio: Tensor,
    advantage: Tensor,
    mask: Tensor,
    clip_low: float,
    clip_high: float,
    *,
    by_action: bool = False,
) -> Tensor:
    """`[rows]`: the sum over each row's tokens of -min(r A, clamp(r, 1 - clip_low, 1 + clip_high) A).

    Args:
        log_ratio: `[rows, tokens]`, log r: the present log-probability less the one that it was drawn with.
        advantage: `[rows]`, A.
        mask: `[rows, tokens]`, true for the tokens that count.
        clip_low: How far r may fall below 1.
        clip_high: How far r may rise above 1.
        by_action: Give all tokens of a row the geometric mean of their r (Zheng et al., 2025).
    """
    if log_ratio.ndim != 2 or mask.shape != log_ratio.shape or advantage.shape != log_ratio.shape[:1]:
        rule = "token_surrogate takes log_ratio and mask [rows, tokens], and advantage [rows]"
        raise shape_error(rule, log_ratio=log_ratio, mask=mask, advantage=advantage)
    log_ratio, advantage = log_ratio.masked_fill(~mask, 0), advantage[:, None]
    if by_action:
        log_ratio = log_ratio.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    ratio = log_ratio.exp()
    terms = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_low, 1 + clip_high) * advantage)
    return (terms * mask).sum(1)


def token_kl(log_prob: Tensor, other: Tensor, drawn: Tensor, mask: Tensor) -> Tensor:
    """`[rows]`: the sum over each row's tokens of (p / b) (q / p - log(q / p) - 1).

    For tokens that were drawn from b, its mean is KL(p || q), and so is the mean of its gradient.

    Args:
        log_prob: `[rows, tokens]`, log p.
        other: Likewise, log q.
        drawn: Likewise, log b.
        mask: Likewise, true for the tokens that count.
    """
    if log_prob.ndim != 2 or not log_prob.shape == other.shape == drawn.shape == mask.shape:
        tensors = {"log_prob": log_prob, "other": other, "drawn": drawn, "mask": mask}
        raise shape_error("token_kl takes tensors of one shape, [rows, tokens]", **tensors)
    gap, log_ratio = ((other - log_prob).masked_fill(~mask, 0), (log_prob - drawn).masked_fill(~mask, 0))
    return (log_ratio.exp() * (gap.expm1() - gap)).sum(1)
