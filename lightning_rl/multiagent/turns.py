"""A turn-based player's transitions, each from one of its moves to its next turn."""

import torch
from torch import Tensor

from lightning_rl.core.fields import DONE, REWARD, TERMINATED, TRUNCATED, VALID, Fields


class Turns:
    """Joins each move with the step that brings its outcome, which may lie in a later chunk.

    Trajectories get different numbers of transitions, so each is padded at its start with rows that are
    neither `valid` nor `done`, and have no reward.

    Attributes:
        pending: Each trajectory's latest move.
    """

    def __init__(self) -> None:
        self.pending: Fields = {}

    def __call__(self, steps: Fields, moves: Tensor, ends: Tensor, width: int) -> Fields:
        """`[trajectories, width]` transitions.

        Args:
            steps: `[trajectories, time]` steps as one player has them, `valid` where an outcome comes.
            moves: `[trajectories, time]`, true where the player moves.
            ends: `[trajectories, time]`, true where the env's episode ends.
            width: At least the most transitions in a trajectory.
        """
        closes, trajectory = steps[VALID][..., 0], torch.arange(len(moves))[:, None]
        latest = (moves * torch.arange(1, moves.shape[1] + 1)).cummax(1).values
        time = closes.argsort(dim=1, stable=True)[:, -width:]
        valid = closes[trajectory, time]
        start = torch.where(valid, latest[trajectory, time], time + 1)
        rows = {}
        for key, value in steps.items():
            if key[0] == "next" or key == VALID:
                rows[key] = value[trajectory, time]
            else:
                held = torch.cat([self.pending.get(key, value[:, :1]).to(value), value], 1)
                rows[key], self.pending[key] = held[trajectory, start], held[trajectory, latest[:, -1:]]
        # A lost worker ends an episode before its players have had their last turns.
        episodes = ends.cumsum(1)
        episode = (episodes - ends.long())[trajectory, time]
        is_last = torch.cat([episode[:, 1:], episodes[:, -1:]], 1) != episode
        rows[TRUNCATED] |= is_last[..., None] & ~rows[TERMINATED]
        rows[DONE] = rows[TERMINATED] | rows[TRUNCATED]
        return rows | {key: rows[key] * rows[VALID] for key in (REWARD, TERMINATED, TRUNCATED, DONE)}
