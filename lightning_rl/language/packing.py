"""Laying sequences out for one pass of a model, so that what they begin with alike is computed once.

Sequences that branch from a common start form a tree. Its tokens go into one row of the model's batch, in
depth-first order, and each attends to its ancestors alone. This covers a system prompt, a group's prompt,
an episode's earlier turns and equal replies.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_rl.language.tokens import Tokens, common_length

#: At about this width, attention costs a small model as much as all its other layers.
_COSTLY_WIDTH = 4096


@dataclasses.dataclass(frozen=True)
class Packed:
    """A batch of trees.

    Attributes:
        ids: `[trees, width]` tokens, padded on the right.
        positions: `[trees, width]`: each token's place in its sequences.
        ends: `[trees, width]`: where each token's descendants end. None if no tree branches.
        paths: For each sequence, where its tokens are in the flattened batch.
    """

    ids: Tensor
    positions: Tensor
    ends: Tensor | None
    paths: list[list[int]]

    def attention_mask(self, dtype: torch.dtype) -> Tensor | None:
        """`[trees, 1, width, width]` to add to the attention scores, unless the causal mask will do."""
        if self.ends is None:
            return None
        place = torch.arange(self.ids.shape[1], device=self.ids.device)
        sees = (place <= place[:, None]) & (place[:, None] < self.ends[:, None])
        return torch.where(sees, 0.0, -math.inf).to(dtype)[:, None]


def pack(sequences: Sequence[Tokens], device: torch.device, *, branch: bool) -> Packed:
    """The cheapest layout. Without `branch`, a sequence shares a row only with those that it begins."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    lengths = [len(sequences[index]) for index in order]
    common = [0, *(common_length(sequences[a], sequences[b]) for a, b in itertools.pairwise(order))]
    if branch:
        limits = (max(lengths) * 1.1**power for power in range(40))
        shared, sizes = min((_divide(lengths, common, limit) for limit in limits), key=_cost)
    else:
        chained = [n if n == before else None for n, before in zip(common[1:], lengths, strict=False)]
        shared, sizes = [None, *chained], lengths
    width, trees = max(sizes), shared.count(None)
    ids, positions = [0] * (trees * width), [0] * (trees * width)
    ends = [place % width + 1 for place in range(trees * width)]
    paths: list[list[int]] = [[] for _ in sequences]
    path: list[int] = []
    start, free, branches = -width, 0, False
    for index, kept in zip(order, shared, strict=True):
        if kept is None:
            start, free, kept, path = start + width, start + width, 0, []
        branches |= kept < len(path)
        new = sequences[index][kept:]
        paths[index] = path = path[:kept] + list(range(free, free + len(new)))
        ids[free : free + len(new)], positions[free : free + len(new)] = new, range(kept, len(path))
        free += len(new)
        for place in path:
            ends[place] = free - start
    arrays = torch.tensor([ids, positions, ends], device=device).view(3, trees, width)
    return Packed(arrays[0], arrays[1], arrays[2] if branches else None, paths)


def _divide(lengths: list[int], common: list[int], limit: float) -> tuple[list[int | None], list[int]]:
    """What each sequence shares with the one before, or None if it starts a tree; and the trees' sizes."""
    shared: list[int | None] = []
    sizes: list[int] = []
    for length, kept in zip(lengths, common, strict=True):
        if sizes and sizes[-1] + length - kept <= limit:
            shared.append(kept)
            sizes[-1] += length - kept
        else:
            shared.append(None)
            sizes.append(length)
    return shared, sizes


def _cost(division: tuple[list[int | None], list[int]]) -> float:
    sizes = division[1]
    return len(sizes) * max(sizes) * (1 + max(sizes) / _COSTLY_WIDTH)
