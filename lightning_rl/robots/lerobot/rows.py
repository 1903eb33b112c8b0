"""A dataset's rows as transitions, without its cameras' pictures."""

import dataclasses
import itertools
import pathlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from gymnasium import spaces

from lightning_rl.core.fields import DONE, FRAME, MASK, REWARD, TERMINATED, TRUNCATED, Fields
from lightning_rl.datasets import pieces
from lightning_rl.datasets.transitions import Transitions
from lightning_rl.envs.checks import forbidden, outside
from lightning_rl.envs.layout import Layout
from lightning_rl.errors import ConfigError
from lightning_rl.robots.lerobot import features
from lightning_rl.robots.lerobot.features import Leaves, shape_of
from lightning_rl.robots.lerobot.folder import EPISODES, Feature, Folder, batches, parquet
from lightning_rl.specs import Key

_EPISODE, _TIME = Feature("episode_index", "int64"), Feature("timestamp", "float32")


def _refuse(bad: np.ndarray, path: pathlib.Path, first: int, group: list[Feature], problem: str) -> None:
    if bad.any():
        row = first + int(bad.reshape(len(bad), -1).any(1).argmax())
        names = " or ".join(feature.name for feature in group)
        raise ConfigError(f"dataset: {path}, row {row} (counting from 0), {names}: {problem}")


def _side_by_side(values: dict[str, np.ndarray], group: list[Feature]) -> np.ndarray:
    return np.concatenate([values[feature.name].reshape(-1, feature.size) for feature in group], 1)


def timestamps(folder: Folder) -> np.ndarray:
    """Each row's seconds since its episode began. It checks that the rows are in the episodes' order."""
    times, done = np.empty(folder.edges[-1], np.float32), 0
    for path, first, values in batches(folder.data, [_EPISODE, _TIME]):
        rows = np.arange(done, done := done + len(values[_TIME.name]))
        times[rows] = values[_TIME.name][:, 0]
        listed = folder.numbers[np.searchsorted(folder.edges, rows, "right") - 1]
        problem = f"{EPISODES} puts this row in another episode."
        _refuse(values[_EPISODE.name][:, 0] != listed, path, first, [_EPISODE], problem)
    return times


def action_box(folder: Folder, group: list[Feature]) -> spaces.Box:
    """From the least to the greatest value. Those in meta/stats.json may be out of date."""
    extremes = []
    for path, first, values in batches(folder.data, group):
        actions = _side_by_side(values, group).astype(np.float32)
        _refuse(~np.isfinite(actions), path, first, group, "the number is NaN or infinite.")
        extremes += [actions.min(0), actions.max(0)]
    return spaces.Box(*(extreme(extremes, 0).reshape(shape_of(group)) for extreme in (np.min, np.max)))


def has_finals(folder: Folder, observed: Leaves) -> bool:
    """Whether all of these features have their episodes' final values."""
    if not folder.finals:
        return False
    with parquet(folder.finals[0]) as file:
        return {feature.name for group in observed.values() for feature in group} <= {
            *file.schema_arrow.names
        }


