"""A text env of several turns: the model guesses a number, and is told whether it is higher or lower."""

import re
from typing import Any

import gymnasium as gym


class GuessNumber(gym.Env):
    """Three guesses are just enough for a number from 1 to 7, if each halves the range."""

    observation_space = action_space = gym.spaces.Text(200)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        # Groups have successive seeds, so this gives every number equally often.
        self.number, self.guesses = 1 + (self.np_random.integers(7) if seed is None else seed % 7), 0
        rules = "Guess my number. I say higher or lower. Reply with one digit."
        return [
            {"role": "system", "content": rules},
            {"role": "user", "content": "1, 2, 3, 4, 5, 6 or 7?"},
        ], {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict]:
        self.guesses += 1
        if not (found := re.search(r"\d+", reply)):
            hint = "a digit"
        elif int(found[0]) == self.number:
            return "right", 1.0, True, False, {}
        else:
            hint = "higher" if self.number > int(found[0]) else "lower"
        return hint, 0.0, self.guesses == 3, False, {}
