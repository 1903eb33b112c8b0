"""A turn-based player's transitions, each from one of its moves to its next turn."""

import torch
from torch import Tensor

from lightning_rl.core.fields import DONE, REWARD, TERMINATED, TRUNCATED, VALID, Fields


class Turns:
    """Joins each move with the step that brings its outcome, which may lie in a later chunk.

    Lanes get different numbers of transitions. Each lane's lie at its end, after *gaps*: rows that are
    neither `valid` nor `done`, and have no reward.

    Attributes:
        pending: Each lane's latest move.
    """

    def __init__(self) -> None:
        self.pending: Fields = {}

    def __call__(self, steps: Fields, moves: Tensor, ends: Tensor, width: int) -> Fields:
        """`[lanes, width]` transitions.

        Args:
            steps: `[lanes, time]` steps of the env as one player has them, `valid` where an outcome comes.
            moves: `[lanes, time]`, true where the player moves.
            ends: `[lanes, time]`, true where the env's episode ends.
            width: At least the most transitions in a lane.
        """
        closes, lane = steps[VALID][..., 0], torch.arange(len(moves))[:, None]
        latest = (moves * torch.arange(1, moves.shape[1] + 1)).cummax(1).values
        time = closes.argsort(dim=1, stable=True)[:, -width:]
        valid = closes[lane, time]
        start = torch.where(valid, latest[lane, time], time + 1)
        rows = {}
        for key, value in steps.items():
            if key[0] == "next" or key == VALID:
                rows[key] = value[lane, time]
            else:
                held = torch.cat([self.pending.get(key, value[:, :1]).to(value), value], 1)
                rows[key], self.pending[key] = held[lane, start], held[lane, latest[:, -1:]]
        # A lost worker ends an episode before its players have had their last turns.
        episodes = ends.cumsum(1)
        episode = (episodes - ends.long())[lane, time]
        is_last = torch.cat([episode[:, 1:], episodes[:, -1:]], 1) != episode
        rows[TRUNCATED] |= is_last[..., None] & ~rows[TERMINATED]
        rows[DONE] = rows[TERMINATED] | rows[TRUNCATED]
        return rows | {key: rows[key] * rows[VALID] for key in (REWARD, TERMINATED, TRUNCATED, DONE)}
