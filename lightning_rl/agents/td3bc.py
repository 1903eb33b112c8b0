"""TD3 with behaviour cloning (Fujimoto and Gu, 2021)."""

from typing import Any

from tensordict import TensorDict

from lightning_rl import TD3, Loss, Mode, Schedule, check_range, weighted_mean, whole_minibatch


class TD3BC(TD3):
    """TD3 whose actor stays near a dataset's actions.

    Args:
        alpha: The weight of value against imitation.
    """

    data_defaults = {"offline": True}  # noqa: RUF012

    def __init__(
        self, *, alpha: float = 2.5, lr: Schedule = 3e-4, normalize_observations: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(lr=lr, normalize_observations=normalize_observations, **kwargs)
        self.alpha = check_range("alpha", alpha, 0)

    def actor_loss(self, batch: TensorDict) -> Loss:
        """-alpha Q(s, pi(s)) / mean |Q| + (pi(s) - a)^2, with actions scaled to [-1, 1]."""
        policy = self.actor(batch)
        with Mode.at_rest(self.critic):
            value = self.head.value(self.critic.first(batch, policy.mode()))
        distance = (policy.unit - policy.scale.to_unit(batch["action"])).square().mean(-1)
        loss = distance - self.alpha * value / (whole_minibatch(value.detach()).abs().mean() + 1e-8)
        return weighted_mean(loss, batch.get("weight", None)), {"distance": distance}
