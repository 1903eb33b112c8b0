"""Prompts and reward functions, as an env."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.errors import ConfigError, check_range
from lightning_rl.language.rewards import reward_functions, score
from lightning_rl.language.rows import as_messages, read_rows


class PromptEnv(gym.Env[Any, str]):
    """An episode is one prompt and one reply, whose reward is the sum of the reward functions'.

    The prompts are shuffled once, and a reset's seed is a place in that order. Successive seeds thus give
    every prompt once before any comes again.

    Args:
        prompts: Rows with a `prompt`, which is a string or a list of chat messages, and any other keys. Or
            the path of a JSONL, CSV or Parquet file of them.
        reward: A function `(reply, row) -> float` or its dotted name; or a list of them, or a mapping that
            names them. Each is logged as `reward/NAME`.
        reward_timeout: The seconds after which a call counts as failed. It is then interrupted, where
            Python can do so. None sets no limit.
        failure_reward: Takes the place of a function's reward where it raises, takes too long or gives no
            finite number.
    """

    def __init__(
        self, prompts: Any, reward: Any, reward_timeout: float | None = 30.0, failure_reward: float = 0.0
    ) -> None:
        self.observation_space = self.action_space = gym.spaces.Text(sys.maxsize, min_length=0)
        self.rows, self._functions = read_rows("prompts", prompts), reward_functions(reward)
        for row in self.rows:
            last = as_messages(row.get("prompt"), f"{row.place}: prompt")[-1]
            if not last["content"].strip():
                raise ConfigError(f"{row.place}: the prompt is empty.")
        self._timeout = (
            None if reward_timeout is None else check_range("reward_timeout", reward_timeout, 1e-3)
        )
        self._failure_reward = check_range("failure_reward", failure_reward, -sys.float_info.max)
        self._order = np.random.RandomState(0).permutation(len(self.rows))  # NumPy keeps this stream fixed.
        self.metrics = (*(f"reward/{name}" for name in self._functions), "reward_failures")

    @staticmethod
    def resolve_names(kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """`env_kwargs` with functions for their dotted names, which a worker would not trust."""
        return {**kwargs, "reward": reward_functions(kwargs["reward"])} if "reward" in kwargs else kwargs

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        place = self.np_random.integers(len(self.rows)) if seed is None else seed % len(self.rows)
        self._row = self.rows[self._order[place]]
        return copy.deepcopy(self._row.values["prompt"]), {}

    def step(self, action: str) -> Any:
        scores = {
            name: score(name, f, action, self._row, self._timeout) for name, f in self._functions.items()
        }
        info = {f"reward/{name}": self._failure_reward if s is None else s for name, s in scores.items()}
        return "", sum(info.values()), True, False, info | {"reward_failures": None in scores.values()}
