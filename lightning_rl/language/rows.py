"""The user's prompts and conversations: rows in memory, or a JSONL, CSV or Parquet file of them."""

import csv
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lightning_rl.errors import ConfigError, require, suggestion

Messages: TypeAlias = list[dict[str, Any]]


class Row(NamedTuple):
    """A row's values, and what errors call it."""

    values: dict[str, Any]
    place: str

    def get(self, key: str) -> Any:
        """A value that it must have."""
        if self.values.get(key) is None:
            keys = [str(name) for name in self.values if name != key]
            raise ConfigError(f"{self.place} has no {key}, only {', '.join(keys)}.{suggestion(key, keys)}")
        return self.values[key]


def read_rows(argument: str, source: Any) -> list[Row]:
    """The rows of a file, a DataFrame or an iterable, in which a bare string stands for a prompt."""
    if isinstance(source, (str, os.PathLike)):
        if not os.path.isfile(source):
            raise ConfigError(f"{argument}: there is no file {source}.")
        rows = _read_file(argument, os.fspath(source), os.stat(source)[1:2], os.stat(source).st_mtime_ns)
    elif isinstance(source, Iterable) and not isinstance(source, (Mapping, Iterator)):
        items = source.to_dict("records") if hasattr(source, "iloc") else source  # type: ignore[attr-defined]
        rows = [_row(item, f"{argument}[{index}]") for index, item in enumerate(items)]
    else:
        raise ConfigError(f"{argument} must be a list of rows or a file, got a {type(source).__name__}.")
    if not rows:
        raise ConfigError(f"{argument} has no rows.")
    return rows


def _row(item: object, place: str) -> Row:
    if not isinstance(item, (str, Mapping)):
        raise ConfigError(f"{place} must be a mapping such as {{prompt: ...}}, got {shown(item)}.")
    return Row({"prompt": item} if isinstance(item, str) else dict(item), place)


@functools.lru_cache(8)  # Every env asks for the same file. `version` tells when it has changed.
def _read_file(argument: str, path: str, *version: object) -> list[Row]:
    reader = {".jsonl": _jsonl, ".csv": _csv, ".parquet": _parquet}.get(os.path.splitext(path)[1].lower())
    if reader is None:
        raise ConfigError(f"{argument}: {path} is no .jsonl, .csv or .parquet file.")
    try:
        return list(reader(path))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{argument}: {path} is not UTF-8 text. Save it as that.") from error
    except ConfigError:
        raise
    except (OSError, ValueError, csv.Error) as error:
        raise ConfigError(f"{argument}: cannot read {path}: {error}") from error


def _jsonl(path: str) -> Iterator[Row]:
    with open(path, encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield _row(json.loads(line), f"{path}, line {number}")
            except json.JSONDecodeError as error:
                raise ConfigError(f"{path}, line {number} is no JSON: {error.msg}.") from error


def _csv(path: str) -> Iterator[Row]:
    with open(path, encoding="utf-8-sig") as file:
        first = next(filter(str.strip, file), "")
        file.seek(0)
        reader = csv.reader(file, delimiter=max(",;\t", key=first.count), strict=True)
        records = (cells for cells in reader if any(map(str.strip, cells)))
        header = [name.strip() for name in next(records, [])]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise ConfigError(f"{path} has two columns called {twice[0]}.")
        for cells in records:
            place = f"{path}, line {reader.line_num}"
            if len(cells) != len(header):
                raise ConfigError(
                    f"{place} has {len(cells)} cells, and the header has {len(header)}. Put text that holds "
                    "the separator in double quotes."
                )
            yield Row(dict(zip(header, cells, strict=True)), place)


def _parquet(path: str) -> Iterator[Row]:
    table = require("pyarrow.parquet", "tables", "A Parquet file").read_table(path)
    return (Row(values, f"{path}, row {index}") for index, values in enumerate(table.to_pylist()))


def as_messages(value: object, what: str) -> Messages:
    """Chat messages. A string is one from the user."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if isinstance(value, np.ndarray):  # pandas reads a Parquet file's lists as these.
        value = value.tolist()
    if isinstance(value, (list, tuple)) and value and all(map(_is_message, value)):
        return [dict(message) for message in value]
    raise ConfigError(
        f"{what} must be a string, or a list of messages that each have a role and a content; got "
        f"{shown(value)}."
    )


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def shown(value: object) -> str:
    """The start of a value, on one line."""
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:100]}..."