@dataclasses.dataclass
class Rows:
    """Gives the pieces of a `Dataset`.

    Attributes:
        leaves: All but the cameras.
        has_cameras: Whether rows need a `FRAME`. Those of final observations follow the last row's.
        has_finals: Whether the folder has the final observations.
        no_rewards: As for `Transitions`.
    """

    folder: Folder
    layout: Layout
    leaves: Leaves
    has_cameras: bool
    has_finals: bool
    no_rewards: str

    def __call__(self) -> Iterator[Transitions]:
        edges, inputs = self.folder.edges, self.layout.inputs()
        row_bytes = self.layout.row_bytes(inputs.keys() - self.leaves.keys())
        firsts = np.unique(edges[:-1] * row_bytes // pieces.PIECE_BYTES, return_index=True)[1]
        bounds = np.append(firsts, len(edges) - 1)
        rows = _regrouped(self._read(self.folder.data, self.leaves), np.diff(edges[bounds]))
        observed = {key: group for key, group in self.leaves.items() if key in inputs}
        finals = _regrouped(self._read(self.folder.finals, observed), np.diff(bounds))
        for start, stop in itertools.pairwise(bounds.tolist()):
            yield self._piece(next(rows), next(finals) if self.has_finals and observed else {}, start, stop)

    def _read(self, paths: list[pathlib.Path], leaves: Leaves) -> Iterator[Fields]:
        for path, first, values in batches(paths, {f for group in leaves.values() for f in group}):
            fields = {
                key: self._checked(key, _side_by_side(values, group), path, first)
                for key, group in leaves.items()
            }
            if MASK in fields and fields.keys() >= self.layout.spec.actions.keys():
                problem = "it forbids its row's action. Correct one of them."
                _refuse(forbidden(fields, self.layout.spec).numpy(), path, first, leaves[MASK], problem)
            yield fields

    def _checked(self, key: Key, values: np.ndarray, path: pathlib.Path, first: int) -> torch.Tensor:
        spec, (shape, dtype) = self.layout.spec, self.layout.shapes()[key]
        values = values.reshape(-1, *shape)
        held, leaf = torch.from_numpy(values).to(dtype), (spec.observations | spec.actions).get(key)
        if dtype.is_floating_point:
            bad, problem = ~np.isfinite(held.numpy()), "the number is NaN or infinite."
        else:
            bad = held.numpy() != values
            bad |= outside(leaf, held).numpy() if leaf and not leaf.is_box else False
            problem = f"the value is not in {leaf}." if leaf else "a flag must be true or false, or 1 or 0."
        _refuse(bad, path, first, self.leaves[key], problem)
        return held

    def _piece(self, columns: Fields, finals: Fields, start: int, stop: int) -> Transitions:
        """The episodes from `start` to `stop`."""
        edges = torch.from_numpy(self.folder.edges[start : stop + 1] - self.folder.edges[start])
        count, lasts = int(edges[-1]), edges[1:] - 1
        if self.has_cameras:
            columns[FRAME] = torch.arange(count)[:, None] + int(self.folder.edges[start])
            finals[FRAME] = torch.arange(start, stop)[:, None] + int(self.folder.edges[-1])
        columns.setdefault(REWARD, torch.zeros(count, 1, dtype=self.layout.floats))
        terminated, truncated = (
            columns.setdefault(key, torch.zeros(count, 1, dtype=torch.bool))
            for key in (TERMINATED, TRUNCATED)
        )
        if [feature.name for feature in self.leaves.get(TERMINATED, ())] == [features.DONE]:
            terminated &= ~truncated
        truncated[lasts] |= ~terminated[lasts]
        columns[DONE] = terminated | truncated
        # A recording often goes on after a flag, such as that of success. Its episode ends at the first.
        flags_before = columns[DONE][:, 0].cumsum(0) - columns[DONE][:, 0].long()
        index = (flags_before == flags_before[edges[:-1]].repeat_interleave(edges.diff())).nonzero()[:, 0]
        if self.has_finals:
            for key, values in finals.items():
                columns[("next", *key)] = columns[key].roll(-1, 0).index_copy_(0, lasts, values)
            return Transitions(self.layout, columns, index, None, self.no_rewards)
        stops = torch.zeros(count, dtype=torch.bool).index_fill_(0, lasts, True)
        return Transitions(self.layout, columns, index, stops, self.no_rewards)


def _regrouped(parts: Iterator[Fields], sizes: Iterable[int]) -> Iterator[Fields]:
    """The same rows in groups of other sizes."""
    part: Fields = {}
    left = 0
    for size in sizes:
        group: Fields = {}
        done = 0
        while done < size:
            if not left:
                left = len(next(iter((part := next(parts)).values())))
            group = group or {key: values.new_empty(size, *values.shape[1:]) for key, values in part.items()}
            count = min(left, size - done)
            for key, values in part.items():
                group[key][done : done + count] = values[len(values) - left :][:count]
            done, left = done + count, left - count
        yield group
