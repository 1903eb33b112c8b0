"""Distributions over actions, written for speed and for tracing.

Each takes and gives actions in the env's own units, with any leading batch shape. `sample` explores
and `mode` does not. `log_prob` and `entropy` have the batch shape. Continuous densities are over
actions scaled to [-1, 1], so entropy targets and coefficients do not depend on the env's units.
Over a Box, `sample` can be given its standard normal `noise`, `[..., size]`.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_rl.errors import shape_error
from lightning_rl.networks.constants import WithConstants
from lightning_rl.specs import Space

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# Finite, so that 0 * logit is 0 in an entropy and its gradient is never NaN.
ILLEGAL = -1e30

#: A tensor in the env's units, or a dictionary of actions that is nested as the action space is.
Action: TypeAlias = Any


class Distribution(Protocol):
    """What an actor returns for a step."""

    def sample(self) -> Action:
        """The actions to explore with."""

    def mode(self) -> Action:
        """The actions to be judged by."""


def _noise(like: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        return torch.randn_like(like)
    if given.shape != like.shape:
        raise shape_error(f"This distribution takes noise {list(like.shape)}", noise=given)
    return given


class Scale(WithConstants):
    """Maps a Box to flat vectors in [-1, 1] and back. An element that lacks a bound is not scaled."""

    centre: Tensor
    radius: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        low, high = (torch.from_numpy(bound).flatten() for bound in space.bounds())
        bounded = (high - low) < torch.finfo(torch.float32).max
        dtype = torch.get_default_dtype()
        centre = torch.where(bounded, (high + low) / 2, torch.zeros_like(low).clamp(low, high))
        radius = torch.where(bounded & (high > low), (high - low) / 2, 1)
        self.keep(centre=centre.to(dtype), radius=radius.to(dtype))
        self.shape = space.shape
        self.bounded = bool(bounded.all())
        self.identity = bool((centre == 0).all() and (radius == 1).all())

    def to_unit(self, action: Tensor) -> Tensor:
        """`[..., *shape]` in the env's units to `[..., size]`."""
        if len(self.shape) != 1:
            action = action.reshape(*action.shape[: action.ndim - len(self.shape)], -1)
        return action if self.identity else (action - self.centre) / self.radius

    def to_env(self, unit: Tensor) -> Tensor:
        """`[..., size]` to `[..., *shape]` in the env's units."""
        action = unit if self.identity else torch.addcmul(self.centre, unit, self.radius)
        return action if len(self.shape) == 1 else action.reshape(unit.shape[:-1] + self.shape)


class Categorical:
    """Independent choices, one for each element of `start`.

    Args:
        logits: `[..., *start.shape, choices]`, `ILLEGAL` where an action may not be taken.
        start: The value of each element's first choice.
    """

    def __init__(self, logits: Tensor, start: Tensor) -> None:
        self.logits, self.start = logits, start

    @functools.cached_property
    def log_probs(self) -> Tensor:
        """The log-probability of every choice."""
        return self.logits.log_softmax(-1)

    def sample(self) -> Tensor:
        # The Gumbel-max trick, with the uniform draw kept off 0 so that the noise is finite.
        noise = torch.rand_like(self.logits).clamp_min_(1e-20).log_().neg_().log_()
        return (self.logits - noise).argmax(-1) + self.start

    def mode(self) -> Tensor:
        return self.logits.argmax(-1) + self.start

    def log_prob(self, action: Tensor) -> Tensor:
        return self._sum(self.select(self.log_probs, action))

    def entropy(self) -> Tensor:
        return -self._sum((self.log_probs.exp() * self.log_probs).sum(-1))

    def select(self, values: Tensor, action: Tensor) -> Tensor:
        """From `values` `[..., choices]`, those of `action`. `values` may have further leading axes."""
        if action.shape != self.logits.shape[:-1] or values.shape[-action.ndim - 1 :] != self.logits.shape:
            rule = f"This distribution takes an action {list(self.logits.shape[:-1])}"
            raise shape_error(
                f"{rule} and values that end in {list(self.logits.shape)}", action=action, values=values
            )
        index = (action - self.start).expand(values.shape[:-1])
        return values.gather(-1, index.unsqueeze(-1)).squeeze(-1)

    def _sum(self, values: Tensor) -> Tensor:
        return values.flatten(-self.start.ndim).sum(-1) if self.start.ndim else values


class EpsilonGreedy(Categorical):
    """The best legal action by value, or with probability `epsilon` any legal one."""

    def __init__(self, values: Tensor, start: Tensor, epsilon: Tensor) -> None:
        super().__init__(values, start)
        self.epsilon = epsilon

    def sample(self) -> Tensor:
        scores = torch.rand_like(self.logits).masked_fill(self.logits <= ILLEGAL, -1)
        explore = torch.rand_like(self.logits[..., :1]) < self.epsilon
        return torch.where(explore, scores, self.logits).argmax(-1) + self.start


