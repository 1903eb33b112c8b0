"""A policy's return, estimated from logged episodes by fitted Q evaluation (Le et al., 2019).

With h steps left, Q_h(s, a) is fitted to r + Q_{h-1}(s', pi(s')), without discount, up to the length of the
longest episode. Each fit is a local quadratic regression on the nearest logged rows. So the estimate needs no
training and no tuning, and the same weights always give the same number.
"""

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_rl.core.fields import REWARD, TERMINATED, Fields
from lightning_rl.core.statistics import margin
from lightning_rl.datasets.transitions import Transitions
from lightning_rl.evaluation.neighbours import LocalFit, nearest
from lightning_rl.specs import Key, Space

_MOST_ROWS, _MOST_PROBES, _KEPT_STEPS = 30_000, 1000, 32
#: The most coordinates that a category has.
_WIDTH = 128
#: The relative error that skipping an episode's remaining steps may cause.
_TOLERANCE = 1e-6


@functools.cache
def _codes(count: int) -> Tensor:
    """A point for each category, all about equally far apart: one-hot, or random signs if there are many."""
    if count <= _WIDTH:
        return torch.eye(count, dtype=torch.float64)
    return torch.from_numpy(np.random.RandomState(0).choice([-1.0, 1.0], (count, _WIDTH)) / _WIDTH**0.5)


def _with_progress(steps: Iterable[int], title: str) -> Iterable[int]:
    return tqdm(steps, title, leave=False, unit=" steps", delay=1)


class Estimator:
    """Judges policies on one set of episodes.

    Args:
        episodes: The episodes.
        horizon: The most steps that an episode has.
    """

    def __init__(self, episodes: Transitions, horizon: int) -> None:
        rng, lengths, spec = np.random.RandomState(0), episodes.lengths(), episodes.layout.spec
        starts = lengths.cumsum() - lengths
        self._logged = np.add.reduceat(episodes.column(REWARD).double().numpy()[:, 0], starts)
        chosen = np.sort(rng.permutation(len(lengths))[:_MOST_ROWS])
        rows = np.concatenate([np.arange(starts[i], starts[i] + lengths[i]) for i in chosen])
        rows = np.sort(rng.permutation(rows)[:_MOST_ROWS])
        episode = starts[chosen].searchsorted(rows, "right") - 1
        self._episode, self._horizon = torch.from_numpy(episode), horizon
        self._rows, self._first = (episodes.take(torch.from_numpy(at)) for at in (rows, starts[chosen]))
        self._inputs, self._leaves = list(episodes.layout.inputs()), spec.observations | spec.actions
        # Of these rows only the reward counts: an end at the horizon is the time limit's doing.
        self._is_final = torch.from_numpy(rows - starts[chosen][episode] == horizon - 1)
        if episodes.dangling is not None:
            self._is_final |= episodes.dangling[episodes.index[rows]]
        self._moments = {
            key: torch.std_mean(self._rows[key].double().reshape(len(rows), -1), 0) for key in self._leaves
        }
        self._points, self._point = self._encode(self._rows).unique(dim=0, return_inverse=True)
        numbers = sum(leaf.size for leaf in self._leaves.values())
        self._count = min(max(30, 3 * numbers), 100)
        self._reach = self._usual_distance(torch.from_numpy(rng.permutation(len(rows))[:_MOST_PROBES]))

    def _usual_distance(self, probes: Tensor) -> Tensor:
        """The distance within which 95% of the logged rows have one of another episode."""
        least = []
        for rows in probes.split(256):
            apart = torch.cdist(self._points[self._point[rows]], self._points)[:, self._point]
            least.append(apart.masked_fill_(self._episode[rows, None] == self._episode, math.inf).amin(1))
        return torch.cat(least).quantile(0.95) + 1e-3

    def _encode(self, fields: Fields) -> Tensor:
        """Observations and actions as points, in which every number has a like spread."""
        return torch.cat([self._coordinates(key, leaf, fields[key]) for key, leaf in self._leaves.items()], 1)

    def _coordinates(self, key: Key, leaf: Space, values: Tensor) -> Tensor:
        values, (spread, mean) = values.double().reshape(len(values), -1), self._moments[key]
        if leaf.is_box:
            return (values - mean) / torch.where(spread > 0, spread, 1)
        places = (values - torch.from_numpy(leaf.bounds()[0].ravel())).long()
        # A value outside its space is none of the categories.
        parts = zip(places.T, leaf.choices, strict=True)
        return torch.cat([_codes(n)[at % n] * (at == at % n)[:, None] for at, n in parts], 1)

    def __call__(self, policy: Callable[[Fields], Fields]) -> tuple[dict[str, float], np.ndarray]:
        """The metrics of a policy that maps `[rows, ...]` inputs to actions, and a term for each episode."""

        def acted(fields: Fields, prefix: Key = ()) -> Tensor:
            inputs = {key: fields[(*prefix, *key)] for key in self._inputs}
            return self._encode(inputs | policy(inputs))

        both = torch.cat([acted(self._rows, ("next",)), acted(self._first)])
        queries, asked = both.unique(dim=0, return_inverse=True)
        value, terms, unsupported = self._evaluate(queries, *asked.tensor_split([len(self._point)]))
        metrics = {
            "estimated_return": value,
            "logged_return": float(self._logged.mean()),
            "estimated_return_low": value - margin(terms),
            "estimated_return_high": value + margin(terms),
            "unsupported": unsupported,
        }
        return metrics, terms - terms.mean() + value

    def _by_point(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self._points)).index_add_(0, self._point, values)

    def _fit(self, queries: Tensor, neighbours: Tensor, counts: Tensor) -> tuple[LocalFit, Tensor]:
        """A fit on the rows where `counts` is true, and each row's part of its point's value."""
        rows, everything = self._by_point(counts.double()), self._by_point(torch.ones_like(counts).double())
        # Where no such row is near, all count.
        near = torch.where(rows[neighbours].any(1, keepdim=True), rows[neighbours], everything[neighbours])
        parts = torch.where(rows[self._point] > 0, counts / rows[self._point], 1 / everything[self._point])
        return LocalFit(queries, self._points, neighbours, near), parts

    def _evaluate(self, queries: Tensor, following: Tensor, first: Tensor) -> tuple[float, np.ndarray, float]:
        """The estimate, each episode's effect on it, and the share of the policy's steps far from the log.

        Args:
            queries: The policy's pairs of observation and action.
            following: For each row, the number of the pair that comes after it.
            first: For each episode, that of the pair that it begins with.
        """
        reward, steps = self._rows[REWARD][:, 0].double(), self._horizon
        goes_on = ~(self._rows[TERMINATED][:, 0] | self._is_final)
        neighbours = nearest(queries.float(), self._points.float(), self._count)
        last = self._fit(queries, neighbours, torch.ones_like(goes_on))
        earlier = self._fit(queries, neighbours, ~self._is_final)

        def back_up(value: Tensor, left: int) -> Tensor:
            fit, parts = earlier if left else last
            return fit(self._by_point(parts * (reward + goes_on * value[following])))

        def used(flow: Tensor, fit: LocalFit, parts: Tensor) -> Tensor:
            by_point = torch.bincount(fit.neighbours.flatten(), flow.flatten(), len(self._points))
            return by_point[self._point] * parts

        def move_on(visits: Tensor) -> Tensor:
            rows = used(visits[:, None] * earlier[0].shares, *earlier)
            return torch.bincount(following, rows * goes_on, len(queries))

        stride = math.ceil(steps / _KEPT_STEPS)
        *kept, value = _values(back_up, reward.new_zeros(len(queries)), steps, stride)
        # Follow the policy through the rows, to see how far the estimate rests on each.
        visits = torch.bincount(first, minlength=len(queries)).double() / len(first)
        by_stride, at_end = _visits(move_on, visits, steps, stride)
        effects, all_visits = torch.zeros_like(reward), by_stride.sum(0) + at_end
        spans = [(earlier, *span) for span in zip(by_stride, kept, strict=True)]
        for (fit, parts), visits, later in (*spans, (last, at_end, kept[0])):
            target, flow = reward + goes_on * later[following], visits[:, None] * fit.shares
            expected = (self._by_point(parts * target)[fit.neighbours] * fit.shares).sum(1, keepdim=True)
            effects += used(flow, fit, parts) * target - used(flow * expected, fit, parts)
        terms = value[first].index_add(0, self._episode, len(first) * effects)
        is_far = (queries - self._points[neighbours[:, 0]]).norm(dim=1) > self._reach
        return value[first].mean().item(), terms.numpy(), (all_visits[is_far].sum() / all_visits.sum()).item()


