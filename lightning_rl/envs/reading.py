"""Reading what an env returns, without letting NumPy broadcast or round it in silence."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from lightning_rl.core.fields import MASK, METRICS
from lightning_rl.envs import infos
from lightning_rl.envs.faults import Fault, InfoNames
from lightning_rl.envs.layout import Layout, Row
from lightning_rl.specs import Key, pick

_FLOATS = frozenset(map(np.dtype, (np.float16, np.float32, np.float64)))
#: Types that need no check as a reward or an `info` value, and as a flag.
NUMBERS = frozenset((float, int, bool, np.float32, np.float64, np.int64, np.bool_))
FLAGS = frozenset((bool, np.bool_))


class Reader:
    """Finds the policy's inputs in what an env returns, and checks them and the rest of a step.

    Args:
        layout: The shape of a transition.
        batch: The leading shape of every value: empty for one env.

    Attributes:
        env_warnings: `InfoNames`, for the caller to take.
    """

    def __init__(self, layout: Layout, batch: tuple[int, ...] = ()) -> None:
        spec, self._batch = layout.spec, batch
        self._mask = spec.action_mask
        self._mask_is_observed = self._mask in dict(spec.observation.children)
        paths = {key: path for key, path, _ in spec.observation.leaves(("observation",))}
        self._leaves = []
        for key, (shape, held) in layout.inputs().items():
            dtype = held_as(held)
            safe = _FLOATS if dtype in _FLOATS else frozenset((dtype,))
            self._leaves.append((key, paths.get(key), batch + shape, dtype, safe))
        self._unseen = set(layout.infos())
        self._names: set[str] = set()
        self.env_warnings: list[Fault] = []

    def __call__(self, observation: Any, info: Any) -> Row:
        """The observation's leaves and any mask, each in its right shape."""
        values = {}
        for key, path, shape, dtype, safe in self._leaves:
            value = self.find(observation, info, key, path) if path != () else observation
            if not (type(value) is np.ndarray and value.shape == shape and value.dtype in safe):
                value = self.conform(key, value, shape, dtype)
            values[key] = value
        return values

    def find(self, observation: Any, info: Any, key: Key, path: Any) -> Any:
        """The value of the mask, or of the leaf that has this key and path."""
        if key == MASK:
            source = observation if self._mask_is_observed else info
            if not hasattr(source, "get") or source.get(self._mask) is None:
                raise Fault(
                    "no action_mask", f"action_mask: neither observation nor info has {self._mask!r}."
                )
            return source[self._mask]
        try:
            return pick(observation, path)
        except (KeyError, IndexError, TypeError) as error:
            raise Fault(f"an observation that lacks a part of its space, {'.'.join(key)}") from error

    def conform(self, key: Key, value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """`value` as an array or tensor of `shape`. Only dimensions of size 1 may differ."""
        name = ".".join(key)
        if not isinstance(value, Tensor):
            value = _numeric(name, value)
        if value.shape != shape:
            if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
                raise Fault(
                    f"data whose {name} has the shape {tuple(value.shape)} where its spaces call for {shape}"
                )
            value = value.reshape(shape)
        if isinstance(value, Tensor):
            # Looking at values makes a GPU wait, so only at those of a suspicious type.
            is_wider = dtype.kind != "b" and value.itemsize > dtype.itemsize
            if dtype.kind != "f" and (value.is_floating_point() or is_wider) and not is_compiling():
                self._cast(key, value.detach().cpu().double().numpy(), dtype)
            return value
        is_safe = dtype.kind == "f" or np.can_cast(value.dtype, dtype)
        return value if is_safe else self._cast(key, value, dtype)

    def _cast(self, key: Key, value: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        if dtype.kind == "b" and value.dtype == np.int8 and not value.tobytes().strip(b"\0\1"):
            return value.view(bool)  # As masks mostly come.
        with np.errstate(invalid="ignore"):
            held = value.astype(dtype)
        if (changed := held != value).any():
            if not np.isfinite(value).all():
                raise self._located(Fault(f"a NaN or infinite {'.'.join(key)}"), ~np.isfinite(value))
            what = f"{value[changed].flat[0]} in {'.'.join(key)}, which is held as {dtype}"
            advice = f"It would become {held[changed].flat[0]}. Correct the value, or the dtype of its space."
            raise self._located(Fault(what, advice), changed)
        return held

    def _located(self, fault: Fault, bad: np.ndarray) -> Fault:
        return fault.at(int(bad.reshape(len(bad), -1).any(1).argmax())) if self._batch else fault

    def number(self, name: str, value: Any) -> Any:
        """A reward or an `info` value: one number for each env."""
        value = number(name, value, self._batch)
        if name == "reward" and value.shape != self._batch:
            raise Fault(f"one reward for {self._batch[0]} envs", "Give one for each.")
        return value

    def flag(self, name: str, value: Any) -> Any:
        """`terminated` or `truncated`: one truth value for each env."""
        value = self.number(name, False if value is None else value)
        if isinstance(value, Tensor):
            return value.bool()
        return value if value.dtype.kind == "b" else self._cast((name,), value, np.dtype(bool))

    def info(self, info: Any, key: Key) -> Any:
        """The number for one of `Layout.infos`. Where a step has none it is 0, or for a metric NaN."""
        if not hasattr(info, "get"):
            argument = "info_metrics" if key[:2] == METRICS else "info_keys"
            raise Fault(f"an info that is a {type(info).__name__}", f"{argument} needs a dictionary.")
        absent = math.nan if key[:2] == METRICS else 0
        if (found := infos.find(info, key[-1])) is None:
            if key in self._unseen and isinstance(info, Mapping):
                self._report(infos.dotted_names(info))
            return absent
        if key in self._unseen:
            self._unseen.remove(key)
            self._report([key[-1]])
        value, present = found
        value = value if type(value) in NUMBERS else self.number(f"info[{key[-1]!r}]", value)
        is_masked = self._batch and isinstance(present, np.ndarray) and not isinstance(value, Tensor)
        return np.where(present, value, absent) if is_masked else value

    def _report(self, names: list[str]) -> None:
        if new := {*names} - self._names:
            self._names |= new
            self.env_warnings.append(InfoNames(new))


def held_as(dtype: torch.dtype) -> np.dtype[Any]:
    """The NumPy type that values are checked against before they become `dtype`."""
    return np.dtype(np.float64 if dtype.is_floating_point else str(dtype).removeprefix("torch."))


def number(name: str, value: Any, batch: tuple[int, ...] = ()) -> Any:
    """`value` as an array or tensor with one number for each env, or with one for all."""
    value = value if isinstance(value, Tensor) else _numeric(name, value)
    if value.shape == batch:
        return value
    if (size := math.prod(value.shape)) in (math.prod(batch), 1):
        return value.reshape(batch if size == math.prod(batch) else ())
    wanted = f"one number for each of {batch[0]} envs" if batch else "one number"
    may_be_team = name == "reward" and not batch
    advice = "If its spaces are Tuples of agents, see the wrapper TupleAgents." if may_be_team else ""
    raise Fault(f"{name} the shape {tuple(value.shape)} where it must be {wanted}", advice)


def unpack(returned: Any, method: str, size: int) -> Any:
    """What `reset` or `step` returned, if it has the `size` parts of Gymnasium's API."""
    is_sequence = isinstance(returned, (tuple, list))
    if is_sequence and len(returned) == size:
        return returned
    found = f"{len(returned)} values" if is_sequence else f"a {type(returned).__name__}"
    parts = "observation, info" if size == 2 else "observation, reward, terminated, truncated, info"
    raise Fault(f"{found} from {method}", f"Gymnasium's API calls for ({parts}).")


def _numeric(name: str, value: object) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype.kind == "c" or value is None:
            raise TypeError
        return array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        shown = " ".join(repr(value).split())[:60]
        raise Fault(f"{shown} as {name}, which is no number and no array of one shape") from error
