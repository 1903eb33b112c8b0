"""Rewards from a discriminator, as in GAIL (Ho and Ermon, 2016) and AMP (Peng et al., 2021)."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor

from lightning_rl import (
    Criterion,
    Extension,
    Loss,
    Networks,
    Objective,
    Schedule,
    check_range,
    read_dataset,
    weighted_mean,
)

#: How many rows of an episode, and of the dataset, are compared to score that episode.
_COMPARED = 1000


class Imitation(Extension):
    """Rewards the agent for transitions that a discriminator takes for a dataset's: -log(1 - D).

    That reward is positive, so it also pays for staying alive. The discriminator keeps changing, so best.ckpt
    is chosen by `score`, which does without it.

    Args:
        dataset: The expert's episodes, in the forms that `RLDataModule` takes. Only training reads it.
        env_reward: The weight of the env's own reward beside it.
        actions: Judge observation and action, as GAIL does. If false, judge two successive
            observations, as AMP does, and the dataset's actions do not count.
        keys: The observation keys that are judged; by default those that critics see.
        hidden: The widths of the discriminator's hidden layers.
        gradient_penalty: The weight of the squared slope of its logit at the expert's encoded inputs.
        lr: Its learning rate, if not the agent's.
        columns: What a table's columns mean, as for `RLDataModule`.
    """

    needs_env = True

    def __init__(
        self,
        dataset: Any,
        env_reward: float = 0.0,
        actions: bool = True,
        keys: Sequence[str] | None = None,
        hidden: Sequence[int] = (64, 64),
        gradient_penalty: float = 0.1,
        lr: Schedule | None = None,
        columns: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.dataset, self.env_reward = dataset, check_range("env_reward", env_reward, 0)
        if not isinstance(dataset, (str, os.PathLike)):
            self.arguments["dataset"] = None  # A checkpoint cannot hold episodes, and must still load to act.
        self.actions, self.keys, self.hidden, self.lr = actions, keys, hidden, lr
        self.columns = columns
        self.gradient_penalty = check_range("gradient_penalty", gradient_penalty, 0)

    def build(self, networks: Networks) -> None:
        if self.agent.role_team:
            raise self.refusal("needs the dataset of a single agent, and the env has several")
        self.spec = networks.spec
        self.discriminator = networks.separate(
            1, self.hidden, keys=self.keys, action=self.actions, next_observation=not self.actions
        )

    def on_fit_start(self) -> None:
        if self.dataset is None:
            raise self.refusal(
                "was given episodes from Python, which a checkpoint cannot store. Pass it again"
            )
        before = [*self.agent.extensions][: [*self.agent.extensions].index(self)]
        if not self.env_reward and any(type(part).reward is not Extension.reward for part in before):
            raise self.refusal("would discard the rewards of the extensions before it. Put it first")
        like = self.agent.lr.value
        self.expert = read_dataset(self.dataset, self.spec, like.dtype, self.columns).to(like.device)

    def reward(self, rows: TensorDict) -> Tensor:
        return F.softplus(self.discriminator(rows)) + self.env_reward * rows["next", "reward"]

    def criteria(self) -> list[Criterion]:
        return [Criterion("score", self.score)]

    def score(self, episode: TensorDict) -> float:
        """How near an episode's rows are to the expert's and theirs to its, plus any share of its return.

        A perfect match gets what an episode of the expert's would from a discriminator that cannot tell.
        """
        theirs, ours = self._points(self.expert), self._points(episode)
        spread = theirs.std(0, correction=0)
        spread = torch.where(spread > 0, spread, 1) * len(spread) ** 0.5
        apart = torch.cdist(ours / spread, theirs / spread)
        distance = (apart.amin(0).mean() + apart.amin(1).mean()).item() / 2
        length = len(self.expert) / self.expert["next", "done"].sum().item()
        likeness = length * math.log(2) / (1 + distance)
        return likeness + self.env_reward * episode["next", "reward"].sum().item()

    def _points(self, rows: TensorDict) -> Tensor:
        """`[rows, numbers]`: what is judged of evenly spaced raw rows."""
        rows = rows[:: math.ceil(len(rows) / _COMPARED)].cpu()
        keys = [key for key in self.spec.observations if key in self.discriminator.encoder.paths]
        parts = [rows[key] for key in keys]
        if self.actions:
            for key, leaf in self.spec.actions.items():
                parts.append(rows[key].double().clamp(*map(torch.from_numpy, leaf.bounds())))
        else:
            parts += [rows[("next", *key)] for key in keys]
        return torch.cat([part.reshape(len(rows), -1).float() for part in parts], 1)

    def objectives(self, objectives: Sequence[Objective]) -> list[Objective]:
        return [*objectives, Objective(self.name, self.loss, [self.discriminator], lr=self.lr)]

    def loss(self, batch: TensorDict) -> Loss:
        """-log D(expert) - log(1 - D(agent)), and the gradient penalty."""
        rows = batch.flatten(0, -1) if batch.ndim > 1 else batch
        ours = self.discriminator(rows).squeeze(-1)
        index = torch.randint(len(self.expert), ours.shape, device=ours.device)
        features = self.discriminator.encoder(self.rows(self.expert[index])).requires_grad_()
        theirs = self.discriminator.body(features).squeeze(-1).to(ours.dtype)
        (slope,) = torch.autograd.grad(theirs.sum(), features, create_graph=True)
        loss = weighted_mean(F.softplus(ours), rows.get("weight", None)) + F.softplus(-theirs).mean()
        metrics = {"agent_score": ours.sigmoid(), "expert_score": theirs.sigmoid()}
        return loss + self.gradient_penalty * slope.square().sum(-1).mean(), metrics