def _values(back_up: Callable[[Tensor, int], Tensor], value: Tensor, steps: int, stride: int) -> list[Tensor]:
    """The values with 0, `stride`, ... steps left, and lastly with all.

    Once each further step adds the same as the one before, the rest is a straight line.
    """
    wanted, kept, gain = [*range(0, steps, stride), steps], [value], value
    for left in _with_progress(range(1, steps + 1), "Estimating the return"):
        new, rest = back_up(value, left - 1), steps - left
        value, gain, change = new, new - value, (new - value - gain).abs().max()
        if left > 2 and change * rest**2 <= _TOLERANCE * (value + rest * gain).abs().max():
            break
        if left == wanted[len(kept)]:
            kept.append(value)
    return kept + [value + (later - left) * gain for later in wanted[len(kept) :]]


def _visits(
    move_on: Callable[[Tensor], Tensor], visits: Tensor, steps: int, stride: int
) -> tuple[Tensor, Tensor]:
    """The visits to each query: summed for each `stride` of steps left, and apart from those, at the end."""
    sums = visits.new_zeros(math.ceil(steps / stride), len(visits))
    for left in _with_progress(range(steps - 1, 0, -1), "Estimating its interval"):
        sums[left // stride] += visits
        before, visits = visits, move_on(visits)
        if (visits - before).abs().sum() * left**2 <= _TOLERANCE * (steps - left + left * visits.sum()):
            rest = torch.bincount(torch.arange(1, left) // stride, minlength=len(sums))
            return sums + rest[:, None] * visits, visits
    return sums, visits
