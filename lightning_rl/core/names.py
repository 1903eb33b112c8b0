"""Classes and functions as plain data, and back, without running what a file names.

A name may come from a checkpoint, so `resolve` trusts none. It imports only from the libraries
that we stand on, and returns only classes of the kind that the caller expects. Exempt from both
rules are the modules given to `allow_module`, and the names given to `allow_only`.
"""

import dataclasses
import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import numpy as np

import lightning_rl
from lightning_rl.core import credentials
from lightning_rl.errors import ConfigError, suggestion

#: Where a bare name such as `Tanh` is looked for. These and their submodules may be imported.
LIBRARIES = ("lightning_rl", "torch.nn", "torch.optim", "gymnasium.wrappers", "gymnasium.envs")

_modules: set[str] = set()
_typed: set[str] = set()
#: Marks a user's own mapping whose keys would make it look like a described object.
_LITERAL = "__literal__"


class PythonObject(Protocol):
    """A class, function or `functools.partial`. Only Python code can pass one."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


Component: TypeAlias = dict | str | PythonObject
"""A class or function, its dotted name, or `{class: name, argument: value, ...}`."""
Kinds: TypeAlias = type | tuple[type, ...]
Part = TypeVar("Part")


class Storable:
    """Marks a class that a checkpoint may name and build."""


def allow_module(module: str) -> None:
    """Import a module that the user trusts. Any of its classes and functions may then be named."""
    _modules.add(module)
    load_module("--import", module, named=True)


def allow_only(typed: Iterable[str]) -> None:
    """These names come from the user and from no file, so they may be imported and called."""
    _typed.clear()
    _typed.update(typed)


def allowed_modules(*classes: type) -> list[str]:
    """The user's own modules that are allowed, or that hold an allowed name or one of `classes`."""
    holding = {name.rpartition(":")[0] or name.rpartition(".")[0] for name in _typed}
    holding |= {cls.__module__ for cls in classes} - {"__main__"}
    return sorted(m for m in {*_modules, *holding} if m in sys.modules and not _is_library(m))


def _is_library(module: str) -> bool:
    return any(f"{module}.".startswith(f"{library}.") for library in LIBRARIES)


def is_allowed(name: str) -> bool:
    """Whether the user has named this."""
    return name in _typed


def load_module(argument: str, module: str, *, named: bool = False) -> ModuleType:
    """Return a module that is imported already, is one of `LIBRARIES`, or was named by the user."""
    if module in sys.modules:
        return sys.modules[module]
    if not (named or (_is_library(module) and "__" not in module)):
        raise ConfigError(
            f"{argument} names the module {module}, which is not imported. If you trust it, "
            f"import it first (command line: --import {module})."
        )
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"{argument}: cannot import {module} ({error}).") from error


def resolve(argument: str, name: str, kinds: Kinds) -> Any:
    """Find the class of one of `kinds`, or the allowed function, that `name` stands for."""
    if in_file := re.fullmatch(r"([\w./]+?)(?:\.py)?::?(\w+)", name):
        meant = ".".join([*re.findall(r"\w+", in_file[1]), in_file[2]])
        raise ConfigError(f"{argument}: {name} is no dotted name. Did you mean {meant}?")
    if "/" in name:
        raise ConfigError(
            f"{argument}: {name} is no class or function. Give it to the class that loads it, as in "
            f"{{class: ..., name: {name}}}."
        )
    path, _, attribute = name.rpartition(".")
    named = bool(path) and (name in _typed or path in _modules)
    known: list[str] = []
    misplaced = None
    for candidate in [path] if path else LIBRARIES:
        module = load_module(argument, candidate, named=named)
        found = getattr(module, attribute, None)
        if (isinstance(found, type) and issubclass(found, kinds)) or (named and callable(found)):
            return found
        if inspect.ismodule(found) and path:
            raise ConfigError(f"{argument}: {name} is a module. Name a class or function in it.")
        if path and found is not None:
            raise ConfigError(
                f"{argument}: {name} is not a class of the kind expected here, so its name is not "
                f"enough. Pass the object itself (command line: --import {path})."
            )
        if isinstance(found, type):
            misplaced = f"{argument}: {name} is a kind of {found.__mro__[1].__name__}, and does not go here."
        known += dir(module)
    raise ConfigError(misplaced or f"{argument}: there is no {name}.{suggestion(attribute, known)}")