class Gaussian:
    """A diagonal Gaussian with `mean` `[..., size]`. Samples may leave the bounds."""

    def __init__(self, mean: Tensor, log_std: Tensor, scale: Scale) -> None:
        self.mean, self.log_std, self.scale = mean, log_std, scale

    def sample(self, noise: Tensor | None = None) -> Tensor:
        noise = _noise(self.mean, noise)
        return self.scale.to_env(torch.addcmul(self.mean, noise, self.log_std.exp()))

    def mode(self) -> Tensor:
        return self.scale.to_env(self.mean)

    def log_prob(self, action: Tensor) -> Tensor:
        if action.shape != (shape := self.mean.shape[:-1] + self.scale.shape):
            raise shape_error(f"This distribution takes an action {list(shape)}", action=action)
        z = (self.scale.to_unit(action) - self.mean) / self.log_std.exp()
        return -(0.5 * z.square() + (self.log_std + _HALF_LOG_2PI)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_2PI)).sum(-1).expand(self.mean.shape[:-1])


class TanhGaussian:
    """A diagonal Gaussian squashed into the bounds. Samples are reparameterised."""

    def __init__(self, mean: Tensor, log_std: Tensor, scale: Scale) -> None:
        self.mean, self.log_std, self.scale = mean, log_std, scale

    def sample(self, noise: Tensor | None = None) -> Tensor:
        noise = _noise(self.mean, noise)
        return self.scale.to_env(torch.addcmul(self.mean, noise, self.log_std.exp()).tanh())

    def mode(self) -> Tensor:
        return self.scale.to_env(self.mean.tanh())

    def sample_with_log_prob(self, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """An action and its log-probability. `noise` is standard normal, drawn if not given."""
        noise = _noise(self.mean, noise)
        u = torch.addcmul(self.mean, noise, self.log_std.exp())
        # log(1 - tanh(u)^2) = 2 (log 2 - u - softplus(-2u)), which stays exact where tanh saturates.
        terms = 2 * (u + F.softplus(-2 * u)) - self.log_std - 0.5 * noise.square()
        constant = u.shape[-1] * (_HALF_LOG_2PI + 2 * math.log(2))
        return self.scale.to_env(u.tanh()), terms.sum(-1) - constant


class Unsquashed(TanhGaussian):
    """A `TanhGaussian` that is given its mode `unit`, and not the mean before the tanh."""

    def __init__(self, unit: Tensor, log_std: Tensor, scale: Scale) -> None:
        # The gradient passes by the inverse, whose slope has no limit at the bounds.
        near = unit.detach().clamp(-0.99, 0.99)
        super().__init__(unit + (0.5 * ((1 + near) / (1 - near)).log() - near), log_std, scale)
        self.unit = unit

    def mode(self) -> Tensor:
        return self.scale.to_env(self.unit.clamp(-1, 1))


class Perturbed:
    """A deterministic action `unit` in [-1, 1], explored with clipped Gaussian noise."""

    def __init__(self, unit: Tensor, std: Tensor, scale: Scale) -> None:
        self.unit, self.std, self.scale = unit, std, scale

    def sample(self, noise: Tensor | None = None) -> Tensor:
        return self.shifted(_noise(self.unit, noise) * self.std)

    def mode(self) -> Tensor:
        return self.scale.to_env(self.unit)

    def shifted(self, noise: Tensor) -> Tensor:
        """The action moved by `noise`, in units of half the range, and kept within bounds."""
        return self.scale.to_env((self.unit + _noise(self.unit, noise)).clamp(-1, 1))


class Joint:
    """Independent distributions for the parts of a Dict or Tuple action."""

    def __init__(self, parts: Mapping[str, "Categorical | Gaussian | Joint"]) -> None:
        self.parts = parts

    def sample(self) -> dict[str, Action]:
        return {name: part.sample() for name, part in self.parts.items()}

    def mode(self) -> dict[str, Action]:
        return {name: part.mode() for name, part in self.parts.items()}

    def log_prob(self, action: Action) -> Tensor:
        return torch.stack([p.log_prob(action[name]) for name, p in self.parts.items()]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts.values()]).sum(0)


def probabilities(distribution: Distribution) -> Tensor | dict[str, Any] | None:
    """`[..., choices]` for a categorical distribution, the same by part for a joint one, and else None."""
    if isinstance(distribution, Joint):
        parts = {name: probabilities(part) for name, part in distribution.parts.items()}
        return {name: part for name, part in parts.items() if part is not None} or None
    # The logits of a greedy choice are values.
    return distribution.logits.softmax(-1) if type(distribution) is Categorical else None
