"""A limit on an episode's cost, by a Lagrange multiplier under PI control (Stooke et al., 2020)."""

import dataclasses
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl import Criterion, Cycle, Extension, Needs, Postproc, check_range

#: The running cost covers about this many episodes.
_EPISODES = 5


class Lagrangian(Extension):
    """Learns from (reward - multiplier * cost) / (1 + multiplier), and steers the multiplier to hold a limit.

    With excess = (recent cost of training episodes - limit) / limit, kept within [-1, 1], the multiplier
    is `gain * excess` plus the sum of `rate * excess` over each thousand frames, and never negative.
    If unfinished episodes have cost over twice the limit and twice the recent cost, their cost counts
    instead. best.ckpt keeps to the limit in validation.

    Args:
        cost: The `info` key of a step's cost.
        limit: The most that an episode's costs may sum to, on average.
        rate: How fast the multiplier grows, in units of reward for one of cost.
        gain: How strongly it answers the present excess, in the same units.
    """

    needs_env = True
    multiplier: Tensor

    def __init__(
        self, cost: str = "cost", limit: float = 25.0, rate: float = 0.02, gain: float = 0.5
    ) -> None:
        super().__init__()
        self.cost, self.limit = cost, check_range("limit", limit, 0)
        self.rate, self.gain = check_range("rate", rate, 0), check_range("gain", gain, 0)
        self.register_buffer("multiplier", torch.zeros(()))
        self.integral = 0.0
        self.episode_cost: float | None = None

    def needs(self, needs: Needs) -> Needs:
        return dataclasses.replace(needs, info_keys=(*needs.info_keys, self.cost))

    def postproc(self) -> list[Postproc]:
        self.episodes = _EpisodeCosts(self.cost)
        return [self.episodes]

    def on_fit_start(self) -> None:
        self.episodes.ended.zero_()  # A dataset's episodes say nothing of this policy.

    def reward(self, rows: TensorDict) -> Tensor:
        penalty = self.multiplier * rows["next", "info", self.cost]
        return (rows["next", "reward"] - penalty) / (1 + self.multiplier)

    def on_cycle_end(self, cycle: Cycle) -> None:
        own = torch.cat([self.episodes.ended, self.episodes.open.mean()[None] / self.ranks.size])
        total, count, so_far = self.ranks.stack(own).sum(0).tolist()
        self.episodes.ended.zero_()
        if count:
            old = (1 - 1 / _EPISODES) ** count if self.episode_cost is not None else 0
            self.episode_cost = old * (self.episode_cost or 0) + (1 - old) * total / count
        cost = self.episode_cost
        if so_far > 2 * max(self.limit, cost or 0):  # Such episodes may never end.
            cost = so_far
        if cost is not None:
            excess = min(max((cost - self.limit) / (self.limit or 1), -1), 1)
            self.integral = max(self.integral + self.rate * excess * cycle.new_frames / 1000, 0)
            self.multiplier.fill_(max(self.integral + self.gain * excess, 0))

    def criteria(self) -> list[Criterion]:
        def cost(episode: TensorDict) -> float:
            return episode["next", "info", self.cost].double().sum().item()

        return [Criterion("cost", cost, self.limit, observes=False)]

    def metrics(self) -> dict[str, float]:
        known = {} if self.episode_cost is None else {"episode_cost": self.episode_cost}
        return known | {"multiplier": self.multiplier.item()}

    def get_extra_state(self) -> dict[str, Any]:
        return {"integral": self.integral, "episode_cost": self.episode_cost}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.integral, self.episode_cost = state["integral"], state["episode_cost"]


class _EpisodeCosts(Postproc):
    """Sums the cost of each env's open episode. `ended` has the total and the number of finished ones."""

    def __init__(self, key: str) -> None:
        self.key, self.ended = key, torch.zeros(2, dtype=torch.float64)
        self.open = torch.zeros((), dtype=torch.float64)

    def __call__(self, chunk: TensorDict) -> TensorDict:
        cost = chunk["next", "info", self.key][..., 0].cpu().double()
        done = chunk["next", "done"][..., 0].cpu()
        real = chunk.get("valid", torch.ones_like(done)).cpu().view_as(done)
        is_over = done.flip(1).cumsum(1).flip(1) > 0  # The step's episode ends within this chunk.
        self.ended[0] += (self.open * is_over[:, 0]).sum() + (cost * (real & is_over)).sum()
        self.ended[1] += (done & real).sum()
        self.open = self.open * ~is_over[:, 0] + (cost * ~is_over).sum(1)
        return chunk

    def cut(self, envs: Tensor) -> None:
        self.open = self.open * ~envs

    def state_dict(self) -> dict[str, Any]:
        return {"open": self.open}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.open = state["open"]
