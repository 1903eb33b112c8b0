"""Rebuilding an agent or a data module from the class and arguments that a checkpoint names."""

import inspect
import warnings
from typing import Any, TypeVar

from gymnasium import Env
from gymnasium.vector import VectorEnv
from torch import nn
from torch.optim import Optimizer

from lightning_rl.core import names
from lightning_rl.core.aliases import StateDict
from lightning_rl.errors import ConfigError, suggestion

T = TypeVar("T")

#: The only kinds of class that a stored argument may name. Gymnasium's wrappers are envs too.
KINDS = (nn.Module, Optimizer, names.Storable, Env, VectorEnv)
#: The wrappers of Gymnasium, Minari and Stable-Baselines3 that write files.
_RECORDERS = {"RecordVideo", "DataCollector", "Monitor"}


def record(thing: names.RecordsArguments) -> dict[str, Any]:
    """The class and constructor arguments, as plain data."""
    return {"class_path": names.dotted(type(thing)), "init_args": thing.arguments}


def rebuild(base: type[T], saved: StateDict, overrides: dict[str, Any]) -> T:
    """Construct the saved class if `base` is one of its bases, and else `base` itself.

    A class that has since moved, or was defined in a script, thus loads when it is the one asked.
    """
    cls = base
    if saved["class_path"].rpartition(".")[2] != base.__name__:
        found = names.resolve("The checkpoint", saved["class_path"], object)
        if issubclass(found, base):
            cls = found
        elif not issubclass(base, found):
            raise ConfigError(f"The checkpoint holds a {found.__name__}, not a {base.__name__}.")
    stored = {name: value for name, value in saved["init_args"].items() if name not in overrides}
    if "init_from" in stored:
        stored["init_from"] = None  # A file has its own weights, and opens no other.
    try:
        return cls(**{n: names.revive(n, value, KINDS) for n, value in stored.items()}, **overrides)
    except TypeError as error:
        known = parameters(cls)
        unknown = (name for name in (*overrides, *stored) if name not in known and repr(name) in str(error))
        if name := next(unknown, None):
            raise ConfigError(f"{cls.__name__} has no argument {name}.{suggestion(name, known)}") from error
        raise


def parameters(cls: type) -> dict[str, tuple[bool, bool]]:
    """For each constructor argument: whether it is required, and whether we declare it."""
    found: dict[str, tuple[bool, bool]] = {}
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        own = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        ours, outermost = base.__module__.startswith("lightning_rl."), not found
        for p in own:
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
                found.setdefault(p.name, (outermost and p.default is p.empty, ours))
        if all(p.kind is not p.VAR_KEYWORD for p in own):
            break
    return found


def without_recorders(wrappers: Any) -> Any:
    """A checkpoint's described `wrappers`, apart from those that would write wherever the file says."""
    if not names.is_list(wrappers):
        return wrappers
    kept = []
    for wrapper in wrappers:
        name = wrapper
        while isinstance(name, dict):
            name = name.get("class")
        found = names.resolve("wrappers", name, KINDS) if isinstance(name, str) else None
        if _RECORDERS & {base.__name__ for base in getattr(found, "__mro__", ())}:
            warnings.warn(f"wrappers: the checkpoint's {name} writes files, so it is left out.", stacklevel=1)
        else:
            kept.append(wrapper)
    return kept
