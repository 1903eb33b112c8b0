"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl import (
    Anchor,
    Component,
    CriticHead,
    DeterministicHead,
    Loss,
    Mode,
    Networks,
    Objective,
    RLModule,
    Schedule,
    Scheduled,
    Step,
    Target,
    check_int,
    check_range,
    resolve_component,
    weighted_mean,
)


class TD3(RLModule):
    """TD3, for bounded Box actions. Noise is in units of half an action's range.

    Args:
        tau: How far the targets move towards their networks at each update of the actor.
        exploration_noise: The standard deviation of noise in acting; a number or a schedule. With
            `init_from`, it falls from 0.3 to 0.1 in 50,000 frames if unset.
        target_noise: The standard deviation of the noise that smooths the target's action.
        target_noise_clip: The limit of that noise.
        critics: The size of the critic ensemble.
        critic_head: What critics predict: a `Scalar`, `Atoms` or `Quantiles`.
        actor_every: The number of critic updates for each update of the actor.
        anchor: The half-life, in updates of the actor, of an `Anchor` that keeps it near its first policy; 0
            for none. With `init_from`, 2,500 if unset.
    """

    def __init__(
        self,
        *,
        tau: float = 0.005,
        exploration_noise: Schedule = 0.1,
        target_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        critics: int = 2,
        critic_head: Component = "Scalar",
        actor_every: int = 2,
        anchor: int = 0,
        lr: Schedule = 1e-3,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr=lr, **kwargs)
        self.tau = check_range("tau", tau, 0, 1)
        if exploration_noise == 0.1:  # That near one policy, a new critic cannot tell actions apart.
            wider = {"start": 0.3, "end": 0.1, "frames": 50_000}
            exploration_noise = self.warm_default("exploration_noise", exploration_noise, wider)
        self.exploration_noise = Scheduled(exploration_noise, "exploration_noise")
        self.target_noise = check_range("target_noise", target_noise, 0)
        self.target_noise_clip = check_range("target_noise_clip", target_noise_clip, 0)
        self.critics, self.actor_every = check_int("critics", critics), check_int("actor_every", actor_every)
        self.head: CriticHead = resolve_component("critic_head", critic_head, CriticHead)()
        if check_int("anchor", anchor := self.warm_default("anchor", anchor, 2500), 0):
            self.extensions.join(self, [Anchor(anchor * self.actor_every)])

    def build(self, networks: Networks) -> nn.Module:
        actor = networks.actor(DeterministicHead(networks.spec.action, self.exploration_noise))
        self.critic = networks.critic(self.head.size, action=True, copies=self.critics)
        self.actor_target = Target(actor.network, self.tau, self.actor_every)
        self.critic_target = Target(self.critic, self.tau, self.actor_every)
        return actor

    def estimates(self, step: Step, action: Tensor) -> dict[str, Tensor]:
        return {"q": self.head.cautious_value(self.critic(step, action))}

    def objectives(self) -> list[Objective]:
        return [
            Objective("critic", self.critic_loss, [self.critic]),
            Objective("actor", self.actor_loss, [self.actor], every=self.actor_every),
        ]

    def critic_loss(self, batch: TensorDict) -> Loss:
        """Q(s, a) towards r + discount min Q'(s', pi'(s') + clipped noise)."""
        with torch.no_grad():
            policy, limit = self.actor.head(self.actor_target(batch["next"])), self.target_noise_clip
            noise = (torch.randn_like(policy.unit) * self.target_noise).clamp(-limit, limit)
            next_q = self.critic_target(batch["next"], policy.shifted(noise))
            target = self.head.target(batch["next", "reward"], self.discount(batch), next_q)
        q = self.critic(batch, batch["action"])
        loss, td_error = self.head.loss(q, target)
        metrics = {"value": self.head.value(q.detach()), "td_error": td_error}
        return weighted_mean(loss, batch.get("weight", None)), metrics

    def actor_loss(self, batch: TensorDict) -> Loss:
        """-Q(s, pi(s)), by the first critic."""
        action = self.actor(batch).mode()
        # By the batch's own statistics, a change to all actions alike would have no gradient.
        with Mode.at_rest(self.critic):
            value = self.head.value(self.critic.first(batch, action))
        return -weighted_mean(value, batch.get("weight", None)), {}
