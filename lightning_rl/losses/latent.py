"""The maths of world models with categorical latents."""

from torch import Tensor

from lightning_rl.errors import shape_error


def mix_uniform(logits: Tensor, share: float) -> Tensor:
    """log((1 - share) softmax(logits) + share / n) over the last axis, so that no choice is ruled out."""
    return ((1 - share) * logits.softmax(-1) + share / logits.shape[-1]).log()


def balanced_kl(posterior: Tensor, prior: Tensor, free_nats: float) -> tuple[Tensor, Tensor]:
    """max(free_nats, KL(posterior || prior)), once to train each side (Hafner et al., 2025).

    Args:
        posterior: `[..., latents, classes]` log-probabilities. The divergence is summed over the latents.
        prior: The same.
        free_nats: Below this divergence there is no gradient.

    Returns:
        The dynamics loss, which moves only the prior, and the representation loss, which moves only the
        posterior. Each is `[...]`.
    """
    if posterior.shape != prior.shape or prior.ndim < 2:
        rule = "balanced_kl takes two tensors of one shape, [..., latents, classes]"
        raise shape_error(rule, posterior=posterior, prior=prior)

    def kl(p: Tensor, q: Tensor) -> Tensor:
        return (p.exp() * (p - q)).sum((-2, -1)).clamp(min=free_nats)

    return kl(posterior.detach(), prior), kl(posterior, prior.detach())
