"""Dates as people write them. One order of day, month and year holds for a whole column."""

import functools

import numpy as np

from lightning_rl.datasets.tables import Series, Texts, matches

_YEAR = r"(?:19|20)\d\d"
_MONTH_AND_YEAR = rf"(0?[1-9]|1[0-2])[./-]({_YEAR})"
_THREE_NUMBERS = r"^(\d{1,4})([./-])(\d\d?)[./-](\d{1,4})(?:,? +(\d\d?:\d\d.*))?$"
_NAMED = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WITH_MONTH_NAME = rf"(?i)(?:.*\b{_NAMED}\b.*\b\d{{4}}\b.*|\d\d?-{_NAMED}-\d\d(?: .*)?)"
_ADVICE = "Write dates as 2025-01-31."


def are_dates(column: Texts, is_filled: np.ndarray) -> bool:
    """Whether a time column whose texts are all numbers means dates by them, such as 01.2025 or 31012025."""
    has = functools.partial(matches, column.distinct[is_filled])
    days_and_months = has(r"[0-3]\d\.(?:0[1-9]|1[0-2])").all() and has(r"0.*").any()
    years_and_parts = has(rf"{_YEAR}\.\d\d?").all() and has(r".*\.\d").any() and has(r".*\.\d0").any()
    return bool(days_and_months or years_and_parts or has(rf"{_MONTH_AND_YEAR}|\d{{3,4}}{_YEAR}").all())


def seconds(column: Texts, is_filled: np.ndarray, *, only_orders: bool) -> np.ndarray:
    """For each distinct text, the seconds since 1970, or NaN where it is not filled.

    Args:
        column: A column of dates.
        is_filled: The texts that do not stand for an empty cell.
        only_orders: Whether two readings that put the dates in the same order are equally good.
    """
    pandas = column.table.pandas
    texts = column.distinct.str.replace(f"^{_MONTH_AND_YEAR}$", r"\2-\1", regex=True)
    texts = texts.str.replace(rf"^(\d\d?)(\d\d)({_YEAR})$", r"\1/\2/\3", regex=True)

    def parse(dates: Series, form: str) -> np.ndarray:
        moments = pandas.to_datetime(dates, errors="coerce", utc=True, format=form)
        return np.array((moments - pandas.Timestamp(0, tz="UTC")).dt.total_seconds(), float)

    readings = [parse(texts, "ISO8601")]
    if np.isnan(readings[0][is_filled]).any():
        named = parse(texts.where(texts.str.fullmatch(_WITH_MONTH_NAME)), "mixed")
        readings[0] = np.where(np.isnan(named), readings[0], named)
        first, mark, second, third, clock = (p for _, p in texts.str.extract(_THREE_NUMBERS).items())
        time_of_day = parse("1970-01-01 " + clock.fillna("00:00"), "mixed")
        days = first + "-" + second + "-" + third
        forms = ["%d-%m-%Y", "%m-%d-%Y", "%Y-%m-%d", "%d-%m-%y", "%m-%d-%y"]
        if not (mark == ".").any():
            forms.append("%y-%m-%d")
        readings += [parse(days, form) + time_of_day for form in forms]
    best, *others = sorted(readings, key=lambda reading: np.isnan(reading[is_filled]).sum())
    column.refuse(np.isnan(best) & is_filled, f"is no number, or no date like the others. {_ADVICE}")
    for other in others:
        if np.isnan(other[is_filled]).any():
            continue
        ranks = [np.unique(reading[is_filled], return_inverse=True)[1] for reading in (best, other)]
        if not (only_orders and (ranks[0] == ranks[1]).all()):
            column.refuse((best != other) & is_filled, f"could be either of two dates. {_ADVICE}")
    return best
