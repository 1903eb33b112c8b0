"""The seam through which an actor translates an env's values, if those are no arrays."""

from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.core.aliases import Observation


class CodedEnv(gym.Wrapper[Any, Any, Any, Any]):
    """An env whose observations and actions a `Codec` translates. Its own spaces are of fixed shape.

    Attributes:
        metrics: The numbers in `info` whose last value in an episode is to be logged.
        sample: The episode that the latest seeded reset began, as a row of a table for people to read.
    """

    metrics: tuple[str, ...]
    sample: dict[str, Any]

    def check(self) -> None:
        """Before a run: refuse whatever is known now that could not be translated later."""


class Codec:
    """An actor's attribute `codec`. Rows hold its arrays, while envs, datasets and `act` use their own form.

    Workers get a copy of it, so it holds no weights.
    """

    def wrap(self, env: gym.Env[Any, Any]) -> CodedEnv:
        """The env with arrays for observations and actions."""
        raise NotImplementedError

    def episodes(self, dataset: Any) -> Iterable[Any]:
        """The user's `dataset` as objects like Minari's episodes, with the spaces as attributes."""
        raise NotImplementedError

    def encode(self, observation: Observation, state: dict[str, Any]) -> np.ndarray:
        """One observation's array. `state` is empty at the start of an episode, and is the codec's to use."""
        raise NotImplementedError

    def decode(self, action: np.ndarray, state: dict[str, Any]) -> Any:
        """The env's form of the action that followed `encode`."""
        raise NotImplementedError


def codec_of(actor: object) -> Codec | None:
    """An actor's codec, if it has one."""
    codec = getattr(actor, "codec", None)
    return codec if isinstance(codec, Codec) else None