def resolve_component(argument: str, component: Component, kinds: Kinds) -> Callable[..., Any]:
    """Turn a `Component` into something to call, with its arguments bound.

    Args:
        argument: The constructor argument that it came by, for errors.
        component: A class or function, its name, or `{class: name, argument: value}`.
        kinds: The base classes that a name may stand for.
    """
    if isinstance(component, str):
        return resolve(argument, component, kinds)
    if callable(component):
        return component
    if isinstance(component, Mapping) and "class" in component:
        found, arguments = resolve_component(argument, component["class"], kinds), _arguments(component)
        try:
            inspect.signature(found).bind_partial(**arguments)
        except TypeError as error:
            raise ConfigError(f"{argument}: {component['class']} {error}.") from error
        return functools.partial(found, **arguments)
    raise ConfigError(
        f"{argument} must be a class or function, its name, or a mapping such as "
        f"{{class: name, argument: value}}; got {component!r}."
    )


def _arguments(component: Mapping[str, Any]) -> dict[str, Any]:
    # Both keys are Python keywords, so no argument can have their names.
    return {key: value for key, value in component.items() if key not in ("class", "as")}


def instance(argument: str, component: Component, kinds: Kinds) -> Callable[..., Any]:
    """Like `resolve_component`, but a class is instantiated: for steps, schedules and extensions."""
    made = resolve_component(argument, component, kinds)
    is_class = isinstance(getattr(made, "func", made), type)
    return made() if is_class else made


def part(argument: str, component: Component | Part, kind: type[Part]) -> Part:
    """`instance`, for an argument that takes an object of one class."""
    made = component if isinstance(component, kind) else instance(argument, cast(Component, component), kind)
    if not isinstance(made, kind):
        raise ConfigError(f"{argument} must be a lightning_rl.{kind.__name__}, got a {type(made).__name__}.")
    return made


def dotted(thing: Any) -> str:
    """The importable name of a class or function; for one of our public ones, its public name."""
    module, name = thing.__module__, thing.__qualname__
    is_public = module.startswith("lightning_rl.") and getattr(lightning_rl, name, None) is thing
    return f"{'lightning_rl' if is_public else module}.{name}"


