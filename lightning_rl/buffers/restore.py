"""Which saved rows go where in a new replay buffer, whatever their storage, depth and number of envs."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from lightning_rl.buffers.ring import Ring
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import VALID, Fields
from lightning_rl.core.ranks import Ranks


@dataclasses.dataclass
class Piece:
    """Consecutive rows of one env: their indices in the `state_dict` of a buffer or storage."""

    state: StateDict
    index: np.ndarray


#: For each env of a buffer: the pieces to write, each with whether it ends its episode.
Plan: TypeAlias = list[list[tuple[Piece, bool]]]


def histories(state: StateDict) -> list[Piece]:
    """Each env's rows in a saved buffer, oldest first."""
    ring = Ring(len(state["head"]), state["depth"])
    spans = enumerate(zip(state["tail"], state["head"], strict=True))
    return [Piece(state, ring.index(np.array(env), np.arange(*span))) for env, span in spans]


def _pieces_of(chunk: Fields) -> list[Piece]:
    """Each env's real rows in an `[envs, time]` chunk."""
    valid = chunk[VALID].squeeze(-1).numpy()
    state = {"fields": {key: value.flatten(0, 1) for key, value in chunk.items() if key != VALID}}
    index = np.arange(valid.size).reshape(valid.shape)
    return [Piece(state, row[keep]) for row, keep in zip(index, valid, strict=True)]


def deal(states: Sequence[StateDict], waiting: Sequence[Fields], num_envs: int, ranks: Ranks) -> Plan:
    """Lay the old envs' histories end to end, and give each new env of each rank an equal part.

    Wherever a history or a part ends within an episode, that row becomes a truncation.
    """
    pieces = []
    for state, chunk in zip(states, waiting, strict=True):
        for history in zip(histories(state), *[_pieces_of(chunk)] if chunk else [], strict=True):
            filled = [piece for piece in history if len(piece.index)]
            pieces += [(piece, piece is filled[-1]) for piece in filled]
    starts = np.cumsum([0] + [len(piece.index) for piece, _ in pieces])
    edges = (ranks.rank * num_envs + np.arange(num_envs + 1)) * starts[-1] // (ranks.size * num_envs)
    plan: Plan = []
    for low, high in itertools.pairwise(edges):
        first, last = starts.searchsorted(low, "right") - 1, starts.searchsorted(high)
        parts = []
        for i in range(first, last):
            piece, ends = pieces[i]
            index = piece.index[max(low - starts[i], 0) : high - starts[i]]
            parts.append((Piece(piece.state, index), ends or i == last - 1))
        plan.append(parts)
    return plan
