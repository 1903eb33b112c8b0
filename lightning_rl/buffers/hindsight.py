"""Hindsight relabelling with the "future" strategy (Andrychowicz et al., 2017)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lightning_rl.core.fields import DONE, REWARD, TERMINATED, TRUNCATED, Fields
from lightning_rl.errors import ConfigError

ACHIEVED = ("next", "observation", "achieved_goal")
DESIRED = ("observation", "desired_goal")


class _GoalMethod:
    """Calls one of a goal env's methods on a batch, or row by row if it was written for one goal."""

    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self._name, self._method = name, method
        self._takes_batches: bool | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self._takes_batches is None:
            self._takes_batches = self._probe(achieved, desired)
        try:
            values = (self._together if self._takes_batches else self._one_by_one)(achieved, desired)
        except (KeyError, ValueError) as error:
            raise ConfigError(
                f"hindsight: {self._name} must give one number for each goal, from the goals alone and an "
                f"empty info. It led to {error!r}."
            ) from error
        if not np.isfinite(values).all():
            raise ConfigError(f"hindsight: {self._name} gave a NaN or an infinity for a relabelled goal.")
        return values

    def _probe(self, achieved: np.ndarray, desired: np.ndarray) -> bool:
        # No axis of a goal is this long, so a function of one goal cannot give the right shape by chance.
        index = np.arange(max(achieved.shape[1:], default=1) + 2) % len(achieved)
        achieved, desired = achieved[index], desired[index]
        try:
            together = self._together(achieved, desired)
        except Exception:
            return False
        try:
            return np.allclose(together, self._one_by_one(achieved, desired), rtol=1e-4, atol=1e-6)
        except Exception:
            return True

    def _together(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        values = self._method(achieved, desired, np.full(len(achieved), {}))
        return np.array(values, np.float64).reshape(len(achieved))

    def _one_by_one(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        values = [self._method(*goals, {}) for goals in zip(achieved, desired, strict=True)]
        return np.array(values, np.float64).reshape(len(achieved))


class Hindsight:
    """Replaces the goal of sampled rows by one that their episode went on to reach.

    Args:
        env: Has the goal-env method `compute_reward`, and perhaps `compute_terminated`.
        share: The share of sampled rows to relabel.
    """

    def __init__(self, env: Any, share: float) -> None:
        self.share = share
        methods = ((REWARD, "compute_reward"), (TERMINATED, "compute_terminated"))
        self._methods = {
            key: _GoalMethod(name, env.get_wrapper_attr(name))
            for key, name in methods
            if env.has_wrapper_attr(name)
        }

    def relabel(self, rows: Fields, chosen: np.ndarray, goals: torch.Tensor) -> None:
        """Give the `chosen` rows new goals in place, with the rewards and endings that follow."""
        rows[DESIRED][chosen] = rows[("next", *DESIRED)][chosen] = goals
        achieved, desired = rows[ACHIEVED][chosen].cpu().numpy(), goals.cpu().numpy()
        for key, method in self._methods.items():
            values = torch.from_numpy(method(achieved, desired))[:, None]
            rows[key][chosen] = values.to(rows[key].dtype).to(rows[key].device)
        rows[DONE] = rows[TERMINATED] | rows[TRUNCATED]
