"""Numbers in `info`: finding them by a dotted name, and combining those of several steps."""

from collections.abc import Callable, Iterator, Mapping
from types import EllipsisType
from typing import Any

import numpy as np

from lightning_rl.core.aliases import StateDict
from lightning_rl.errors import ConfigError

#: How a value so far and a new one are combined. A NaN stands for no value.
_COMBINE: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "sum": lambda old, new: np.nansum([old, new], 0),
    "mean": lambda old, new: np.nansum([old, new], 0),
    "max": np.fmax,
    "min": np.fmin,
    "last": lambda old, new: np.where(np.isnan(new), old, new),
}


def check_metrics(metrics: object) -> dict[str, str]:
    """The user's `info_metrics`."""
    if not isinstance(metrics, Mapping):
        raise ConfigError(f"info_metrics must be a mapping such as {{cost: sum}}, got {metrics!r}.")
    # A flag such as --data.info_metrics.rewards.speed arrives nested.
    flat = dict(_leaves(metrics))
    for name, how in flat.items():
        if not isinstance(how, str) or how not in _COMBINE:
            raise ConfigError(f"info_metrics: {name} must be one of {', '.join(_COMBINE)}, got {how!r}.")
    return flat


def _leaves(nested: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def dotted_names(info: Mapping[Any, Any]) -> list[str]:
    """The names of all its values."""
    return [name for name, _ in _leaves(info)]


def find(info: Any, name: str) -> tuple[Any, Any] | None:
    """The value under a key, or under nested keys joined by dots, and a vector env's mask for it."""
    if not hasattr(info, "get"):
        return None
    if (value := info.get(name, find)) is not find:
        return value, info.get(f"_{name}")
    outer, dot, inner = name.partition(".")
    return find(info.get(outer), inner) if dot else None


class Totals:
    """For each env, what the steps so far have given for each name.

    Args:
        num_envs: The number of envs.
        metrics: For each name, one of sum, mean, max, min and last. Steps without a value do not count.
    """

    def __init__(self, num_envs: int, metrics: Mapping[str, str]) -> None:
        self.metrics = metrics
        self._values = np.full((num_envs, len(metrics)), np.nan)
        self._counts = np.zeros_like(self._values)

    def add(self, values: np.ndarray) -> None:
        """Take in one step's `[envs, names]`."""
        self._counts += ~np.isnan(values)
        for column, how in enumerate(self.metrics.values()):
            self._values[:, column] = _COMBINE[how](self._values[:, column], values[:, column])

    def take(self, envs: np.ndarray | list[int] | EllipsisType) -> np.ndarray:
        """The `[envs, names]` results of some envs, which then start anew."""
        values, counts = self._values[envs].copy(), self._counts[envs].copy()
        self._values[envs], self._counts[envs] = np.nan, 0
        means = np.array([how == "mean" for how in self.metrics.values()], bool)
        return values / np.where(means, np.where(counts > 0, counts, np.nan), 1)

    def state_dict(self) -> StateDict:
        """Plain data."""
        return {"metrics": [*self.metrics.items()], "values": self._values, "counts": self._counts}

    def load_state_dict(self, state: StateDict) -> None:
        """Undo `state_dict`, for the metrics that it has."""
        for column, metric in enumerate(self.metrics.items()):
            if metric in state["metrics"]:
                saved = state["metrics"].index(metric)
                self._values[:, column] = state["values"][:, saved]
                self._counts[:, column] = state["counts"][:, saved]
