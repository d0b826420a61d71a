"""Parses sizes and durations as people write them, such as `24GiB` and `1h30m`."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated

from pydantic import BeforeValidator

_SIZE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}
_DURATION_UNITS = {
    name: seconds
    for names, seconds in (
        (("ms",), Fraction(1, 1000)),
        (("", "s", "sec", "secs", "second", "seconds"), Fraction(1)),
        (("m", "min", "mins", "minute", "minutes"), Fraction(60)),
        (("h", "hr", "hrs", "hour", "hours"), Fraction(3600)),
        (("d", "day", "days"), Fraction(86400)),
    )
    for name in names
}
_TERM = re.compile(r"((?:[0-9]*\.)?[0-9]+(?:e[-+][0-9]{1,2})?)(?![0-9.])\s*([a-z]*)\s*")
_MAX_LENGTH = 40


def parse_size(value: object) -> int:
    """Bytes. GB is 10^9 and GiB is 2^30, in any letter case. Raises ValueError."""
    text = str(value).strip()
    terms = _terms(text, _SIZE_UNITS)
    if len(terms) == 1 and (terms[0].denominator == 1 or text[-1].isalpha()):
        return round(terms[0])
    if re.fullmatch(r"[0-9.]{1,20}\s*[kmgt]", text, re.IGNORECASE):
        raise ValueError(f"{text!r} is ambiguous; write {text.upper()}iB or {text.upper()}B")
    raise ValueError(
        f"{text[:_MAX_LENGTH]!r} is not a size; write one like 24GiB, 1.5 GB or 512MiB"
    )


def parse_duration(value: object) -> float:
    """Seconds, from `30s`, `5m`, `1h30m` or a bare number. Raises ValueError."""
    text = str(value).strip()
    if terms := _terms(text, _DURATION_UNITS):
        return float(sum(terms))
    raise ValueError(f"{text[:_MAX_LENGTH]!r} is not a duration; write one like 30s, 5m or 1.5h")


def _terms(text: str, units: Mapping[str, int | Fraction]) -> list[Fraction]:
    """The value of each number-and-unit term. Empty if the text holds anything else."""
    if len(text) > _MAX_LENGTH or _TERM.sub("", text.lower()):
        return []
    found = _TERM.findall(text.lower())
    if any(unit not in units or (not unit and len(found) > 1) for _, unit in found):
        return []
    return [Fraction(number) * units[unit] for number, unit in found]


Size = Annotated[int, BeforeValidator(parse_size)]
Duration = Annotated[float, BeforeValidator(parse_duration)]
