"""The errors that name their cause in one line, and the checks that raise them."""

import difflib
import importlib
import math
import os
import pathlib
from collections.abc import Iterable
from numbers import Real
from types import ModuleType
from typing import Any


class RLError(Exception):
    """An error whose message is the whole story. The CLI prints it without a traceback."""


class ConfigError(RLError, ValueError):
    """An argument, or a combination of arguments, cannot work."""


class CheckpointError(RLError):
    """A checkpoint cannot be read or written."""


class RunError(RLError, RuntimeError):
    """Training cannot go on: bad data, a non-finite loss, a lost worker."""


def check_int(name: str, value: float, minimum: int = 1) -> int:
    """Return `value` as an int, so that `1e6` is as good as `1_000_000`."""
    whole = isinstance(value, Real) and math.isfinite(value) and value == int(value)
    if not whole or isinstance(value, bool) or value < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    return int(value)


def check_range(name: str, value: float, low: float, high: float = math.inf) -> float:
    """Return `value` as a float, if it is finite and lies in `[low, high]`."""
    if not isinstance(value, Real) or not (math.isfinite(value) and low <= value <= high):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ConfigError(f"{name} must be a number {bounds}, got {value!r}.")
    return float(value)


def local_path(name: str, path: str | os.PathLike[str]) -> pathlib.Path:
    """An argument as a path. A URL is refused, since it would become a local folder such as `s3:`."""
    if "://" in str(path):
        raise ConfigError(f"{name} must be a local path, got {path}.")
    return pathlib.Path(path)


def shape_error(rule: str, **tensors: Any) -> ConfigError:
    """The error for tensors that break a rule such as "f takes x [rows]"."""
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
    return ConfigError(f"{rule}, but got the shapes: {shapes}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.7)
    return f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""


def install_hint(extra: str) -> str:
    """How to install one of the package's extras."""
    return f'needs the {extra} extra: in the lightning_rl checkout, run pip install ".[{extra}]".'


def require(module: str, extra: str, feature: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"{feature} {install_hint(extra)}") from error
