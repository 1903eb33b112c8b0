"""The Python state that a traced function touches, which its compiled form would not follow."""

import collections
import contextlib
import inspect
import itertools
import operator
import pickle
import random
import sys
import traceback
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_rl.core.private_torch import MODULE_TABLES
from lightning_rl.errors import ConfigError

_CONTAINERS = (dict, list, set, collections.deque)
_PLAIN = (bool, int, float, str, type(None), np.generic)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# What these write while they are traced is a cache or a scratch value.
_LIBRARIES = {"torch", "tensordict", "torchrl", "numpy", "lightning_rl", *sys.stdlib_module_names}
_ABSENT = object()


def _held(container: Collection[object]) -> Collection[object]:
    return container.values() if isinstance(container, dict) else container


class Snapshot:
    """Tells in microseconds whether some dictionaries and lists still hold the very same objects."""

    def __init__(self, containers: Iterable[Collection[object]]) -> None:
        self._containers = list(containers)
        self._sizes = list(map(len, self._containers))
        self._views = [_held(container) for container in self._containers if len(container)]
        self._items = list(itertools.chain.from_iterable(self._views))

    def holds(self) -> bool:
        """Whether nothing was added, removed or replaced."""
        return list(map(len, self._containers)) == self._sizes and all(
            map(operator.is_, itertools.chain.from_iterable(self._views), self._items)
        )


def is_users(module_name: str | None) -> bool:
    """Whether the Python module of this name holds the user's code, and not ours or a library's."""
    return (module_name or "").partition(".")[0] not in _LIBRARIES


def _place(frame: types.FrameType | None) -> str | None:
    """The file and line of a frame, if its code is the user's."""
    if frame is None or not is_users(frame.f_globals.get("__name__")):
        return None
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def _generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _refusal(place: str | None, what: str) -> ConfigError:
    return ConfigError(
        f"compile=True replays tensor operations only, but {place or 'the traced code'} {what}. Change a "
        "buffer in place (copy_, lerp_), return what you want logged as a metric, or set compile=False."
    )


