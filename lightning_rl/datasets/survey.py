"""What must be known of a whole table before it can be read in pieces that mean the same."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_rl.core import names
from lightning_rl.datasets.cells import Column, read_columns
from lightning_rl.datasets.tables import Series, Table, Texts
from lightning_rl.errors import ConfigError


class Survey:
    """Reads a Parquet table's texts, ids, flags and actions, `block` rows at a time.

    Args:
        table: The table.
        meanings: The columns of each meaning.
        uses: The meanings of each column.
        floats: The type of numbers.
        categories: The labels of those columns for which they are known.
        block: About how many rows a piece is to have.

    Attributes:
        edges: 0, the rows before which the table can be cut, and its length. No episode spans a cut.
        extremes: For each column of the action, a few rows that suggest the same space as all of them.
    """

    def __init__(
        self,
        table: Table,
        meanings: Mapping[str, Any],
        uses: Mapping[str, Collection[str]],
        floats: np.dtype[Any],
        categories: Mapping[str, Sequence[str]],
        block: int,
    ) -> None:
        assert table.parquet
        self._table, self._uses, self._floats, self._categories = table, uses, floats, categories
        self._blocks = [*range(0, table.parquet.rows, block), table.parquet.rows]
        # What a text means depends on the others of its column, and even of the table.
        texts = self._distinct([n for n in uses if table.holds_text(n) or {*uses[n]} == {"episode"}])
        self._places = {name: table.pandas.Index(each.distinct[:-1]) for name, each in texts.items()}
        self._settled = read_columns(table, {name: uses[name] for name in texts}, floats, categories, texts)
        self._scan(meanings)

    def _distinct(self, wanted: Sequence[str]) -> dict[str, Texts]:
        """Each text of these columns once, in the order of appearance."""
        if not wanted:
            return {}
        pandas, table = self._table.pandas, self._table
        found: dict[str, list[Series]] = {name: [] for name in wanted}
        for piece in table.pieces(wanted, self._blocks):
            for name, texts in self._texts(piece, wanted).items():
                codes, first, counts = np.unique(texts.codes, return_index=True, return_counts=True)
                rows = {"first": first + piece.first, "count": counts}
                found[name].append(pandas.DataFrame(rows, texts.distinct.iloc[codes]))
        distinct = {}
        for name, parts in found.items():
            by_text = pandas.concat(parts).groupby(level=0).agg({"first": "min", "count": "sum"})
            by_text = by_text.sort_values("first")
            listed, codes = pandas.Series([*by_text.index, ""], dtype="string"), np.arange(len(by_text))
            distinct[name] = Texts(table, name, listed, codes, *by_text.to_numpy().T)
        return distinct

    def _texts(self, piece: Table, wanted: Collection[str]) -> Mapping[str, Any]:
        return piece.read(wanted, wanted, dict.fromkeys(wanted, self._floats))

    def cells(self, piece: Table, wanted: Collection[str]) -> dict[str, Column]:
        """What `read_columns` would give for these rows of the whole table."""
        plain = {name: self._uses[name] for name in wanted if name not in self._settled}
        cells = read_columns(piece, plain, self._floats, self._categories)
        for name, texts in self._texts(piece, [name for name in wanted if name not in plain]).items():
            if ((places := self._places[name].get_indexer(texts.distinct)[texts.codes]) < 0).any():
                raise ConfigError(f"dataset: {piece.title} has changed while it was being read.")
            cells[name] = Column(self._settled[name].values[places], self._settled[name].labels)
        return {name: cells[name] for name in wanted}

    def _scan(self, meanings: Mapping[str, Any]) -> None:
        """Find the `extremes`, and each block's first row that stays in its place when the log is sorted."""
        actions, order = [*names.strings(meanings["action"])], meanings.get("episode") or meanings.get("time")
        ends = () if "episode" in meanings else ("terminated", "truncated")
        flags = [meanings[meaning] for meaning in ends if meaning in meanings]
        wanted = [*dict.fromkeys([*actions, *flags, *filter(None, [order])])]
        extremes: dict[str, list[np.ndarray]] = {name: [] for name in actions}
        cuts: list[tuple[int, float]] = []
        highest = last_end = math.nan
        for piece in self._table.pieces(wanted, self._blocks):
            first, cells = piece.first, self.cells(piece, wanted)
            acts = ~np.all([cells[name].is_empty() for name in actions], 0)
            keys = _scalars(cells[order]) if order else first + np.arange(len(acts), dtype=float)
            before = np.fmax.accumulate(np.append(highest, keys))
            after, highest = np.fmin.accumulate(keys[::-1])[::-1], before[-1]
            # A row without an action may hold the final observation of the episode before it.
            begins = acts & (before[:-1] < keys) & (keys == after)
            if ends:  # Without ids, the row that comes before it must have a flag.
                is_end = np.any([np.zeros_like(acts), *(_scalars(cells[name]) == 1 for name in flags)], 0)
                ended = np.append(last_end, np.where(is_end, keys, np.nan))
                begins &= ended[:-1] == before[:-1]
                last_end = ended[-1]
            while cuts and cuts[-1][1] > after[0]:  # A row of this block belongs before that cut.
                cuts.pop()
            if first and begins.any():
                cuts.append((first + int(begins.argmax()), keys[begins.argmax()]))
            for name in actions:
                extremes[name].append(_extremes(cells[name].values, self._floats))
        self.edges = [0, *(row for row, _ in cuts), self._blocks[-1]]
        self.extremes = {name: Column(np.concatenate(extremes[name]), cells[name].labels) for name in actions}


def _scalars(column: Column) -> np.ndarray:
    """One number for each row, or NaN."""
    return np.where(column.is_empty(), np.nan, column.values.reshape(len(column.values), -1)[:, 0])


def _extremes(values: np.ndarray, floats: np.dtype[Any]) -> np.ndarray:
    """`[3, ...]`: the least, the greatest, and a fraction if there is any."""
    values = np.where(abs(values) <= np.finfo(floats).max, values, np.nan)  # Reading refuses the others.
    low = np.fmin.reduce(values)
    return np.stack([low, *map(np.fmax.reduce, (values, np.where(values > np.floor(values), values, low)))])
