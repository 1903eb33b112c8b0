"""Where a table's cells come from: a CSV, Parquet or NPZ file, a DataFrame, or a dictionary of arrays."""

import contextlib
import csv
import itertools
import os
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import fsspec
import numpy as np

from lightning_rl.errors import ConfigError, require, suggestion

_BLOCK_ROWS = 200_000
_TITLE_ROWS = 50
_TEXT_FILES = tuple(f"{kind}{packed}" for kind in (".csv", ".tsv", ".txt") for packed in ("", ".gz"))
_FILES = (*_TEXT_FILES, ".parquet", ".npz")


def is_table(dataset: Any) -> bool:
    """Whether a dataset is a table, and not Minari's or an iterable of episodes."""
    if isinstance(dataset, (str, os.PathLike)):
        return os.fspath(dataset).lower().endswith(_FILES) or os.path.isfile(dataset)
    return isinstance(dataset, Mapping) or hasattr(dataset, "iloc")


class Table:
    """Gives columns in blocks of rows, so that a file is never in memory as text.

    Args:
        source: The user's `dataset`.
        expected: Names of columns, by which a text file's header and separator are found.

    Attributes:
        names: Its columns.
        separator: That of a text file.
    """

    def __init__(self, source: Any, expected: Collection[str]) -> None:
        self.pandas: Any = require("pandas", "tables", "A table as dataset")
        is_file = isinstance(source, (str, os.PathLike))
        self._source: Any = os.fspath(source) if is_file else source
        self.title = self._source if is_file else "dataset"
        self._kind = next((end for end in _FILES if is_file and self.title.lower().endswith(end)), None)
        self.separator, self._header = "", 0
        if is_file and self._kind is None:
            raise ConfigError(
                f"dataset: {self.title} is no .csv, .parquet or .npz file. Export it as CSV, or read it "
                "with pandas and pass the DataFrame."
            )
        with self._reading():
            self.names = [str(name).strip() for name in self._columns(expected)]

    def row(self, position: int) -> str:
        """What the user calls a row: its line in a text file, and else its position from 0."""
        return f"row {position + self._header + 1}" if self.separator else f"row {position} (counting from 0)"

    def error(self, position: int, name: str, problem: str) -> ConfigError:
        """An error about one cell."""
        return ConfigError(f"{self.title}, {self.row(position)}, column {name}: {problem}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except FileNotFoundError as error:
            raise ConfigError(f"dataset: there is no file {self.title}.") from error
        except UnicodeDecodeError as error:
            raise ConfigError(f"dataset: {self.title} is not UTF-8 text. Save it as CSV UTF-8.") from error
        except (ValueError, OSError, EOFError, csv.Error, zipfile.BadZipFile) as error:
            cause = " ".join(str(error).removeprefix("Error tokenizing data. C error:").split())
            raise ConfigError(f"dataset: cannot read {self.title}: {cause}") from error

    def _open(self) -> Any:
        if self._kind in _TEXT_FILES:
            return fsspec.open(self._source, "rt", "infer", "utf-8-sig", newline="")
        return fsspec.open(self._source, "rb")

    def _parquet(self, file: Any) -> Any:
        return require("pyarrow.parquet", "tables", "A Parquet file").ParquetFile(file, pre_buffer=False)

    def _columns(self, expected: Collection[str]) -> Sequence[Any]:
        if self._kind is None:
            return list(self._source)
        with self._open() as file:
            if self._kind == ".parquet":
                return self._parquet(file).schema_arrow.names
            if self._kind == ".npz":
                return [name.removesuffix(".npy") for name in zipfile.ZipFile(file).namelist()]
            lines = list(itertools.islice(file, _TITLE_ROWS))
        readings = [
            (number, separator, [cell.strip() for cell in cells])
            for separator in ",;\t|"
            for number, cells in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1)
        ]
        if not readings:
            raise ConfigError(f"dataset: {self.title} is empty.")
        self._header, self.separator, cells = max(
            readings, key=lambda found: (len({*expected} & {*found[2]}), sum(map(bool, found[2])), -found[0])
        )
        return cells

    def blocks(self, wanted: Sequence[str], text: Collection[str]) -> Iterator[dict[str, Any]]:
        """For each run of rows, the `wanted` columns as Series or arrays. Those in `text` stay as written."""
        for name in wanted:
            if self.names.count(name) != 1:
                found = "two columns" if name in self.names else "no column"
                hint = suggestion(name, self.names) or f" It has {', '.join(self.names[:30])}."
                raise ConfigError(
                    f"columns: {self.title} has {found} {name}.{hint * (name not in self.names)}"
                )
        places = {name: self.names.index(name) for name in wanted}
        with self._reading(), contextlib.ExitStack() as stack:
            source = self._source if self._kind is None else stack.enter_context(self._open())
            if self.separator:
                yield from self._text_blocks(source, places, text)
            elif self._kind == ".parquet":
                stored = (file := self._parquet(source)).schema_arrow.names
                for batch in file.iter_batches(_BLOCK_ROWS, columns=[stored[i] for i in places.values()]):
                    yield {name: batch[stored[i]].to_pandas() for name, i in places.items()}
            else:
                arrays = np.load(source, allow_pickle=False) if self._kind else source
                yield from self._slices({name: arrays[list(arrays)[i]] for name, i in places.items()})

    def _slices(self, columns: dict[str, Any]) -> Iterator[dict[str, Any]]:
        columns = {name: c.iloc if hasattr(c, "iloc") else np.atleast_1d(c) for name, c in columns.items()}
        sizes = {name: len(column[:]) for name, column in columns.items()}
        if len({*sizes.values()}) > 1:
            listed = ", ".join(f"{name} has {size}" for name, size in sizes.items())
            raise ConfigError(f"{self.title}: every column needs one value for each row, but {listed}.")
        for start in range(0, max(sizes.values()), _BLOCK_ROWS):
            yield {name: column[start : start + _BLOCK_ROWS] for name, column in columns.items()}

    def _text_blocks(
        self, file: Any, places: dict[str, int], text: Collection[str]
    ) -> Iterator[dict[str, Any]]:
        # One column more than the header has: pandas would drop or shift the cells of a row that is too long.
        surplus = len(self.names)
        options = {
            "sep": self.separator,
            "skiprows": self._header,
            "names": range(surplus + 1),
            "header": None,
            "index_col": False,
            "skip_blank_lines": False,
            "skipinitialspace": True,
            "low_memory": False,
            "keep_default_na": False,
            "na_values": [""],
            "dtype": {places[name]: str for name in text},
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", self.pandas.errors.ParserWarning)
            for block in self.pandas.read_csv(file, chunksize=_BLOCK_ROWS, **options):
                if (position := block[surplus].first_valid_index()) is not None:
                    raise ConfigError(
                        f"{self.title}, {self.row(position)}, has more cells than the header. Put quotes "
                        f"around a cell that holds {self.separator!r}."
                    )
                yield {name: block[place] for name, place in places.items()}
