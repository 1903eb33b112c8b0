"""A Parquet file, or a folder of them, as one table of which only some rows are in memory at a time."""

import bisect
import contextlib
import functools
import itertools
import math
import os
import pathlib
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import fsspec
import numpy as np

from lightning_rl.datasets.files import reading
from lightning_rl.errors import ConfigError, require

#: A table or a column of pyarrow's, which is optional.
Arrow: TypeAlias = Any

_BATCH_BYTES = 4 << 20
#: Without a buffer, pyarrow loads the whole of a row group's column.
_BUFFER_BYTES = 1 << 16
_SHARD = re.compile(r"(.*-)(\d{5})-of-(\d{5})")


def parquet_files(folder: str) -> list[str]:
    """Those within a folder, by name and with 2 before 10. A name that starts with _ or a dot is none."""
    fs, root = fsspec.url_to_fs(folder)
    paths = _within(fs, root, [pathlib.Path(root).resolve()])
    found = [path for path in paths if path.lower().endswith(".parquet")]
    return sorted(found, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path))


def _within(fs: fsspec.AbstractFileSystem, root: str, entered: list[pathlib.Path]) -> Iterator[str]:
    """The files that are not hidden. Unlike `find`, it follows a link to a folder that it has not entered."""
    for path in fs.find(root):
        if re.search(r"(^|/)[_.]", name := path.removeprefix(root).lstrip("/")):
            continue
        if not os.path.isdir(path):
            yield name
            continue
        target = pathlib.Path(path).resolve()
        if not (entered[0].is_relative_to(target) or any(map(target.is_relative_to, entered))):
            entered.append(target)
            yield from (f"{name}/{inner}" for inner in _within(fs, path, entered))


