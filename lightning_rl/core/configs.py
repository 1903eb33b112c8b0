"""Reading YAML as people write it, within limits, and writing it so that it reads back the same."""

import contextlib
import math
import re
from typing import Any

import fsspec
import yaml

from lightning_rl.errors import ConfigError

MAX_BYTES = 256_000
MAX_DEPTH = 32
MAX_VALUES = 20_000


class _Loader(yaml.SafeLoader):
    """Also reads `3e-4` as a float and `1e6` as an int, keeps dates as text, and has limits."""

    _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_document(self) -> yaml.Node | None:
        # Aliases let a few lines stand for billions of values, or contain themselves.
        document = super().compose_document()
        nodes = [document]
        for node in nodes:
            if isinstance(node, yaml.MappingNode):
                keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
                if len(set(keys)) < len(keys):
                    twice = next(key for key in keys if keys.count(key) > 1)
                    raise yaml.YAMLError(f"the key {twice} is given twice")
                nodes += [value for _, value in node.value]
            elif isinstance(node, yaml.SequenceNode):
                nodes += node.value
            if len(nodes) > MAX_VALUES:
                raise yaml.YAMLError(f"it expands to more than {MAX_VALUES:,} values")
        return document


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _float(loader: _Loader, node: yaml.ScalarNode) -> float | str:
    if ":" in node.value:
        return node.value
    value = loader.construct_yaml_float(node)
    # From 1e16 on, Python itself writes a float with an exponent.
    return int(value) if "e" in node.value.lower() and value.is_integer() and abs(value) < 1e16 else value


def _int(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    # YAML 1.1 would read the code 010 as 8, and the time 12:30 as 750.
    return node.value if re.search(r"^[-+]?0\d|:", node.value) else loader.construct_yaml_int(node)


def _tuple(loader: _Loader, node: yaml.SequenceNode) -> tuple[Any, ...]:
    return tuple(loader.construct_sequence(node, deep=True))


_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+.0123456789"))
_Loader.add_constructor(f"{_TAG}float", _float)
_Loader.add_constructor(f"{_TAG}int", _int)
for _name in ("timestamp", "value"):
    _Loader.add_constructor(_TAG + _name, lambda _, node: node.value)
_Loader.add_constructor(f"{_TAG}python/tuple", _tuple)
_Dumper.add_representer(tuple, lambda dumper, items: dumper.represent_sequence(f"{_TAG}python/tuple", items))


def parse(text: str | bytes) -> Any:
    """The value of a YAML document."""
    return yaml.load(text, _Loader)


def parse_option(text: str) -> Any:
    """The value of an option on the command line: YAML, except that plain text stays as it was typed."""
    with contextlib.suppress(yaml.YAMLError):
        value = parse(text)
        if not isinstance(value, str | None) or text.lower() in ("null", "~") or text.startswith(("'", '"')):
            return value
    return text


def dump(value: object, *, line: bool = False) -> str:
    """Plain data as YAML that `parse` turns into the same. With `line`, it has the form of an option."""
    options: dict[str, Any] = {"default_flow_style": True, "width": math.inf} if line else {}
    text = yaml.dump(value, Dumper=_Dumper, sort_keys=False, **options)
    return text.removesuffix("...\n").strip() if line else text


def read(path: str) -> dict[str, Any]:
    """The mapping in a config file, given by path or fsspec URL."""
    fs, inner = fsspec.url_to_fs(path)
    try:
        with fs.open(inner, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise yaml.YAMLError(f"it is larger than {MAX_BYTES:,} bytes")
        config = parse(content)
    except OSError as error:
        raise ConfigError(f"config {path}: {error.strerror or 'cannot be read'}.") from error
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"config {path}: it is not UTF-8 text ({error.reason}).") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise ConfigError(f"config {path}, line {line}: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"config {path}: {error}.") from error
    if not isinstance(config, dict):
        raise ConfigError(f"config {path} must be a mapping, with keys such as model and data.")
    return config
