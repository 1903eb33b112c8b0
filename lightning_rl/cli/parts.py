"""The `model` and `data` halves of a command, built up option by option."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from lightning_rl.checkpoint.arguments import KINDS, parameters
from lightning_rl.core import configs, credentials, names
from lightning_rl.errors import ConfigError, suggestion
from lightning_rl.module import RLModule

#: The arguments whose keys are the user's own words, so that none of them means anything to us.
_VERBATIM = ("env_kwargs", "columns", "info_metrics")


@dataclasses.dataclass
class Part:
    """The class and arguments of `model` or `data`, as far as they are known.

    Attributes:
        base: The class that the user's must be, or be a subclass of.
        fixed: Whether the parser knows only `base` itself, and so takes its arguments without a class.
        arguments: In the form of `names.describe`.
        withheld: Arguments from a checkpoint that the parser must not see, since it would import for them.
    """

    name: str
    base: type[names.RecordsArguments]
    fixed: bool = False
    class_path: str | None = None
    arguments: dict[Any, Any] = dataclasses.field(default_factory=dict)
    withheld: dict[str, Any] = dataclasses.field(default_factory=dict)

    def set(self, path: list[str], value: Any, *, merge: bool) -> None:
        """Apply one option, given by its dotted path. With `merge`, a mapping adds to an earlier one."""
        if path[:1] == ["init_args"]:
            path = path[1:]
        if not path and isinstance(value, dict):
            for key, item in value.items():
                self.set(str(key).split("."), item, merge=merge)
            return
        if path in ([], ["class_path"]):
            self.class_path = str(value)
            return
        verbatim, level = path[0] in _VERBATIM, self.arguments
        *outer, last = path if verbatim else [key for key in path if key != "init_args"]
        for key in map(_key, outer):
            level[key] = _as_mapping(level.get(key), verbatim)
            level = level[key]
        value = names.describe(value)
        if last.endswith("+"):
            before = level.get(key := _key(last[:-1])) or ()
            level[key] = [*before, *(value if isinstance(value, list) else [value])]
        else:
            key = _key(last)
            level[key] = _merged(level.get(key), value, verbatim) if merge else value

    def resolve(self) -> type[names.RecordsArguments]:
        """The class."""
        base = self.base
        if self.class_path is None and base is RLModule:
            raise ConfigError("--model is required, unless --config or --ckpt_path gives it.")
        if self.class_path is None or (self.fixed and self.class_path.rpartition(".")[2] == base.__name__):
            return base
        if self.fixed:
            raise ConfigError(
                f"--{self.name}: this command runs only {base.__name__}, not {self.class_path}."
            )
        found = names.resolve(f"--{self.name}", self.class_path, base)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise ConfigError(f"--{self.name}: {self.class_path} is no subclass of {base.__name__}.")
        return found

    def inherit(self, saved: dict[str, Any], typed: "Part") -> None:
        """Start from a checkpoint's arguments."""
        known = parameters((typed if typed.class_path else self).resolve())
        for name, value in saved.items():
            # Roles, like devices, belong to a machine. A file opens no other checkpoint.
            if name in ("roles", "init_from") or name not in known:
                continue
            _, is_ours = known[name]
            # The parser imports names for arguments whose type asks for it. Ours never do.
            risky = any("." in text for text in names.strings(value)) or "unstored" in repr(value)
            # It would also read a text such as "[a.B]" as a list, whose items no check has seen.
            is_yaml = isinstance(value, str) and isinstance(configs.parse_option(value), (list, dict))
            if (is_ours or not risky) and not is_yaml:
                self.arguments[name] = _flattened(value) if is_ours and name == "wrappers" else value
            elif name not in typed.arguments:
                self.withheld[name] = value

    def strings(self) -> Iterator[str]:
        """Every string among the arguments, as often as it occurs."""
        return names.strings([self.arguments, self.withheld])

    def written(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The parser's arguments, without the defaults that it has filled in."""
        cls = self.resolve()
        return {k: v for k, v in arguments.items() if k in self.arguments or not names.is_default(cls, k, v)}

    def tells_defaults_apart(self) -> bool:
        """Whether an agent may act otherwise if its defaults are written out, as they then count as set."""
        optimizer = _flattened(self.arguments.get("optimizer"))
        is_ours = self.resolve().__module__.startswith("lightning_rl.")
        has_rate = isinstance(optimizer, dict) and "lr" in optimizer
        return self.name == "model" and (not is_ours or has_rate or bool(self.arguments.get("init_from")))

    def to_config(self) -> dict[str, Any]:
        """Check the arguments' names, and give the part as a config holds it."""
        cls, arguments = self.resolve(), {}
        known = parameters(cls)
        for name, value in self.arguments.items():
            if name not in known:
                hint = suggestion(str(name), known)
                raise ConfigError(f"{cls.__name__} has no option {self.name}.{name}.{hint}")
            _, is_ours = known[name]
            if not is_ours or name == "roles":  # The parser builds these from their types.
                arguments[name] = names.plain(value)
            elif names.is_unstored(value):
                # This raises an error that asks for it by name, where the parser would refuse its type.
                names.revive(f"--{self.name}.{name}", value, ())
            else:
                arguments[name] = value if name in _VERBATIM else _flattened(value)
        if self.fixed:  # A link may give what is required.
            return arguments
        for name, (required, _) in known.items():
            if required and name not in arguments:
                raise ConfigError(f"--{self.name}.{name} is required.")
        return {"class_path": names.dotted(cls), "init_args": arguments}

    def revived(self, parsed: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments, from the parser's, with their objects and credentials."""
        described = {name for name, (_, is_ours) in parameters(self.resolve()).items() if is_ours}
        arguments = {}
        for name, value in (self.written(parsed) | self.withheld).items():
            if name in described or name in self.withheld:
                arguments[name] = names.revive(f"--{self.name}.{name}", value, KINDS)
            else:
                arguments[name] = credentials.reveal(value, f"--{self.name}.{name}")
        return arguments


def _key(word: str) -> int | str:
    """A part of a dotted path. As in YAML, `3` is a number and `"3"` is text."""
    key = configs.parse_option(word)
    return key if type(key) in (int, str) else word


def _as_mapping(value: Any, verbatim: bool) -> dict[Any, Any]:
    """A copy of a value to which keys are to be added. A class's name keeps its place."""
    if isinstance(value, dict):
        return {} if names.is_unstored(value) else dict(value)
    return {"class": value} if isinstance(value, str) and not verbatim else {}


def _merged(old: Any, new: Any, verbatim: bool) -> Any:
    """`new` on top of `old`, key by key. An empty mapping, or one that names another class, replaces it."""
    if not (isinstance(new, dict) and new):
        return new
    old = _as_mapping(old, verbatim)
    if not verbatim and _class_of(new) not in (None, _class_of(old)):
        return new
    return old | {key: _merged(old.get(key), item, verbatim) for key, item in new.items()}


def _class_of(component: dict[Any, Any]) -> str | None:
    return component.get("class", component.get("class_path"))


def _flattened(value: Any) -> Any:
    """Lightning's `class_path` and `init_args` as our `{class: ...}`, which the parser leaves alone."""
    if isinstance(value, (list, tuple)):
        return type(value)(map(_flattened, value))
    if not isinstance(value, dict):
        return value
    value = {"class" if key == "class_path" else key: _flattened(item) for key, item in value.items()}
    arguments = value.pop("init_args", None) if "class" in value else None
    return {key: value[key] for key in value.keys() & {"class"}} | (arguments or {}) | value
