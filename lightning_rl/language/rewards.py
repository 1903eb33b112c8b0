"""Calling the user's reward functions, any of which may fail or never return."""

import collections
import copy
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from lightning_rl.core import names
from lightning_rl.errors import ConfigError
from lightning_rl.language.rows import Row, shown
from lightning_rl.language.timeouts import within

RewardFunction: TypeAlias = Callable[[str, dict[str, Any]], float]
#: A function that has never worked is reported after this many calls, and whenever they have doubled.
_PATIENCE = 64
#: By a function's id: itself, and how often it has worked or failed in each way, in all envs of this process.
_OUTCOMES: dict[int, tuple[RewardFunction, collections.Counter[type | None]]] = {}


def reward_functions(given: Any) -> dict[str, RewardFunction]:
    """By name, from one function or dotted name, or from a list or a mapping of them."""
    is_named = isinstance(given, Mapping) and "class" not in given
    listed = given.values() if is_named else given if names.is_list(given) else [given]
    functions = [names.resolve_component("reward", each, ()) for each in listed]
    labels = list(map(str, given)) if is_named else list(map(_name, functions))
    if not functions or len({*labels}) < len(labels):
        raise ConfigError(
            f"reward needs one or more functions of different names, got {labels}. To name them yourself, "
            "give a mapping."
        )
    for label, function in zip(labels, functions, strict=True):
        try:
            inspect.signature(function).bind("", {})
        except TypeError as error:
            raise ConfigError(f"reward: {label} must take (reply, row), but: {error}.") from error
    return dict(zip(labels, functions, strict=True))


def _name(function: Any) -> str:
    bare = getattr(function, "func", function)
    return getattr(bare, "__name__", type(bare).__name__).strip("<>")


def score(name: str, function: RewardFunction, reply: str, row: Row, timeout: float | None) -> float | None:
    """The function's reward, or None if it fails. The first failure of each kind is a warning."""
    _, outcomes = _OUTCOMES.setdefault(id(function), (function, collections.Counter()))
    try:
        value = within(timeout, lambda: function(reply, copy.deepcopy(row.values)))
        if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
            raise TypeError(f"it gave {shown(value)}, which is no finite number")
    except Exception as error:
        outcomes[type(error)] += 1
        what = (
            f"The reward function {name} failed on {row.place} (prompt {shown(row.values['prompt'])}, reply "
            f"{shown(reply)}) with {type(error).__name__}: {' '.join(str(error).split())[:200]}."
        )
        if not outcomes[None] and (calls := outcomes.total()) >= _PATIENCE and calls.bit_count() == 1:
            warnings.warn(
                f"The reward function {name} has failed in ALL of its {calls:,} calls, so nothing is being "
                f"learnt from it. {what}",
                stacklevel=1,
            )
        elif outcomes[type(error)] == 1:
            warnings.warn(
                f"{what} Such replies get failure_reward, and count as reward_failures.", stacklevel=1
            )
        return None
    outcomes[None] += 1
    return float(value)
