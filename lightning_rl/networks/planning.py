"""Choosing actions by trying them in a model."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_rl.errors import ConfigError, check_int, check_range
from lightning_rl.networks.constants import WithConstants


class MPPI(WithConstants):
    """Model predictive path integral control (Williams et al., 2015), over the best samples only.

    A plan is `[horizon, size]` actions in [-1, 1]. Each iteration draws plans from a Gaussian, and fits
    that anew to the best of them, weighted by the exponential of their values.

    Args:
        horizon: The steps of a plan.
        size: The size of an action.
        samples: The plans drawn in each iteration.
        proposals: The plans that a policy adds to them.
        elites: How many of the best are fitted.
        iterations: How often.
        temperature: What multiplies values before the exponential; higher is greedier.
        min_std: The least spread of the Gaussian, and so of exploration.
        max_std: Its first and greatest spread.
    """

    fixed: Tensor

    def __init__(
        self,
        horizon: int,
        size: int,
        samples: int = 488,
        proposals: int = 24,
        elites: int = 64,
        iterations: int = 6,
        temperature: float = 0.5,
        min_std: float = 0.05,
        max_std: float = 2.0,
    ) -> None:
        super().__init__()
        self._counts = [check_int("proposals", proposals)]
        self._counts += [check_int("samples", samples)] * check_int("iterations", iterations)
        self.elites = check_int("elites", elites)
        self.temperature = check_range("temperature", temperature, 0)
        self.min_std = check_range("min_std", min_std, 0)
        self.max_std = check_range("max_std", max_std, min_std)
        if self.elites > (plans := sum(self._counts[:2])):
            raise ConfigError(f"planner: elites is {elites}, but there are only {plans} plans.")
        generator = torch.Generator().manual_seed(0)
        self.keep(fixed=torch.randn(sum(self._counts), horizon, size, generator=generator))

    def forward(
        self,
        value: Callable[[Tensor], Tensor],
        propose: Callable[[Tensor], Tensor],
        mean: Tensor,
        *,
        explore: bool,
    ) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of the best plans, each `[rows, horizon, size]`.

        Args:
            value: Maps `[rows, plans, horizon, size]` to the `[rows, plans]` returns.
            propose: Maps standard normal noise of that shape to a policy's plans.
            mean: The first mean.
            explore: If false, every call uses the same noise, so that equal inputs give equal plans.
        """
        noise = self.fixed.expand(mean.shape[0], -1, -1, -1)
        first, *draws = (torch.randn_like(noise) if explore else noise).split(self._counts, 1)
        proposed = propose(first)
        known, std = value(proposed), torch.full_like(mean, self.max_std)
        for draw in draws:
            drawn = torch.addcmul(mean[:, None], draw, std[:, None]).clamp(-1, 1)
            values, index = torch.cat([known, value(drawn)], 1).topk(self.elites)
            plans = torch.cat([proposed, drawn], 1)
            best = plans.gather(1, index[..., None, None].expand(-1, -1, *mean.shape[1:]))
            weight = (self.temperature * values).softmax(1)[..., None, None]
            mean = (weight * best).sum(1)
            std = (weight * (best - mean[:, None]).square()).sum(1).sqrt().clamp(self.min_std, self.max_std)
        return mean, std
