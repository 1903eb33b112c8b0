"""Implicit Q-learning (Kostrikov et al., 2022)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl import (
    ConfigError,
    Loss,
    Mode,
    Networks,
    Objective,
    RLModule,
    Scalar,
    Step,
    Target,
    advantage_weight,
    check_range,
    expectile_error,
    stochastic_head,
    weighted_mean,
)


class IQL(RLModule):
    """Offline learning that values no action outside the dataset, for Box or Discrete actions.

    Args:
        expectile: How optimistic a state's value is among the dataset's actions; 0.5 is their mean.
        beta: How sharply the actor favours actions with an advantage; 0 is cloning.
        tau: How far the target critics move towards the critics in each update.
    """

    data_defaults = {"offline": True}  # noqa: RUF012

    def __init__(
        self, *, expectile: float = 0.7, beta: float = 3.0, tau: float = 0.005, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.expectile, self.beta = check_range("expectile", expectile, 0, 1), check_range("beta", beta, 0)
        self.tau, self.head = check_range("tau", tau, 0, 1), Scalar()

    def build(self, networks: Networks) -> nn.Module:
        space = networks.spec.action
        self.discrete = space.kind == "Discrete"
        if not (space.is_box or self.discrete):
            raise ConfigError(f"model: IQL needs Box or Discrete actions, but they are {space}. Use BC.")
        self._first_action = space.low[0]
        self.critic = networks.critic(action=space.is_box, per_action=self.discrete, copies=2)
        self.value, self.target = networks.critic(), Target(self.critic, self.tau)
        return networks.given_actor("log_prob") or networks.actor(stochastic_head(space))

    def q(self, critic: nn.Module, step: Step, action: Tensor) -> Tensor:
        """`[2, rows, 1]`: what `critic` or its target gives for the action."""
        q: Tensor = critic(step, action)
        if self.discrete:
            return q.gather(-1, (action - self._first_action)[:, None].expand(2, -1, 1))
        return q

    def estimates(self, step: Step, action: Tensor) -> dict[str, Tensor]:
        q = self.critic(step, action).amin(0)
        return {"value": self.value(step).squeeze(-1), "q": q if self.discrete else q.squeeze(-1)}

    def objectives(self) -> list[Objective]:
        return [
            Objective("critic", self.critic_loss, [self.critic]),
            Objective("value", self.value_loss, [self.value]),
            Objective("actor", self.actor_loss, [self.actor]),
        ]

    def advantage(self, batch: TensorDict) -> Tensor:
        """min Q'(s, a) - V(s), with a gradient through V only."""
        with torch.no_grad():
            q = self.head.cautious_value(self.q(self.target, batch, batch["action"]))
        return q - self.value(batch).squeeze(-1)

    def critic_loss(self, batch: TensorDict) -> Loss:
        """Q(s, a) towards r + discount V(s')."""
        with torch.no_grad(), Mode.at_rest(self.value):
            target = batch["next", "reward"] + self.discount(batch) * self.value(batch["next"])
        loss, td_error = self.head.loss(self.q(self.critic, batch, batch["action"]), target)
        return weighted_mean(loss, batch.get("weight", None)), {"td_error": td_error}

    def value_loss(self, batch: TensorDict) -> Loss:
        """V(s) towards an upper expectile of Q'(s, a)."""
        error = expectile_error(self.advantage(batch), self.expectile)
        return weighted_mean(error, batch.get("weight", None)), {}

    def actor_loss(self, batch: TensorDict) -> Loss:
        """-exp(beta A) log pi(a | s)."""
        with torch.no_grad(), Mode.at_rest(self.value):
            weight = advantage_weight(self.advantage(batch), self.beta)
        loss = -weight * self.actor(batch).log_prob(batch["action"])
        return weighted_mean(loss, batch.get("weight", None)), {"weight": weight}
