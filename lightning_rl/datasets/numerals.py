"""Numbers as spreadsheets write them. One decimal mark holds for a whole table."""

from collections.abc import Mapping, Sequence

import numpy as np

from lightning_rl.datasets.tables import Texts, matches

_LEAD = r"[-+]?[1-9]\d{0,2}"
_OTHER = {".": ",", ",": "."}
_PLAIN = "Export numbers without thousands separators, or read the file with pandas and pass the DataFrame."


def _grouped(mark: str) -> str:
    """The pattern of a number in which this mark may separate thousands."""
    return rf"{_LEAD}(?:[{mark}]\d{{3}})+(?:[{_OTHER[mark]}]\d+)?"


class Numerals:
    """A column's distinct texts, read as numbers.

    Args:
        column: The column.
        words: The digits that some words stand for.

    Attributes:
        values: For each text its number, or NaN. `settle_marks` makes those such as 1.200 right.
    """

    def __init__(self, column: Texts, words: Mapping[str, str]) -> None:
        self.column = column
        texts = column.distinct.str.normalize("NFKC").str.lower().str.replace("\N{MINUS SIGN}", "-")
        texts = texts.replace(dict(words))
        spaced = matches(texts, rf"{_LEAD}(?:[ ']\d{{3}})+(?:[.,]\d+)?")
        self._texts = texts.mask(spaced, texts.str.replace("[ ']", "", regex=True))
        #: By mark: the texts in which it may be either kind, in which it groups, and in which it is decimal.
        self.unclear = {mark: matches(texts, rf"{_LEAD}[{mark}]\d{{3}}") for mark in _OTHER}
        self.groups = {mark: matches(texts, _grouped(mark)) & ~self.unclear[mark] for mark in _OTHER}
        self.values = self.read(self.groups)
        self.decimal = {
            mark: self.groups[other]
            | (matches(texts, f".*[{mark}].*") & ~np.isnan(self.values))
            & ~(self.unclear[mark] | self.groups[mark])
            for mark, other in _OTHER.items()
        }

    def read(self, groups: Mapping[str, np.ndarray]) -> np.ndarray:
        """The numbers, given for each mark the texts in which it separates thousands."""
        texts = self._texts
        for mark, where in groups.items():
            texts = texts.mask(where, texts.str.replace(mark, "", regex=False))
        numbers = self.column.table.pandas.to_numeric(texts.str.replace(",", ".", regex=False), "coerce")
        return np.array(numbers.to_numpy(float, na_value=np.nan))

    def has_uneven_zeros(self, mark: str) -> bool:
        """Whether it has both 900 and 1.200, which no program writes if the mark is a decimal one."""
        padded = self.unclear[mark] & matches(self._texts, ".*0")
        return bool(padded.any() and matches(self._texts, r"[-+]?[1-9]\d*").any())


def settle_marks(columns: Sequence[Numerals], parsed: Mapping[str, np.ndarray]) -> None:
    """Decide what points and commas mean in these columns, or refuse a number that could be two.

    Args:
        columns: A table's columns of numbers that came as text.
        parsed: Those of a text file that pandas has read as numbers, with decimal points.
    """
    proofs = {
        mark: (each.column.first(each.decimal[mark]), each.column.name)
        for each in reversed(columns)
        for mark in _OTHER
        if each.decimal[mark].any()
    }
    for name, values in parsed.items():
        if columns and "." not in proofs and (is_fraction := values > np.floor(values)).any():
            proofs["."] = int(is_fraction.argmax()), name
    for mark, other in _OTHER.items():
        separates = any(each.groups[mark].any() for each in columns)
        for each in columns:
            table, unclear = each.column.table, each.unclear[mark]
            if other in proofs:
                clash = (mark == ",") & each.decimal[mark] | unclear & (not separates and mark not in proofs)
                if clash.any():
                    ours, theirs = ("comma", "point") if mark == "," else ("point", "comma")
                    there = f"{table.row(proofs[other][0])} of {proofs[other][1]} has a decimal {theirs}"
                    problem = f"it has a {ours}, while {there}. One of them may separate thousands. {_PLAIN}"
                    raise table.error(each.column.first(clash), each.column.name, problem)
                if unclear.any():
                    each.values = each.read({mark: each.groups[mark] | unclear})
            elif mark not in proofs:
                is_usual = table.separator == {".": ",", ",": ";"}[mark]
                if not is_usual or each.has_uneven_zeros(mark):
                    each.column.refuse(unclear, f"may be a fraction or thousands. {_PLAIN}")
