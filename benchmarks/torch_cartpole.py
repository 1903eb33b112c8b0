"""CartPole as a batch of tensors, with the constants of Gymnasium's."""

import math
from typing import Any

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

GRAVITY, POLE_MASS, TOTAL_MASS, HALF_LENGTH, FORCE, TICK = 9.8, 0.1, 1.1, 0.5, 10.0, 0.02


class TorchCartPole(VectorEnv):
    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self.device = num_envs, device
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "traceable": True}
        self.single_observation_space = gym.spaces.Box(-math.inf, math.inf, (4,))
        self.single_action_space = gym.spaces.Discrete(2)

    def fresh(self) -> Tensor:
        return 0.1 * torch.rand(self.num_envs, 4, device=self.device) - 0.05

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tensor, dict]:
        self.state, self.age = self.fresh(), torch.zeros(self.num_envs, device=self.device)
        return self.state, {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict]:
        _, speed, angle, spin = self.state.unbind(1)
        sin, cos = angle.sin(), angle.cos()
        push = (FORCE * (2 * actions - 1) + POLE_MASS * HALF_LENGTH * spin.square() * sin) / TOTAL_MASS
        turn = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos.square() / TOTAL_MASS))
        rates = [speed, push - POLE_MASS * HALF_LENGTH * turn * cos / TOTAL_MASS, spin, turn]
        final = self.state + TICK * torch.stack(rates, 1)
        terminated = (final[:, 0].abs() > 2.4) | (final[:, 2].abs() > math.radians(12))
        truncated = self.age == 499
        done = terminated | truncated
        self.state = torch.where(done[:, None], self.fresh(), final)
        self.age = torch.where(done, 0, self.age + 1)
        return self.state, torch.ones_like(speed), terminated, truncated, {"final_obs": final}
