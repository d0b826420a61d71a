"""The traffic that `roost size` replays: rates, variations of a trace, and a short sample."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from random import Random

from placement.config.quantities import parse_duration
from placement.errors import InputError
from placement.simulator.requests import Arrival

SLICES = 24
SAMPLE_WINDOWS = 6
SAMPLE_REQUESTS = 1200


def per_second(rate: str | float) -> float:
    """From `400/h`, `10000/day` or `2/s`. A number is for each second."""
    count, slash, period = str(rate).partition("/")
    try:
        period_s = parse_duration(period if re.match(r"\s*\d", period) else f"1{period}")
        per_s = float(count) / period_s
        if (slash or not isinstance(rate, str)) and 1e-6 <= per_s <= 1e6:
            return per_s
    except (ValueError, ZeroDivisionError):
        pass
    raise InputError(f"rate: {str(rate)[:40]!r} is not a rate; write one like 400/h or 10000/day")


def usual_repeats(requests: int) -> int:
    """Short traffic varies more from one run to the next, and costs less to repeat."""
    return min(10, max(3, 20_000 // requests))


def resampled(rows: Sequence[Arrival], seed: int) -> list[Arrival]:
    """Another period like this one: equal slices of its time, drawn with replacement.

    Bursts and the models that go together stay as they were within each slice.
    """
    first_s = rows[0].time_s
    slice_s, times = (rows[-1].time_s - first_s) / SLICES, [row.time_s for row in rows]
    edges = [*(bisect_left(times, first_s + at * slice_s) for at in range(SLICES)), len(rows)]
    drawn = [
        row._replace(
            time_s=max(0.0, row.time_s + (at - taken) * slice_s),
            conversation=row.conversation and f"{row.conversation} {at}",
        )
        for at, taken in enumerate(Random(seed).choices(range(SLICES), k=SLICES))
        for row in rows[edges[taken] : edges[taken + 1]]
    ]
    return drawn or list(rows)


def sample(rows: Sequence[Arrival]) -> Sequence[Arrival]:
    """A few evenly spaced runs of requests, joined end to end. A short trace is its own sample."""
    if len(rows) <= 2 * SAMPLE_REQUESTS:
        return rows
    joined: list[Arrival] = []
    for window in range(SAMPLE_WINDOWS):
        start = window * len(rows) // SAMPLE_WINDOWS
        shift_s = joined[-1].time_s - rows[start - 1].time_s if joined else 0.0
        part = rows[start : start + SAMPLE_REQUESTS // SAMPLE_WINDOWS]
        joined += [row._replace(time_s=row.time_s + shift_s) for row in part]
    return joined