class Accesses:
    """Notes what a function reads from modules and from the user's objects, and refuses what it keeps.

    Attributes:
        active: The instance that is recording now, if any.
    """

    active: "Accesses | None" = None

    def __init__(self) -> None:
        self._reads: dict[tuple[int, str], object] = {}
        self._writes: dict[tuple[int, str], tuple[object, object, str | None]] = {}
        self._scratch: set[tuple[int, str]] = set()
        self._containers: dict[int, tuple[Any, str]] = {}
        self._copies: dict[int, tuple[Any, str]] = {}
        self._new: dict[int, object] = {}
        self._functions: set[types.FunctionType] = set()
        self._classes: set[type] = set()
        self._patches = contextlib.ExitStack()
        self._busy = False

    @classmethod
    def refuse(cls, what: str) -> None:
        """If a trace is running, refuse what the user's code is doing."""
        if cls.active:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            outside = (f for f in frames if not f.f_globals["__name__"].startswith("lightning."))
            raise _refusal(next(filter(None, map(_place, outside)), None), what)

    @classmethod
    def enter(cls, function: object) -> None:
        """If a trace is running, also watch what this function holds in its closure and its globals."""
        if cls.active:
            cls.active.follow(function, "", None)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Watch the enclosed code. Whatever it assigned is put back, so no fake tensor is left behind."""
        generators = _generator_states()
        Accesses.active = self
        try:
            with self._patches:
                self._watch(nn.Module)
                yield
        finally:
            Accesses.active = None
            kept = self._undo()
        if generators != _generator_states():
            raise _refusal(None, "draws from random or numpy.random, and not from torch")
        if kept:
            raise kept[0]

    def _watch(self, cls: Any) -> None:
        self._classes.add(cls)
        getter, setter, make = cls.__getattribute__, cls.__setattr__, cls.__init__

        def read(owner: object, name: str) -> object:
            try:
                value = getter(owner, name)
            except AttributeError:  # A module's parameters, buffers and children come by `__getattr__`.
                self._read(owner, name, None, None)
                raise
            self._read(owner, name, value, sys._getframe(1))
            return value

        def write(owner: object, name: str, value: object) -> None:
            frame: Any = sys._getframe(1)
            while frame.f_code.co_name in ("__setattr__", "write"):
                frame = frame.f_back
            self._write(owner, name, frame)
            setter(owner, name, value)

        def init(owner: object, *args: Any, **kwargs: Any) -> None:
            self._new[id(owner)] = owner
            make(owner, *args, **kwargs)

        for name, spy in (("__getattribute__", read), ("__setattr__", write), ("__init__", init)):
            own = vars(cls).get(name)
            self._patches.callback(*((setattr, cls, name, own) if own else (delattr, cls, name)))
            setattr(cls, name, spy)

    def _read(self, owner: object, name: str, value: object, frame: types.FrameType | None) -> None:
        if self._busy or name.startswith("__") or id(owner) in self._new:
            return
        key = (id(owner), name)
        if key in self._writes and key not in self._reads:
            self._scratch.add(key)
        else:
            self._reads[key] = owner
            self.follow(value, name, _place(frame))

    def _write(self, owner: object, name: str, frame: types.FrameType) -> None:
        is_tracer = frame.f_globals.get("__name__", "").startswith("torch.fx")
        if not (self._busy or is_tracer or id(owner) in self._new or (id(owner), name) in self._writes):
            self._busy = True
            self._writes[id(owner), name] = (owner, getattr(owner, name, _ABSENT), _place(frame))
            self._busy = False

    def follow(self, value: Any, name: str, place: str | None) -> None:
        """Watch a value that was read: by the user's code at `place`, or else by a library."""
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            self._containers[id(value)] = (value, name)
            if place and id(value) not in self._copies:
                self._copies[id(value)] = (dict(value) if isinstance(value, dict) else list(value), place)
        elif place and issubclass(kind, _GENERATORS):
            raise _refusal(place, f"draws from {name}, and not from torch")
        elif kind in (types.MethodType, types.FunctionType):
            self._follow_function(getattr(value, "__func__", value))
        elif is_users(kind.__module__) and not issubclass(kind, (Tensor, type, *self._classes)):
            with contextlib.suppress(TypeError):  # A class from a compiled extension cannot be watched.
                self._watch(kind)

    def _follow_function(self, function: Any) -> None:
        if inspect.isfunction(function) and is_users(function.__module__) and function not in self._functions:
            self._functions.add(function)
            code, found = function.__code__, inspect.getclosurevars(function)
            for name, value in {**found.globals, **found.nonlocals}.items():
                self.follow(value, name, f"{code.co_filename}, in {code.co_name},")

    def _undo(self) -> list[ConfigError]:
        kept = []
        for (_, name), (owner, before, place) in self._writes.items():
            if getattr(owner, name, _ABSENT) is not before:
                if before is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, before)
                if place and (id(owner), name) not in self._scratch:
                    kept.append(_refusal(place, f"assigns to {name}"))
        for key, (before, place) in self._copies.items():
            value, name = self._containers[key]
            if len(value) != len(before) or not all(map(operator.is_, _held(value), _held(before))):
                value.clear()
                (value.update if isinstance(value, (dict, set)) else value.extend)(before)
                kept.append(_refusal(place, f"changes {name}"))
        return kept

    def guard(self) -> "Guard":
        """A guard of the values that were read, as they are now."""
        reads = [(owner, name) for (_, name), owner in self._reads.items()]
        return Guard(reads, list(self._containers.values()))


class Guard:
    """Tells whether the Python values that a trace read are still what they were.

    Attributes:
        tensors: The tensors among them.
    """

    def __init__(self, reads: list[tuple[object, str]], containers: list[tuple[Any, str]]) -> None:
        # Looking in a dictionary is ten times as fast as asking a module for its child.
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._computed: list[tuple[object, str, object]] = []
        for owner, name in reads:
            own = getattr(owner, "__dict__", {})
            tables = (own, *(own.get(kind, {}) for kind in MODULE_TABLES))
            if (table := next((table for table in tables if name in table), None)) is None:
                if isinstance(value := getattr(owner, name, _ABSENT), _PLAIN):
                    self._computed.append((owner, name, value))
            # Torch's own dictionaries are never replaced.
            elif not (name.startswith("_") and isinstance(table[name], dict)):
                self._tables.append(table)
                self._keys.append(name)
        self._values = list(map(dict.get, self._tables, self._keys))
        self._snapshot = Snapshot(container for container, _ in containers)
        self._each = [(Snapshot([container]), name) for container, name in containers]
        held = (item for container, _ in containers for item in _held(container))
        self.tensors = list({id(v): v for v in (*self._values, *held) if isinstance(v, Tensor)}.values())

    def changed(self) -> str | None:
        """The name of a value that has changed, if any has."""
        now = list(map(dict.get, self._tables, self._keys))
        if not all(map(operator.is_, now, self._values)):
            for name, new, old in zip(self._keys, now, self._values, strict=True):
                if new is not old and not (isinstance(old, _PLAIN) and type(new) is type(old) and new == old):
                    return name
        for owner, name, old in self._computed:
            if not (isinstance(new := getattr(owner, name, _ABSENT), _PLAIN) and new == old):
                return name
        if not self._snapshot.holds():
            return next(name for snapshot, name in self._each if not snapshot.holds())
        return None
