"""How a run's arguments differ from a checkpoint's."""

from collections.abc import Mapping
from typing import Any

from lightning_rl.core import credentials, names

#: For each argument that differs from the checkpoint's: its old value and its new one.
Changes = dict[str, tuple[Any, Any]]


def between(saved: Mapping[str, Any], now: Mapping[str, Any], part: str) -> Changes:
    """The changes from a checkpoint's entry for `model` or `data` to the arguments `now`."""
    before = credentials.hide(names.plain(saved["init_args"] | saved["settings"]), part)
    now = credentials.hide(now, part)
    return {name: (old, now[name]) for name, old in before.items() if name in now and _differ(old, now[name])}


def _differ(old: Any, new: Any) -> bool:
    return bool(old != new and repr(old) != repr(new))  # NaN differs from itself.


def listing(changes: Changes) -> str:
    """The changes in words."""
    return "; ".join(f"{name} was {old} and is now {new}" for name, (old, new) in changes.items())
