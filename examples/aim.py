"""A pixel env for a large policy: say which way to turn, to bring a red target to the middle of the view.

Train it with `lightning-rl fit --config examples/aim.yaml`, in the folder above this file.
"""

from typing import Any

import gymnasium as gym
import numpy as np

SIDE, CELL = 64, 12
MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])


class Aim(gym.Env):
    """A turn towards the target pays 1, and one away from it costs 1. The best mean return is 2.5."""

    observation_space = gym.spaces.Dict(camera=gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8))
    action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.target, self.steps = np.zeros(2, int), 0
        while not self.target.any():
            self.target = self.np_random.integers(-2, 3, 2)
        return self.look(), {}

    def step(self, action: Any) -> tuple[dict, float, bool, bool, dict]:
        before = abs(self.target).sum()
        self.target, self.steps = self.target + MOVES[action], self.steps + 1
        is_over = not self.target.any() or abs(self.target).max() > 2
        return self.look(), float(before - abs(self.target).sum()), bool(is_over), self.steps >= 8, {}

    def look(self) -> dict:
        image = self.np_random.integers(0, 80, (SIDE, SIDE, 3), np.uint8)
        top, left = (self.target.clip(-2, 2) + 2) * CELL + 2
        image[top : top + CELL, left : left + CELL] = (255, 40, 40)
        return {"camera": image}
