"""Exploration noise that keeps its direction for a while (Lillicrap et al., 2016; Eberhard et al., 2023)."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_rl import (
    DeterministicHead,
    Explorer,
    Extension,
    GaussianHead,
    Networks,
    TanhGaussianHead,
    check_range,
)


class CorrelatedNoise(Extension):
    """Explores with an Ornstein-Uhlenbeck process in place of independent noise, for Box actions.

    Each step's noise is still standard normal, so the agent's own spread and log-probabilities hold.

    Args:
        correlation: That of the noise in two successive steps. It lasts about 1 / (1 - correlation) steps.
    """

    needs_env = True

    def __init__(self, correlation: float = 0.95) -> None:
        super().__init__()
        self.correlation = check_range("correlation", correlation, 0, 1)

    def build(self, networks: Networks) -> None:
        if not (space := networks.spec.action).is_box:
            raise self.refusal(f"needs Box actions, but the env's are {space}")
        head = getattr(self.agent.actor, "head", None)
        if not isinstance(head, (GaussianHead, TanhGaussianHead, DeterministicHead)):
            raise self.refusal("needs an actor with a Gaussian, squashed Gaussian or deterministic head")
        self.size = space.size

    def explorer(self) -> Explorer:
        return _Process(self.size, self.correlation)


class _Process(Explorer):
    """Its state is the last noise, and a 1 once the episode has begun."""

    def __init__(self, size: int, correlation: float) -> None:
        super().__init__()
        self.state_size, self.correlation = size + 1, correlation

    def forward(self, distribution: Any, state: Tensor) -> tuple[Tensor, Tensor]:
        last, begun = state[:, :-1], state[:, -1:]
        new = torch.randn_like(last.contiguous())
        mixed = self.correlation * last + math.sqrt(1 - self.correlation**2) * new
        noise = torch.where(begun > 0, mixed, new)
        return distribution.sample(noise), torch.cat([noise, torch.ones_like(begun)], -1)
