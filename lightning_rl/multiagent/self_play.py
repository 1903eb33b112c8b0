"""The pool of past selves, and the learner's rating against them."""

from typing import Any

import numpy as np
import torch

from lightning_rl.collect.acting import tensors_of
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import Fields
from lightning_rl.core.ranks import Ranks
from lightning_rl.core.seeds import derive
from lightning_rl.multiagent import joint
from lightning_rl.multiagent.lineup import SelfPlay
from lightning_rl.multiagent.policy import TeamPolicy

#: How often another past self takes the rival's side, for each one that joins the pool.
_DRAWS = 5
#: Elo's K for one game, and the most for all games of a cycle, beyond which the rating would overshoot.
_K, _MOST = 8, 400


class Pool:
    """The same on every rank. A past self keeps the Elo rating that the learner had when it was copied.

    Args:
        policy: Its `rivals` are given the weights of the past self whose turn it is.
        settings: The pool's.
        total_frames: The run's.
        seed: The run's.
    """

    def __init__(self, policy: TeamPolicy, settings: SelfPlay, total_frames: int, seed: int) -> None:
        assert policy.rivals is not None
        self._learners, self._rivals = policy.learners, policy.rivals
        self._size, self._seed = settings.pool, seed
        self._every = settings.every or max(total_frames // 100, 1)
        self.rating = 0.0
        self.past: list[dict[str, Any]] = []
        self._keep()
        self._bring_in(self.past[0])

    def _keep(self) -> None:
        weights = [tensor.to("cpu", copy=True) for tensor in tensors_of(self._learners)]
        self.past = [*self.past, {"weights": weights, "rating": self.rating}][-self._size :]

    def _bring_in(self, past: dict[str, Any]) -> None:
        self._playing = past
        for tensor, saved in zip(tensors_of(self._rivals), past["weights"], strict=True):
            tensor.copy_(saved)

    def advance(self, chunk: Fields, before: int, frames: int, ranks: Ranks) -> None:
        """Rate the games that end in a chunk, which took the run from `before` to `frames`."""
        outcomes = chunk[("next", *joint.OUTCOME)].sum((0, 1)) * torch.tensor([1, 2])
        games, halves = map(sum, ranks.exchange(*map(int, outcomes)))
        if games:
            expected = 1 / (1 + 10 ** ((self._playing["rating"] - self.rating) / 400))
            self.rating += min(_K * games, _MOST) * (halves / 2 / games - expected)
        if frames // self._every > before // self._every:
            self._keep()
        if _DRAWS * frames // self._every > _DRAWS * before // self._every:
            rng = np.random.default_rng(derive(self._seed, "rival", frames))
            self._bring_in(self.past[rng.integers(len(self.past))])

    def metrics(self) -> dict[str, float]:
        """The learner's rating."""
        return {"self_play/rating": self.rating}

    def state_dict(self) -> StateDict:
        """The pool, the past self that is playing, and the rating."""
        return {"past": self.past, "playing": self._playing, "rating": self.rating}

    def load_state_dict(self, state: StateDict) -> None:
        """Undo `state_dict`."""
        self.past, self.rating = state["past"][-self._size :], state["rating"]
        self._bring_in(state["playing"])