def is_list(value: object) -> bool:
    """Whether this is a sequence of values, such as a list, a tuple or Hydra's `ListConfig`."""
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def describe(value: Any) -> Any:
    """An argument as plain data. What has no plain form becomes `{"unstored": description}`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        keys = describe(list(value))
        if any(isinstance(key, dict) for key in keys) or isinstance(keys, dict):
            return {"unstored": "a mapping whose keys are objects"}
        described = dict(zip(keys, map(describe, value.values()), strict=True))
        return described | ({_LITERAL: True} if _is_object(described) or is_unstored(described) else {})
    if is_list(value):
        items = (tuple if isinstance(value, tuple) else list)(map(describe, value))
        return next(filter(is_unstored, items), items)
    named, arguments, form = value, {}, "factory"
    if isinstance(value, functools.partial) and not value.args:
        named, arguments = value.func, value.keywords
    elif dataclasses.is_dataclass(value) and isinstance(value, Storable):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        named, arguments, form = type(value), {f: getattr(value, f) for f in fields}, "instance"
    elif (
        isinstance(value, RecordsArguments) and isinstance(value, Storable) and "<" not in dotted(type(value))
    ):
        return {"class": dotted(type(value)), "as": "instance", **value.arguments}
    if (inspect.isclass(named) or inspect.isfunction(named)) and "<" not in named.__qualname__:
        return {"class": dotted(named), "as": form, **{k: describe(v) for k, v in arguments.items()}}
    return {"unstored": getattr(named, "__qualname__", type(named).__name__)}


def _is_object(value: object) -> bool:
    return isinstance(value, dict) and value.keys() >= {"class", "as"} and _LITERAL not in value


def is_unstored(value: object) -> bool:
    """Whether this is what `describe` gives for a value that has no plain form."""
    return isinstance(value, dict) and value.keys() == {"unstored"}


def plain(value: Any, *, tuples: bool = False) -> Any:
    """A described value as a person would write it. Tuples become lists, unless `tuples` is set."""
    if isinstance(value, dict):
        return {key: plain(item, tuples=tuples) for key, item in value.items() if key != _LITERAL}
    if isinstance(value, (list, tuple)):
        return (type(value) if tuples else list)(plain(item, tuples=tuples) for item in value)
    return value


def revive(argument: str, value: Any, kinds: Kinds) -> Any:
    """Undo `describe`."""
    if isinstance(value, (list, tuple)):
        return type(value)(revive(argument, item, kinds) for item in value)
    if not isinstance(value, dict):
        return credentials.reveal(value, argument)
    if is_unstored(value):
        raise ConfigError(
            f"{argument} was {value['unstored']}, which a checkpoint cannot store. Pass it again."
        )
    if not _is_object(value):
        return {k: revive(f"{argument}.{k}", item, kinds) for k, item in value.items() if k != _LITERAL}
    found = resolve(argument, value["class"], Storable if value["as"] == "instance" else kinds)
    arguments = {key: revive(argument, item, kinds) for key, item in _arguments(value).items()}
    if value["as"] == "instance":
        return found(**arguments)
    return functools.partial(found, **arguments) if arguments else found


def strings(value: object) -> Iterator[str]:
    """Every string value within nested plain data."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


class RecordsArguments:
    """Keeps, as plain data, the arguments of the outermost constructor call.

    A subclass thus reloads from a checkpoint without a line of its own.
    """

    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        positional = _positional_names(cls) if args else []
        given = dict(zip(positional, args, strict=False)) | kwargs
        arguments = {name: describe(value) for name, value in given.items()}
        if len(args) > len(positional):
            arguments["args"] = {"unstored": "given by position"}
        object.__setattr__(self, "arguments", arguments)
        return self

    def sets(self, name: str) -> bool:
        """Whether the outermost constructor was given this argument, even at its default value."""
        return name in self.arguments


def _constructors(cls: type) -> Iterator[inspect.Signature]:
    """The signatures of `__init__` in a class and its bases, the outermost first."""
    return (inspect.signature(vars(base)["__init__"]) for base in cls.__mro__ if "__init__" in vars(base))


def _positional_names(cls: type) -> list[str]:
    """The names of the arguments that go by position. Any `*args` are taken to be passed on to a base."""
    found: list[str] = []
    for signature in _constructors(cls):
        own = list(signature.parameters.values())[1:]
        found += [p.name for p in own if p.kind < p.VAR_POSITIONAL and p.name not in found]
        if all(p.kind is not p.VAR_POSITIONAL for p in own):
            break
    return found


def all_arguments(thing: object) -> dict[str, Any]:
    """While `thing` is being constructed: the arguments of all its constructors, as plain data.

    Defaults are included. Where two constructors have an argument of one name, the inner one's counts.
    """
    found: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame:
        parameters, _, _, values = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and parameters and values.get(parameters[0]) is thing:
            found = {name: values[name] for name in parameters[1:] if name in values} | found
        frame = frame.f_back
    return plain({name: describe(value) for name, value in found.items()})


def is_default(cls: type, name: str, value: Any) -> bool:
    """Whether a value is the default of the outermost constructor that has this argument."""
    defaults = [s.parameters[name].default for s in _constructors(cls) if name in s.parameters]
    return bool(defaults) and plain(describe(value)) == plain(describe(defaults[0]))


def overrides(thing: object, base: type, name: str) -> bool:
    """Whether a subclass or the instance itself has replaced a method of `base`."""
    return getattr(getattr(thing, name), "__func__", None) is not getattr(base, name)
