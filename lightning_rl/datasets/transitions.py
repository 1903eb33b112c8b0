"""Recorded transitions in memory, as whole episodes."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.fields import DONE, FRAME, TERMINATED, Fields, mark_truncated
from lightning_rl.envs.layout import Layout

#: The rows that are hashed at a time, so that they stay in the CPU's cache.
_BLOCK_ROWS = 4096


@dataclasses.dataclass
class Transitions:
    """Whole episodes, one after the other.

    Attributes:
        layout: The shape of a transition.
        columns: `[stored rows, ...]`. If they lack a `next.observation`, it is that of the following row.
        index: The stored rows that belong to this set.
        stops: For each stored row, whether the log stops before its next observation; or None.
        no_rewards: If the log has none, so that they are 0: a sentence that lists what it has.
    """

    layout: Layout
    columns: Fields
    index: Tensor
    stops: Tensor | None = None
    no_rewards: str = ""

    def __len__(self) -> int:
        return len(self.index)

    @functools.cached_property
    def dangling(self) -> Tensor | None:
        """The `stops` that need the next observation, since they are not terminal."""
        return None if self.stops is None else self.stops & ~self.columns[TERMINATED][..., 0]

    @property
    def nbytes(self) -> int:
        """The size of the stored rows."""
        return sum(values.nbytes for values in self.columns.values())

    def column(self, key: tuple[str, ...]) -> Tensor:
        """`[rows, ...]` values of one stored key."""
        return self.columns[key].index_select(0, self.index)

    def take(self, positions: Tensor) -> Fields:
        """The transitions at `[rows]` positions in `index`, with every key that an env writes."""
        rows = self.index[positions]
        fields = {key: value.index_select(0, rows) for key, value in self.columns.items()}
        if self.stops is not None and self.dangling is not None:
            following = rows + ~self.stops[rows]
            inputs = (key for key in (*self.layout.inputs(), FRAME) if key in self.columns)
            fields |= {("next", *key): self.columns[key].index_select(0, following) for key in inputs}
            mark_truncated(fields, self.dangling[following])
        return fields

    def learnable(self) -> "Transitions":
        """Without the rows that have no next observation."""
        return self if self.dangling is None else self.only(~self.dangling[self.index].numpy())

    def only(self, rows: np.ndarray) -> "Transitions":
        """The rows for which this mask is true. The others stay stored."""
        return dataclasses.replace(self, index=self.index[torch.from_numpy(rows)])

    def lengths(self) -> np.ndarray:
        """The rows of each episode."""
        return np.diff(np.flatnonzero(self.column(DONE).numpy()), prepend=-1)

    def sums(self) -> np.ndarray:
        """A number for each episode, from its observations and actions. Checkpoints hold these."""
        spec, by_row, lengths = self.layout.spec, np.zeros(len(self), np.uint64), self.lengths()
        for key, leaf in sorted((spec.observations | spec.actions).items()):
            if leaf.is_image:  # It would take long.
                continue
            for start in range(0, len(self), _BLOCK_ROWS):
                rows, hashes = self.index[start : start + _BLOCK_ROWS], by_row[start : start + _BLOCK_ROWS]
                values = self.columns[key].index_select(0, rows).float().reshape(len(rows), -1)
                for column in values.T.contiguous().numpy():
                    hashes[:] = (hashes + column.view(np.uint32) + 1) * np.uint64(0x9E3779B97F4A7C15)
                    hashes ^= hashes >> np.uint64(29)
        return np.add.reduceat(by_row, lengths.cumsum() - lengths) >> np.uint64(2)


def joined(sets: Iterable[Transitions]) -> Transitions:
    """Sets of one layout as one, which stores only the rows that they need."""
    parts, indices, stops, stored = [], [], [], 0
    for each in sets:
        is_needed = torch.zeros(len(each.columns[DONE]) + 1, dtype=torch.bool)
        is_needed[each.index] = is_needed[each.index + 1] = True
        needed = is_needed[:-1].nonzero()[:, 0]
        parts.append({key: values.index_select(0, needed) for key, values in each.columns.items()})
        indices.append(torch.searchsorted(needed, each.index) + stored)
        if each.stops is not None:
            stops.append(each.stops[needed])
        stored += len(needed)
    columns = {key: torch.cat([part.pop(key) for part in parts]) for key in each.columns}
    return dataclasses.replace(
        each, columns=columns, index=torch.cat(indices), stops=torch.cat(stops) if stops else None
    )
