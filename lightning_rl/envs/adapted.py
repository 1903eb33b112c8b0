"""The seam through which another library's envs become Gymnasium envs."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

import gymnasium as gym

from lightning_rl.specs import EnvSpec


@dataclasses.dataclass(frozen=True)
class Reads:
    """What a run reads of an env, beside observations and rewards.

    Attributes:
        state: Whether it reads the global state.
        stored: The `info` keys that are stored with rows.
        logged: Those and the `info_metrics`.
    """

    state: bool = False
    stored: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()


class AdaptedEnv(gym.Env[Any, Any]):
    """An env that an `Adapter` has made.

    Attributes:
        env: The library's own env.
        env_spec: The spaces of a step.
        description: What errors call such an env.
        refuses: The arguments of `RLDataModule` that cannot work with it.
        is_evaluating: Whether the episodes from the next reset on judge the policy.
    """

    env: Any
    env_spec: EnvSpec
    description: ClassVar[str]
    refuses: ClassVar[tuple[str, ...]] = ()
    is_evaluating = False

    @property
    def metrics(self) -> Collection[str]:
        """The numbers that it adds to `info` at an episode's end, to be logged."""
        return ()

    @property
    def variants(self) -> int:
        """How many kinds of episode an evaluation takes in turn. A seed's remainder chooses the kind."""
        return 1

    def moves(self, agent: object, seed: int) -> Iterator[None]:
        """Let a trained agent play an episode, and pause after the reset and after each step."""
        raise NotImplementedError


class Adapter:
    """Knows another library's envs. This base class knows none.

    Args:
        given: The values of its `arguments`, or of some of them.

    Attributes:
        arguments: The arguments of `RLDataModule` that are the adapter's to read.
    """

    arguments: ClassVar[tuple[str, ...]] = ()

    def __init__(self, given: Mapping[str, Any]) -> None:
        pass

    @staticmethod
    def accepts(env: object) -> bool:
        """Whether this is one of the library's envs."""
        return False

    @staticmethod
    def registry() -> Mapping[str, Any]:
        """The library's registered envs. Each entry has an `id`."""
        return {}

    def make(self, entry: Any, kwargs: Mapping[str, Any]) -> object:
        """The env for an entry of `registry`."""
        raise NotImplementedError

    def adapt(self, env: object, action_mask: str | None, reads: Reads) -> AdaptedEnv:
        """Wrap an env that it `accepts`."""
        raise NotImplementedError