class Parquet:
    """The rows of the files, end to end. A folder called `name=value` gives its files a column of text.

    Attributes:
        names: The columns.
        texts: Those that hold text.
        rows: The number of rows.
    """

    def __init__(self, path: str) -> None:
        self._arrow, self._parquet, self._compute = (
            require(f"pyarrow{part}", "tables", "A Parquet file") for part in ("", ".parquet", ".compute")
        )
        self._path, self._is_folder = path, fsspec.url_to_fs(path)[0].isdir(os.path.expanduser(path))
        within = parquet_files(path) if self._is_folder else []
        if self._is_folder:
            _check_shards(path, within)
        self._files = {f"{path.rstrip('/')}/{name}": _partition(name) for name in within} or {path: {}}
        self._starts, self._shape = [0], functools.cache(self._first_shape)
        self.names: list[str] = []
        self.texts: set[str] = set()
        self._lists: set[str] = set()
        for file, constants in self._files.items():
            with self._open(file) as parquet:
                schema = parquet.schema_arrow
                self._starts.append(self._starts[-1] + parquet.metadata.num_rows)
            names = [*schema.names, *(name for name in constants if name not in schema.names)]
            self.names = self.names or names
            if odd := {*names} ^ {*self.names}:
                raise ConfigError(
                    f"dataset: only one of {next(iter(self._files))} and {file} has the column {min(odd)}. "
                    "A folder's files must have the same columns."
                )
            self.texts |= constants.keys() - {*schema.names}
            for field in schema:
                kind = self._plain(self._arrow.nulls(0, field.type)).type
                if "string" in str(kind).partition("<")[0]:
                    self.texts.add(field.name)
                elif hasattr(kind, "value_type"):
                    self._lists.add(field.name)
        self.rows = self._starts[-1]

    def row(self, position: int) -> str:
        """What the user calls a row."""
        number = bisect.bisect_right(self._starts, position) - 1
        file = f" of {[*self._files][number]}" if self._is_folder else ""
        return f"row {position - self._starts[number]} (counting from 0){file}"

    @contextlib.contextmanager
    def _open(self, file: str) -> Iterator[Any]:
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        fs, inner = fsspec.url_to_fs(file)
        with reading(file, self._arrow.ArrowException), fs.open(inner, "rb") as stream:
            yield self._parquet.ParquetFile(stream, **options)

    def _batches(self, keys: Sequence[str], size: int) -> Iterator[Arrow]:
        for (file, constants), edges in zip(
            self._files.items(), itertools.pairwise(self._starts), strict=True
        ):
            left = edges[1] - edges[0]
            with self._open(file) as parquet:
                own = [key for key in keys if key in parquet.schema_arrow.names]
                for batch in parquet.iter_batches(size, columns=own, use_threads=False):
                    if (left := left - len(batch)) < 0:
                        break
                    columns = {key: self._plain(batch[key]) for key in own}
                    for key in (key for key in keys if key not in own):
                        columns[key] = self._arrow.repeat(constants[key], len(batch))
                    yield self._arrow.table(columns).select(keys)
            if left:
                raise ConfigError(f"dataset: {file} is damaged, or has changed while it was being read.")

    def _plain(self, array: Arrow) -> Arrow:
        """Without the encodings that one file may use and another not."""
        array, types = getattr(array, "storage", array), self._arrow.types
        if types.is_dictionary(array.type):
            array = array.dictionary_decode()
        return array.cast("float64", safe=False) if types.is_decimal(array.type) else array

    def slices(self, keys: Sequence[str], edges: Sequence[int]) -> Iterator[Arrow]:
        """These columns of the rows between each two `edges`, of which the first is 0."""
        batches = self._batches(keys, max(_BATCH_BYTES // self.row_bytes(keys), 1))
        rest = self._arrow.table({key: [] for key in keys})
        for start, stop in itertools.pairwise(edges):
            parts, held = [rest], len(rest)
            while held < stop - start:
                parts.append(next(batches))
                held += len(parts[-1])
            with reading(self._path, self._arrow.ArrowException):
                rest = self._arrow.concat_tables(parts, promote_options="permissive")
            yield rest.slice(0, stop - start)
            rest = rest.slice(stop - start)

    def row_bytes(self, keys: Sequence[str]) -> int:
        """About what a row of these columns takes in memory. It does not depend on how it was written."""
        return 4 * sum(math.prod(self._shape(key)) for key in keys)

    def _first_shape(self, key: str) -> tuple[int, ...]:
        """That of the column's first list which is not empty."""
        if key not in self._lists:
            return ()
        for batch in self._batches([key], 16):
            if first := next(filter(None, (cell.as_py() for cell in batch[key])), None):
                return np.array(first, object).shape
        return ()

    def cells(self, rows: Arrow, key: str, first: int, *, as_text: bool) -> Any:
        """A column of the slice that starts at `first`, as a Series, or as `[rows, ...]` if of lists."""
        column = rows[key]
        if self._arrow.types.is_struct(column.type):
            raise ConfigError(f"columns: {key} of {self._path} has fields. Give each a column of its own.")
        if not (shape := self._shape(key)):
            if key in self._lists:  # All are empty.
                return np.full(len(column), np.nan)
            return column.to_pandas(integer_object_nulls=as_text)
        if column.null_count == len(column):
            return np.full((len(column), *shape), np.nan)
        filled = np.flatnonzero(self._lengths(column))
        for depth, size in enumerate(shape):
            lengths = self._lengths(column) if depth else self._lengths(column)[filled]
            if (odd := np.flatnonzero(lengths != size)).size:
                row = self.row(first + int(filled[odd[0] // math.prod(shape[:depth])]))
                problem = f"it has a list of {lengths[odd[0]]} values, and the first such list has {size}."
                raise ConfigError(f"{self._path}, {row}, column {key}: {problem}")
            column = self._compute.list_flatten(column)
        values = column.to_numpy().reshape(-1, *shape)
        if len(filled) == len(rows):
            return values
        padded = np.full((len(rows), *shape), np.nan, np.result_type(values.dtype, np.float32))
        padded[filled] = values
        return padded

    def _lengths(self, lists: Arrow) -> np.ndarray:
        return self._compute.list_value_length(lists).fill_null(0).to_numpy()


def _partition(path: str) -> dict[str, str]:
    """The columns that the folders of a path stand for."""
    pairs = (map(urllib.parse.unquote, part.split("=", 1)) for part in path.split("/")[:-1] if "=" in part)
    return {name: value.replace("__HIVE_DEFAULT_PARTITION__", "") for name, value in pairs}


def _check_shards(folder: str, files: Sequence[str]) -> None:
    """Names such as train-00001-of-00004 tell of a missing file, and of one from another split."""
    if not files:
        raise ConfigError(f"dataset: the folder {folder} has no .parquet file.")
    if shards := [found for found in map(_SHARD.match, files) if found]:
        stem, _, count = shards[0].groups()
        start = int(any(found[2] == count for found in shards))
        expected = {f"{stem}{number:05}-of-{count}" for number in range(start, start + int(count))}
        if missing := expected - (present := {found[0] for found in shards}):
            raise ConfigError(f"dataset: {folder} lacks the file {min(missing)}.parquet.")
        if others := present - expected:
            raise ConfigError(
                f"dataset: {folder} has both {shards[0][0]} and {min(others)}, which are parts of different "
                "tables. Give each a folder of its own."
            )
