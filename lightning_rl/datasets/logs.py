"""Reading a table with one row for each decision, a piece at a time."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch

from lightning_rl.core import names
from lightning_rl.core.fields import REWARD
from lightning_rl.core.memory import check_fits, free_memory
from lightning_rl.datasets.cells import Column, read_columns
from lightning_rl.datasets.columns import USUAL, with_usual
from lightning_rl.datasets.log_rows import Log, Totals, successors
from lightning_rl.datasets.survey import Survey
from lightning_rl.datasets.tables import Table
from lightning_rl.datasets.transitions import Transitions
from lightning_rl.errors import ConfigError

#: The names of a column that may order the rows.
_TIMES = ("time", "timestamp", "datetime", "date", "day", "step", "timestep", "t", "frame_index")


class LogReader:
    """Reads a table. docs/offline.md says how its rows are understood.

    Args:
        source: The user's `dataset`.
        columns: The user's `columns`.
        known: The fields of the `EnvSpec` that are not to come from the data.
        floats: The type of floats.
        info_keys: The numbers from an env's `info` that the table must hold too.
        size: About the bytes of a piece, if the table is Parquet. Any other is a single piece.
    """

    def __init__(
        self,
        source: Any,
        columns: Mapping[str, Any],
        known: Mapping[str, Any],
        floats: torch.dtype,
        info_keys: tuple[str, ...],
        size: float,
    ) -> None:
        named = {meaning: value for meaning, value in columns.items() if meaning != "categories"}
        usual = (name for meaning, found in USUAL.items() if meaning not in named for name in found)
        self.table = table = Table(source, [*names.strings(named), *usual])
        meanings = with_usual(columns, table) | {"info": {key: _info(table, key) for key in info_keys}}
        uses: dict[str, set[str]] = {}
        for meaning, value in meanings.items():
            for name in names.strings(value):
                uses.setdefault(name, set()).add(meaning)
        if "action" not in known and len(action := [*names.strings(meanings["action"])]) == 1:
            uses[action[0]].add("choice")
        listed = columns.get("categories", {})
        if unused := listed.keys() - uses.keys():
            raise ConfigError(
                f"columns: categories names {min(unused)}, which is in no observation or action."
            )
        self._columns, self._known, self._floats = columns, known, floats
        self._meanings, self._uses, self._categories = meanings, uses, known.get("categories", {}) | listed
        self._dtype = torch.zeros((), dtype=floats).numpy().dtype
        self._survey = self._surveyed(size)

    def _surveyed(self, size: float) -> Survey | None:
        """None if the table is to be read whole."""
        if not (parquet := (table := self.table).parquet):
            return None
        if (row_bytes := parquet.row_bytes(table.keys(self._uses))) * parquet.rows <= size:
            return None
        block = math.ceil(size / row_bytes)
        survey = Survey(table, self._meanings, self._uses, self._dtype, self._categories, block)
        longest = int(np.diff(survey.edges).max())
        what = f"dataset: in {table.title}, a run of {longest:,} rows with no gap between episodes"
        check_fits(what, longest * row_bytes, free_memory(), "Sort the log by episode, or cut it into more.")
        return survey if len(survey.edges) > 2 else None

    def pieces(self) -> Iterator[Transitions]:
        """Whole episodes. End to end, they are the rows of a whole read, and have its spaces."""
        columns, survey, known, losses = self._columns, self._survey, self._known, np.zeros((2, 2))
        above: Totals = {}
        times = () if "time" in columns else _TIMES
        has_next = "next_observation" in self._meanings.keys() | columns.keys()
        seen = [] if has_next else [*names.strings(self._meanings["observation"])]
        to_check = [n for n in chain(times, *map(successors, seen)) if len(self.table.places(n)) == 1]
        for table in self.table.pieces([*self._uses, *to_check], survey.edges) if survey else [self.table]:
            log = Log(table, self._meanings, self._cells(table), self._dtype, above)
            log.check_order(times)
            log.check_successors(seen)
            rows = log.transitions(known, self._categories, self._floats, survey.extremes if survey else None)
            known, losses = vars(rows.layout.spec), losses + _losses(rows)
            del log
            if table.is_last and "terminated" not in columns:
                _check_losses(losses, table.title)
            yield rows

    def _cells(self, table: Table) -> dict[str, Column]:
        if self._survey:
            return self._survey.cells(table, self._uses)
        return read_columns(table, self._uses, self._dtype, self._categories)


def _info(table: Table, key: str) -> str:
    for name in (key, f"{key}s", f"info.{key}", f"infos.{key}"):
        if table.places(name):
            return name
    raise missing_info(key, f"{table.title} has no column {key}")


def missing_info(key: str, lack: str) -> ConfigError:
    """The error for a dataset without one of the `info_keys`."""
    return ConfigError(
        f"dataset: {lack}, and info_keys or the agent needs that number for every step. Add it, or if it is "
        f"only to be logged, use info_metrics={{{key}: last}} in place of info_keys."
    )


def _losses(rows: Transitions) -> np.ndarray:
    """`[2, 2]`: of the rows and of the rewards, how much has no next observation and how much there is."""
    sizes = rows.column(REWARD)[:, 0].abs()
    lost = sizes[:0] if rows.dangling is None else sizes[rows.dangling[rows.index]]
    return np.array([[len(lost), len(sizes)], [float(lost.sum()), float(sizes.sum())]])


def _check_losses(losses: np.ndarray, title: str) -> None:
    """Refuse a log that would lose most of its rows or rewards with the last rows of its episodes."""
    for (what, most), (lost, whole) in zip({"rows": 0.5, "rewards": 0.75}.items(), losses, strict=True):
        if (share := lost / (whole or 1)) > most:
            raise ConfigError(
                f"dataset: {share:.0%} of the {what} of {title} would be lost, since an episode's last row "
                "has no next observation. If episodes end there for good, mark those rows in a terminated "
                "column. Otherwise, check episode in columns, or set terminated there to accept the loss."
            )
