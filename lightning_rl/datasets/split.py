"""Dividing a dataset's episodes into those to train, validate and test on."""

import collections
import dataclasses
from typing import Any

import numpy as np
import torch

from lightning_rl.datasets.transitions import Transitions
from lightning_rl.errors import ConfigError

_TRAIN, _VAL, _TEST = range(3)


def split(
    rows: Transitions, share: float, before: dict[str, Any]
) -> tuple[list[Transitions], dict[str, Any]]:
    """The episodes to train, validate and test on. They are the same in every run, whatever its seed.

    Args:
        rows: All episodes.
        share: The share of them to hold out.
        before: The record of an agent's earlier splits. An episode that it knows keeps its side, however
            the log has been sorted, cut or extended since.

    Returns:
        The three parts, and the record with this split added.
    """
    lengths = rows.lengths()
    each = round(len(lengths) * share / 2)
    if share and (each < 2 or 2 * each >= len(lengths)):
        raise ConfigError(
            f"held_out={share:g} of the dataset's {len(lengths)} episodes must give two each to validate "
            "and to test, and leave one to train on. Change it, cut the log into more episodes, or set "
            "held_out=0 to go without an estimate."
        )
    sides = np.full(len(lengths), _TRAIN, np.int8)
    chosen = np.random.RandomState(0).permutation(len(lengths))  # NumPy keeps this stream fixed.
    sides[chosen[:each]], sides[chosen[each : 2 * each]] = _VAL, _TEST
    known = dict(zip(*(before[key].tolist() for key in ("episodes", "sides") if key in before), strict=True))
    hashes = _hashes(rows, lengths)
    for index, episode in enumerate(hashes):
        # Under another share, it only matters that nothing which was learnt from is held out.
        if episode in known and (share == before["share"] or known[episode] == _TRAIN):
            sides[index] = known[episode]
    counts = np.bincount(sides, minlength=3)
    if share and (counts < [1, 2, 2]).any():
        raise ConfigError(
            f"held_out: the agent has learnt from this dataset before, and its episodes keep their sides. "
            f"That leaves {counts[0]} to train, {counts[1]} to validate and {counts[2]} to test on, which "
            "is too few. Give new episodes, or set held_out=0."
        )
    known |= zip(hashes, sides.tolist(), strict=True)
    record = {"episodes": torch.tensor([*known], dtype=torch.int64), "share": share}
    record["sides"] = torch.tensor([*known.values()], dtype=torch.int8)
    by_row = torch.from_numpy(sides.repeat(lengths))
    return [dataclasses.replace(rows, index=rows.index[by_row == side]) for side in range(3)], record


def _hashes(rows: Transitions, lengths: np.ndarray) -> list[int]:
    """A number for each episode, from its observations and actions. Equal episodes get successive ones."""
    spec, by_row = rows.layout.spec, np.zeros(len(rows), np.uint64)
    for key, leaf in sorted((spec.observations | spec.actions).items()):
        if leaf.is_image:  # It would take long, and no return is estimated from images.
            continue
        for column in rows.column(key).float().reshape(len(rows), -1).numpy().T:
            by_row = (by_row + column.view(np.uint32) + 1) * np.uint64(0x9E3779B97F4A7C15)
            by_row ^= by_row >> np.uint64(29)
    sums = np.add.reduceat(by_row, lengths.cumsum() - lengths) >> np.uint64(2)
    seen: collections.Counter[int] = collections.Counter()
    hashes = []
    for total in sums.tolist():
        hashes.append(total + seen[total])
        seen[total] += 1
    return hashes
