"""Calling the user's own methods of envs, and keeping the calls so that new envs can be given them too."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from lightning_rl.core import credentials
from lightning_rl.envs.simulators import AnyEnv
from lightning_rl.envs.wrappers import layers
from lightning_rl.errors import ConfigError, suggestion


class Call(NamedTuple):
    """A method's name and its arguments."""

    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def on(self, env: AnyEnv) -> list[Any]:
        """The results from one env, or from each env within a vector env that has separate ones."""
        args, kwargs = copy.deepcopy((self.args, self.kwargs))  # An env may keep and change them.
        for layer in layers(env):
            if isinstance(layer, (SyncVectorEnv, AsyncVectorEnv)):
                return list(layer.call(self.name, *args, **kwargs))
            if hasattr(layer, self.name):
                if callable(found := getattr(layer, self.name)):
                    return [found(*args, **kwargs)]
                if args or kwargs:
                    raise ConfigError(
                        f"call_envs: the env's {self.name} is no method, so it takes no arguments."
                    )
                return [found]
        known = (name for layer in layers(env) for name in dir(layer))
        raise ConfigError(f"call_envs: the env has no {self.name}.{suggestion(self.name, known)}")


@dataclasses.dataclass
class CallLog:
    """Every call that a rank's envs have had.

    Attributes:
        made: Each call, after the value that `steps` had then.
        steps: Goes up by one with each step of the envs.
    """

    made: list[tuple[int, Call]] = dataclasses.field(default_factory=list)
    steps: int = 0

    def add(self, call: Call) -> None:
        """Note a call that was just made."""
        self.made.append((self.steps, copy.deepcopy(call)))

    def state_dict(self) -> list[tuple[Any, ...]]:
        """Each call, after the number of steps since it."""
        return [
            (self.steps - step, name, *credentials.hide(given, "call", name))
            for step, (name, *given) in self.made
        ]

    def load_state_dict(self, state: list[tuple[Any, ...]]) -> None:
        """Undo `state_dict`."""
        calls = credentials.reveal([call for _, *call in state], "call_envs: an argument")
        self.made, self.steps = [(-old[0], Call(*call)) for old, call in zip(state, calls, strict=True)], 0

    def replayer(self, env: AnyEnv) -> Callable[[int], None]:
        """A function that gives `env`, once each, the calls that were made at least so many steps ago."""
        waiting = collections.deque(self.made)

        def catch_up(ago: int) -> None:
            while waiting and self.steps - waiting[0][0] >= ago:
                waiting.popleft()[1].on(env)

        return catch_up
