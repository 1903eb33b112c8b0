"""XQC (Palenicek et al., 2026): SAC with a critic whose loss is well conditioned."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl import SAC, Component, ConfigError, Networks, Step, check_int

_NORMALIZED: dict[str, Any] = {"batch_norm": True, "weight_norm": True}


class XQC(SAC):
    """SAC with batch norm, weight norm, categorical critics and scaled rewards, for bounded Box actions.

    The returns that it has seen are scaled to fit the default `critic_head`, as in SimbaV2.
    `normalize_rewards=True` is the paper's scaling, which suits dense rewards only.

    Args:
        critic_hidden: The widths of the critics' hidden layers. `hidden` is for the actor alone.
        target_entropy: If unset, minus half the number of action dimensions.
    """

    data_defaults = {"updates_per_frame": 2, "learning_starts": 5000}  # noqa: RUF012
    mlp_options = {"actor": _NORMALIZED}  # noqa: RUF012

    def __init__(
        self,
        *,
        hidden: Sequence[int] = (256, 256, 256, 256),
        critic_hidden: Sequence[int] = (512, 512, 512, 512),
        critic_head: Component = {"class": "Atoms", "low": -5, "high": 5, "atoms": 101},  # noqa: B006
        normalize_rewards: bool | Literal["bounded"] = "bounded",
        temperature: float = 0.01,
        target_entropy: float | None = None,
        actor_every: int = 3,
        **kwargs: Any,
    ) -> None:
        widths = [check_int("critic_hidden", width) for width in critic_hidden]
        self.mlp_options = {"critic": _NORMALIZED | {"hidden": widths}, **self.mlp_options}
        super().__init__(
            hidden=hidden,
            critic_head=critic_head,
            normalize_rewards=normalize_rewards,
            temperature=temperature,
            target_entropy=target_entropy,
            actor_every=actor_every,
            **kwargs,
        )
        if self.policy_arguments["network"] or kwargs.get("critic_network"):
            self.refuse("critic_hidden", why="is given a network for its critics")

    def build(self, networks: Networks) -> nn.Module:
        if not (space := networks.spec.action).is_box:
            raise ConfigError(
                f"model: XQC needs Box actions, but the env's are {space}. Use SAC or DreamerV3."
            )
        self._entropy = -space.size / 2
        return super().build(networks)

    def td_values(self, batch: TensorDict, next_action: Tensor) -> Sequence[Tensor]:
        """Critics and targets each see (s, a) and (s', a') in one batch, so that they normalise alike."""
        both = (batch, batch["action"], batch["next"], next_action)
        q, next_q = self.critic.jointly(*both)
        if self.target is not None:
            with torch.no_grad():
                target: Any = self.target.network
                _, next_q = target.jointly(*both)
        return q, next_q

    def wanted_entropy(self, step: Step) -> float:
        return self._entropy if self.target_entropy is None else self.target_entropy
