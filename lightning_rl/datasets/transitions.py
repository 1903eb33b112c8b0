"""Recorded transitions in memory, and how they are divided and dealt out."""

import dataclasses
import math
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.fields import DONE, REWARD, TERMINATED, VALID, Fields, mark_truncated
from lightning_rl.core.ranks import Ranks
from lightning_rl.envs.layout import Layout
from lightning_rl.errors import ConfigError

_CHUNK_ROWS = 8192


@dataclasses.dataclass
class Transitions:
    """Whole episodes, one after the other.

    Attributes:
        layout: The shape of a transition.
        columns: `[stored rows, ...]`. If they lack a `next.observation`, it is that of the following row.
        index: The stored rows that belong to this set.
        dangling: For each stored row, whether the log stops before its next observation; or None.
    """

    layout: Layout
    columns: Fields
    index: Tensor
    dangling: Tensor | None = None

    def __len__(self) -> int:
        return len(self.index)

    def column(self, key: tuple[str, ...]) -> Tensor:
        """`[rows, ...]` values of one stored key."""
        return self.columns[key][self.index]

    def take(self, positions: Tensor) -> Fields:
        """The transitions at these positions in `index`, with every key of the layout that an env writes."""
        rows = self.index[positions]
        fields = {key: value[rows] for key, value in self.columns.items()}
        if self.dangling is not None:
            following = rows + ~(fields[TERMINATED][..., 0] | self.dangling[rows])
            fields |= {("next", *key): self.columns[key][following] for key in self.layout.inputs()}
            mark_truncated(fields, self.dangling[following])
        return fields

    def learnable(self) -> "Transitions":
        """Without the rows that have no next observation."""
        index = self.index if self.dangling is None else self.index[~self.dangling[self.index]]
        if not len(index):
            raise ConfigError(
                "dataset: no row is followed by another of its episode. If each row is a whole episode, "
                "give a terminated column; else check episode in columns."
            )
        return dataclasses.replace(self, index=index)

    def lengths(self) -> np.ndarray:
        """The rows of each episode."""
        return np.diff(np.flatnonzero(self.column(DONE).numpy()), prepend=-1)

    def fingerprint(self) -> list[int]:
        """Tells these rows from others."""
        telling = (
            self.column(key).float().contiguous().numpy() for key in (REWARD, *self.layout.spec.actions)
        )
        return [len(self), *(zlib.crc32(values.data) for values in telling)]

    def chunks(self, ranks: Ranks, num_envs: int, delay: int) -> Iterator[Fields]:
        """This rank's share as `[num_envs, time]` chunks; every rank gets equally many.

        An episode that is divided between two envs is truncated there. Filler rows give all envs the same
        length, and `delay` more push the last real rows through the postproc.
        """
        parts, rows = ranks.size * num_envs, len(self)
        edges = torch.arange(ranks.rank * num_envs, (ranks.rank + 1) * num_envs + 1) * rows // parts
        steps, span = math.ceil(rows / parts) + delay, max(_CHUNK_ROWS // num_envs, 1)
        for start in range(0, steps, span):
            index = edges[:-1, None] + torch.arange(start, min(start + span, steps))
            fields = self.take(index.clamp(max=rows - 1))
            mark_truncated(fields, index >= edges[1:, None] - 1)
            for key, shape in self.layout.acted.items():  # No policy of ours acted here.
                fields[key] = torch.zeros(*index.shape, *shape, dtype=self.layout.floats)
            yield fields | {VALID: (index < edges[1:, None])[..., None]}
