"""Parses a trace's times and token counts. Ambiguous values are refused, and never guessed."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from math import isfinite, isnan, nan
from statistics import median_low
from typing import Any

from dateutil import parser  # type: ignore[import-untyped]

MAX_TOKENS = 100_000_000
MAX_TIME_S = 1e10
UNITS = {
    "s": (1.0, "seconds"),
    "ms": (1e-3, "milliseconds"),
    "us": (1e-6, "microseconds"),
    "ns": (1e-9, "nanoseconds"),
    "min": (60.0, "minutes"),
    "excel": (86400.0, "Excel's serial dates"),
}
EPOCH_UNITS = {"ns": 1e17, "us": 1e14, "ms": 1e11}
"""For each unit of Unix time, the value of a date in 1973. Later dates are larger."""
EXCEL_DATES = (36526, 54789)
"""The years 2000 to 2049, in the days that Excel counts."""

_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,.'\u2019\s]\d{3})+")
_DATE = re.compile(r"\d[-/:]\d|\d\.\d+\.\d{4}|\d,? [A-Za-z]{3}.*\d|[A-Za-z]{3} \d")
_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.]\d")
_ADVICE = "give the time format, such as '%d/%m/%Y %H:%M:%S'"

Cells = Sequence[Any]
"""One column's values: text from CSV, and perhaps numbers or dates from JSON or a DataFrame."""


class CellError(ValueError):
    def __init__(self, cells: Cells, index: int, problem: str) -> None:
        self.index = index
        super().__init__(f"{str(cells[index])[:40]!r} {problem}")


def _refuse(cells: Cells, bad: Iterable[object], problem: str) -> None:
    """Raises for the first cell that is `bad`, if any."""
    for index, is_bad in enumerate(bad):
        if is_bad:
            raise CellError(cells, index, problem)


def token_counts(cells: Cells) -> list[int]:
    def ungrouped(cell: str) -> str:
        return re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell.replace(",", ".")

    rounded = [round(c) if isinstance(c, float) and isfinite(c) else c for c in cells]
    counts = _numbers(rounded, ungrouped)
    problem = f"is not a count of tokens; write a whole number up to {MAX_TOKENS:,}"
    _refuse(cells, (not (0 <= n <= MAX_TOKENS and n.is_integer()) for n in counts), problem)
    return list(map(int, counts))


def seconds(cells: Cells, form: str | None, unit_in_name: str | None) -> tuple[list[float], str]:
    """The times, and how they were read. `form` is a key of `UNITS`, or a pattern of a date."""
    if all(isinstance(cell, timedelta) for cell in cells):
        return [cell.total_seconds() for cell in cells], "durations"
    dated = not isinstance(cells[0], int | float) and _DATE.search(str(cells[0]))
    if form not in UNITS and (form or dated):
        return _dates(list(map(str, cells)), form), "dates"
    values = _decimals(cells)
    problem = "is not a time; write seconds, or a date as 2025-01-31 09:30:00"
    _refuse(cells, map(isnan, values), problem)
    scale, words = UNITS[form or _unit(cells, values, unit_in_name)]
    times = [value * scale for value in values]
    _refuse(cells, (not 0 <= time <= MAX_TIME_S for time in times), f"is out of range for {words}")
    return times, words


def _unit(cells: Cells, values: Sequence[float], unit_in_name: str | None) -> str:
    middle, first, last = median_low(values), min(values), max(values)
    for unit, least in EPOCH_UNITS.items():
        if middle >= least:
            problem = f"is not in {UNITS[unit][1]}, as the other rows are"
            _refuse(cells, (value < least for value in values), problem)
            return unit
    # Roost's own traces say that they are in seconds, and have three decimals.
    too_fine = last - first < 100 and any(round(value, 3) != value for value in values)
    if EXCEL_DATES[0] <= first <= last <= EXCEL_DATES[1] and (unit_in_name is None or too_fine):
        problem = "could be seconds or one of Excel's serial dates; give the time format s or excel"
        raise CellError(cells, 0, problem)
    return unit_in_name or "s"


def _decimals(cells: Cells) -> list[float]:
    """Parse numbers, deciding from the whole column whether a comma marks decimals or thousands."""
    texts = [cell if isinstance(cell, str) else "" for cell in cells]
    decimal_comma = any(t.rfind(",") > t.rfind(".") and not _GROUPED.fullmatch(t) for t in texts)
    if decimal_comma:
        mixed = ("." in text and not _GROUPED.fullmatch(text.partition(",")[0]) for text in texts)
        _refuse(cells, mixed, "has a decimal point, but other rows have commas; use one of them")
    elif not any("." in text for text in texts):
        problem = "could be a fraction or thousands; write it with a decimal point"
        _refuse(cells, ("," in text for text in texts), problem)
    marks = re.compile(r"[.'\u2019\s]" if decimal_comma else r"[,'\u2019\s]")
    return _numbers(cells, lambda cell: marks.sub("", cell).replace(",", "."))


def _numbers(cells: Cells, plain: Callable[[str], str]) -> list[float]:
    def number(cell: Any) -> float:
        try:
            return float(plain(cell) if isinstance(cell, str) and not cell.isdigit() else cell)
        except (ValueError, TypeError, OverflowError):
            return nan

    return list(map(number, cells))


def _dates(cells: Sequence[str], pattern: str | None) -> list[float]:
    """Without a pattern, if day-first and month-first both parse, they must give the same gaps."""
    if pattern:
        return _moments(cells, lambda cell: datetime.strptime(cell, pattern))
    if re.match(r"\d{4}-\d\d-\d\d", cells[0]):
        return _moments(cells, datetime.fromisoformat)
    pairs = [(int(m[1]), int(m[2])) for m in map(_DAY_AND_MONTH.match, cells) if m]
    orders = [day for day in (False, True) if all(pair[day] <= 12 for pair in pairs)]
    if not orders:
        raise CellError(cells, 0, f"begins dates that mix day and month first; {_ADVICE}")
    first, *others = (
        _moments(cells, partial(parser.parse, dayfirst=day_first, default=datetime.min))
        for day_first in (orders if pairs else [False])
    )
    for other in others:
        differ = (abs(a - b) > 1e-3 for a, b in zip(first, other, strict=True))
        _refuse(cells, differ, f"could have its day or its month first; {_ADVICE}")
    return first


def _moments(cells: Sequence[str], read: Callable[[str], datetime]) -> list[float]:
    """Seconds from the earliest."""
    moments = []
    with warnings.catch_warnings(action="error"):  # An unknown zone's name is only a warning.
        for index, cell in enumerate(cells):
            try:
                if (moment := read(cell)).year == datetime.min.year:
                    raise ValueError("it has no year")
            except (ValueError, OverflowError, Warning, re.error):
                problem = f"is not a date like 2025-01-31 09:30:00.25; correct it, or {_ADVICE}"
                raise CellError(cells, index, problem) from None
            moments.append(moment)
    mixed = (bool(moment.tzinfo) != bool(moments[0].tzinfo) for moment in moments)
    _refuse(cells, mixed, "differs from the first row in having a time zone")
    moments = [moment.replace(tzinfo=moment.tzinfo or UTC) for moment in moments]
    earliest = min(moments)
    return [(moment - earliest).total_seconds() for moment in moments]
