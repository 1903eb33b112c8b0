"""Statistics of whole episodes, from the env's own rewards."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_rl.core.fields import DONE, METRICS, REWARD, VALID, Fields
from lightning_rl.envs.infos import Totals

#: The metrics that an `info` key of the same name must not replace.
_OURS = ("return", "return_low", "return_high", "length", "updates_per_frame", "policy_lag")


def column_names(info_keys: Sequence[str], metrics: Mapping[str, str]) -> list[str]:
    """What the columns of finished episodes are logged as. Of two with one name, the later counts."""
    return ["return", "length", *(f"info/{key}" if key in _OURS else key for key in (*info_keys, *metrics))]


class EpisodeStatistics(Metric):
    """The means over finished episodes, on all ranks. A NaN stands for an episode without that value.

    Args:
        names: What the columns are called.
        group: The process group for CPU tensors.
    """

    full_state_update = False
    sums: Tensor

    def __init__(self, names: Sequence[str], group: Any = None) -> None:
        super().__init__(process_group=group, sync_on_compute=group is not None)
        self.names = names
        self.add_state("sums", torch.zeros(2, len(names), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, episodes: np.ndarray) -> None:
        """Add `[episodes, len(names)]` finished episodes."""
        self.sums += torch.from_numpy(np.stack([np.nansum(episodes, 0), (~np.isnan(episodes)).sum(0)]))

    def compute(self) -> dict[str, float]:
        """The means; empty if no episode has finished."""
        columns = dict(zip(self.names, self.sums.T.tolist(), strict=True))
        return {name: total / count for name, (total, count) in columns.items() if count}

    def take(self) -> dict[str, float]:
        """The means since the last call. Every rank must call this."""
        self.update(np.zeros((0, len(self.names))))  # A rank may have finished no episode.
        means = self.compute()
        self.reset()
        return means


class OpenEpisodes:
    """The return, length and `info_metrics` so far of each env's episode."""

    def __init__(self, num_envs: int, info_keys: Sequence[str], metrics: Mapping[str, str]) -> None:
        self.totals, self.metrics = np.zeros((num_envs, 2)), Totals(num_envs, metrics)
        self._info_keys = [("next", "info", name) for name in info_keys]

    def drop(self, envs: np.ndarray) -> None:
        """Forget the episodes where the mask is true."""
        self.totals[envs] = 0
        self.metrics.take(envs)

    def _follow_metrics(self, fields: Fields, done: np.ndarray) -> np.ndarray:
        """`[envs, time, names]`, which holds the results where `done` is true."""
        values = np.full((*done.shape, len(self.metrics.metrics)), np.nan)
        for column, name in enumerate(self.metrics.metrics):
            if (key := (*METRICS, name)) in fields:  # A source's chunk, or a checkpoint's, may lack it.
                values[..., column] = fields[key].cpu().numpy()[..., 0]
        for t in range(done.shape[1]):
            self.metrics.add(values[:, t])
            if done[:, t].any():
                values[done[:, t], t] = self.metrics.take(done[:, t])
        return values

    def advance(self, fields: Fields) -> np.ndarray | None:
        """Add an `[envs, time]` chunk, and return the episodes that end in it, by env and then by time."""
        reward, done = (fields[key].cpu().numpy()[..., 0] for key in (REWARD, DONE))
        metrics = [self._follow_metrics(fields, done)[done]] if self.metrics.metrics else []
        if not done.any():
            self.totals[:, 0] += reward.sum(1, np.float64)
            self.totals[:, 1] += reward.shape[1]
            return None
        running = np.stack([reward, np.ones_like(reward)], -1).cumsum(1, np.float64)
        running += self.totals[:, None]
        env, t = np.nonzero(done)
        at_end = running[env, t]
        episodes = np.diff(at_end, axis=0, prepend=0)
        first = np.diff(env, prepend=-1) > 0
        episodes[first] = at_end[first]
        self.totals = running[:, -1].copy()
        last = np.diff(env, append=len(done)) > 0
        self.totals[env[last]] -= at_end[last]
        infos = [fields[key].cpu().numpy()[env, t] for key in self._info_keys]
        episodes = np.concatenate([episodes, *infos, *metrics], 1)
        # A filler step is an episode by itself, so it can be dropped whole.
        return episodes[fields[VALID].cpu().numpy()[env, t, 0]] if VALID in fields else episodes
