"""What a critic's `[..., rows, size]` outputs mean, and how they are trained."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_rl.errors import ConfigError, check_int, check_range, shape_error
from lightning_rl.losses.distributional import project, quantile_huber, truncate, two_hot
from lightning_rl.losses.symlog import symexp, symlog
from lightning_rl.networks.constants import WithConstants


class CriticHead(WithConstants):
    """The base of critic heads. `size` is the number of outputs for one state and action."""

    size: int

    def value(self, outputs: Tensor) -> Tensor:
        """The expected return, `[..., rows]`."""
        raise NotImplementedError

    def cautious_value(self, outputs: Tensor) -> Tensor:
        """What an actor maximises, `[rows]`, given an ensemble's `[critics, rows, size]`."""
        return self.value(outputs).amin(0)

    def target(self, reward: Tensor, discount: Tensor, following: Tensor) -> Tensor:
        """reward + discount * following, from the pessimistic end of `[critics, rows, size]`.

        `reward` and `discount` are `[rows, 1]`.
        """
        raise NotImplementedError

    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The loss for each `[critics, rows]`, and the error `[rows]` that sets priorities."""
        raise NotImplementedError

    def _check_target(self, reward: Tensor, discount: Tensor, following: Tensor) -> None:
        column = (*following.shape[1:-1], 1)
        fits = reward.shape == column and getattr(discount, "shape", ()) in (column, ())
        if not fits or following.ndim < 3 or following.shape[-1] != self.size:
            rule = f"takes reward and discount [rows, 1], and following [critics, rows, {self.size}]"
            given = {"reward": reward, "discount": torch.as_tensor(discount), "following": following}
            raise shape_error(f"{type(self).__name__}.target {rule}", **given)

    def _check_loss(self, outputs: Tensor, target: Tensor, columns: int) -> None:
        fits = target.shape == (*outputs.shape[1:-1], columns)
        if not fits or outputs.ndim < 3 or outputs.shape[-1] != self.size:
            rule = f"takes outputs [critics, rows, {self.size}] and target [rows, {columns}]"
            raise shape_error(f"{type(self).__name__}.loss {rule}", outputs=outputs, target=target)


class Scalar(CriticHead):
    """The expected return alone.

    Args:
        huber: Whether errors above 1 count linearly. Otherwise the loss is the squared error.
    """

    def __init__(self, huber: bool = False) -> None:
        super().__init__()
        self.size, self.huber = 1, huber

    def value(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def target(self, reward: Tensor, discount: Tensor, following: Tensor) -> Tensor:
        self._check_target(reward, discount, following)
        return torch.addcmul(reward, discount, following.amin(0))

    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        self._check_loss(outputs, target, 1)
        value, target = outputs.squeeze(-1), target.squeeze(-1).expand(outputs.shape[:-1])
        loss = (F.huber_loss if self.huber else F.mse_loss)(value, target, reduction="none")
        return loss, (value.detach() - target).abs().mean(0)


class Atoms(CriticHead):
    """A categorical distribution over evenly spaced returns (C51).

    Args:
        low: The lowest return.
        high: The highest return.
        atoms: The number of returns.
    """

    support: Tensor

    def __init__(self, low: float = -10.0, high: float = 10.0, atoms: int = 51) -> None:
        super().__init__()
        if not low < high:
            raise ConfigError(f"critic_head: low must be below high, got {low} and {high}.")
        self.size = check_int("atoms", atoms, 2)
        self.keep(support=torch.linspace(low, high, self.size))

    def value(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1)

    def target(self, reward: Tensor, discount: Tensor, following: Tensor) -> Tensor:
        self._check_target(reward, discount, following)
        lowest = self.value(following).argmin(0)[None, :, None].expand(1, -1, self.size)
        probabilities = following.gather(0, lowest)[0].softmax(-1)
        return project(reward + discount * self.support, probabilities, self.support)

    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        self._check_loss(outputs, target, self.size)
        cross_entropy = -(target * outputs.log_softmax(-1)).sum(-1)
        return cross_entropy, cross_entropy.detach().mean(0)


class Quantiles(CriticHead):
    """Evenly spaced quantiles of the return (QR-DQN, TQC).

    Args:
        quantiles: How many each critic predicts.
        drop: How many of the highest, for each critic, are left out of the pooled target.
    """

    def __init__(self, quantiles: int = 25, drop: int = 0) -> None:
        super().__init__()
        self.drop = check_int("drop", drop, 0)
        self.size = check_int("quantiles", quantiles, self.drop + 1)

    def value(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    def cautious_value(self, outputs: Tensor) -> Tensor:
        # Truncation has made the targets pessimistic already.
        return outputs.mean((0, -1))

    def target(self, reward: Tensor, discount: Tensor, following: Tensor) -> Tensor:
        self._check_target(reward, discount, following)
        return reward + discount * truncate(following, self.drop)

    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        self._check_loss(outputs, target, target.shape[-1])
        loss = quantile_huber(outputs, target)
        return loss, loss.detach().mean(0)


class TwoHot(CriticHead):
    """A number of any size, learnt as a choice among bins that are evenly spaced on the `symlog` scale.

    Args:
        bins: Their number, which must be odd.
        limit: The symlog of the highest. The lowest is its negative.
        unbiased: Average the bins as returns, which gives the expected return. Otherwise they are averaged
            on the symlog scale, which underrates large and uncertain returns, but gives the far bins of an
            untrained network no sway.
    """

    bins: Tensor

    def __init__(self, bins: int = 101, limit: float = 10.0, unbiased: bool = False) -> None:
        super().__init__()
        self.size, self.unbiased = check_int("bins", bins, 3), unbiased
        if self.size % 2 == 0:
            raise ConfigError(f"bins must be odd, so that one is 0, got {bins}.")
        upper = torch.linspace(0, check_range("limit", limit, 1e-3, 80), self.size // 2 + 1)
        upper = symexp(upper) if unbiased else upper
        self.keep(bins=torch.cat([-upper[1:].flip(0), upper]))

    def value(self, outputs: Tensor) -> Tensor:
        chances, middle = outputs.softmax(-1), self.size // 2
        if not self.unbiased:
            return symexp((chances * self.bins).sum(-1))
        # Opposite bins first. They are huge, and would otherwise drown the rest in rounding errors.
        surplus = chances[..., middle + 1 :] - chances[..., :middle].flip(-1)
        return (surplus * self.bins[middle + 1 :]).sum(-1)

    def target(self, reward: Tensor, discount: Tensor, following: Tensor) -> Tensor:
        self._check_target(reward, discount, following)
        return reward + discount * self.value(following).amin(0)[..., None]

    def encode(self, values: Tensor) -> Tensor:
        """The `[..., bins]` probabilities whose `value` is `values` `[..., 1]`."""
        if values.shape[-1:] != (1,):
            raise shape_error("TwoHot.encode takes values [..., 1]", values=values)
        return two_hot((values if self.unbiased else symlog(values)).squeeze(-1), self.bins)

    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        self._check_loss(outputs, target, 1)
        cross_entropy = -(self.encode(target) * outputs.log_softmax(-1)).sum(-1)
        return cross_entropy, cross_entropy.detach().mean(0)
