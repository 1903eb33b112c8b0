"""A Gymnasium env of texts, as one of token ids."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.codec import Codec, CodedEnv
from lightning_rl.envs.reading import number, unpack
from lightning_rl.errors import ConfigError
from lightning_rl.language.prompts import PromptEnv
from lightning_rl.language.rows import as_messages
from lightning_rl.language.tokens import unpadded


class TooLong(ConfigError):
    """A conversation or a logged reply has more tokens than a row holds."""


class ChatEnv(CodedEnv):
    """Keeps an episode's conversation. Each observation of the env within is the next message in it."""

    def __init__(
        self, env: gym.Env[Any, Any], chat: Codec, observations: gym.spaces.Box, actions: gym.spaces.Box
    ) -> None:
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(env, name), gym.spaces.Text):
                raise ConfigError(f"LanguageModel needs an env whose {name} is Text, and this has {space}.")
        super().__init__(env)
        self._chat, self.observation_space, self.action_space = chat, observations, actions
        own = env.unwrapped.metrics if isinstance(env.unwrapped, PromptEnv) else ()
        self.metrics, self.sample = ("reply_tokens", "cut_off", "too_long", *own), {}
        self._has_warned = False

    def check(self) -> None:
        for row in self.unwrapped.rows if isinstance(self.unwrapped, PromptEnv) else ():
            try:
                self._chat.encode(row.values["prompt"], {})
            except ConfigError as error:
                raise ConfigError(f"{row.place}: {error}") from error

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = unpack(self.env.reset(seed=seed, options=options), "reset", 2)
        self._state: dict[str, Any] = {}
        self._replies: list[tuple[int, bool]] = []
        self._observation = self._chat.encode(observation, self._state)
        self._episode: dict[str, Any] = {
            "messages": as_messages(observation, "An observation"),
            "return": 0.0,
        }
        if seed is not None:
            self.sample = self._episode
        return self._observation, info

    def step(self, action: np.ndarray) -> Any:
        reply = self._chat.decode(action, self._state)
        observation, reward, terminated, truncated, info = unpack(self.env.step(reply), "step", 5)
        self._replies.append((len(unpadded(action)), self._state["is_cut_off"]))
        self._episode["messages"].append({"role": "assistant", "content": reply})
        self._episode["return"] += float(number("reward", reward))
        is_too_long = False
        if not (terminated or truncated):  # Nothing reads a last observation, so it need not fit.
            try:
                self._observation = self._chat.encode(observation, self._state)
                self._episode["messages"] += as_messages(observation, "An observation")
            except TooLong as error:
                truncated = is_too_long = True
                self._warn(f"{error} Such episodes are truncated, and logged as too_long.")
        tokens, cut_off = np.mean(self._replies, 0).tolist()
        own = {"reply_tokens": tokens, "cut_off": cut_off, "too_long": is_too_long}
        return self._observation, reward, terminated, truncated, {**info, **own}

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=1)
