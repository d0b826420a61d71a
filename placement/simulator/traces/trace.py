"""A trace of requests: read from a file, matched to a catalogue's models, and described."""

import csv
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, starmap
from math import isfinite
from pathlib import Path
from random import Random
from statistics import median_low
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias, cast

from fit.units import format_duration
from placement.config.catalogue import Catalogue
from placement.errors import InputError
from placement.simulator.requests import Arrival
from placement.simulator.traces.columns import requests_of
from placement.simulator.traces.files import Table
from placement.simulator.workloads import zipf

if TYPE_CHECKING:
    import pandas as pd

TraceLike: TypeAlias = "Trace | pd.DataFrame | Iterable[Arrival] | Path | str"


@dataclass(frozen=True)
class Trace:
    rows: Sequence[Arrival]
    """In order of time."""
    where: str = "the trace"
    notes: tuple[str, ...] = ()
    """Sentences that tell the user how the file was read."""

    def for_models(self, catalogue: Catalogue, seed: int = 0, by_rank: bool = False) -> Self:
        """A copy in which each row's model is a key of the catalogue. Raises InputError.

        Rows that name none are shared out by `seed`. With `by_rank` the trace's most used model
        becomes the catalogue's first, and so on, starting again after the last.
        """
        names, counts = list(catalogue.models), Counter(row.model for row in self.rows)
        notes = self.notes
        if not names:
            raise InputError("the catalogue's `models` is empty; list at least one")
        if counts.keys() == {""}:
            models = Random(seed).choices(names, cum_weights=zipf(len(names)), k=len(self.rows))
            notes += (
                "It names no models, so its requests were shared out at random, the catalogue's "
                "k-th model in proportion to 1/k.",
            )
        elif "" in counts:
            self._refuse("", catalogue)
        elif by_rank:
            ranked = dict(zip((name for name, _ in counts.most_common()), cycle(names)))
            models = [ranked[row.model] for row in self.rows]
            notes += (f"Its {len(counts):,} models became the catalogue's, in order of use.",)
        else:
            keys = {
                name: catalogue.resolve(name) or self._refuse(name, catalogue) for name in counts
            }
            models = [keys[row.model] for row in self.rows]
        pairs = zip(self.rows, models, strict=True)
        rows = [row if row.model == model else row._replace(model=model) for row, model in pairs]
        return replace(self, rows=rows, notes=notes)

    def _refuse(self, model: str, catalogue: Catalogue) -> NoReturn:
        time_s = next(row.time_s for row in self.rows if row.model == model)
        request = f"{self.where}: the request at {time_s:g} s"
        if not model:
            raise InputError(f"{request} names no model; name one, or skip it (--skip-blank)")
        raise InputError(
            f"{request} asks for {model[:80]!r}, and the catalogue has no such "
            f"model under `models` or as an alias; {catalogue.advice_on(model)}\n"
            "To replay other people's traffic, match the models in order of use (--by-rank)."
        )

    @property
    def span_s(self) -> float:
        return self.rows[-1].time_s - self.rows[0].time_s

    def summary(self) -> dict[str, Any]:
        """Statistics of the trace, for `--json`."""
        rows = self.rows
        return {
            "requests": len(rows),
            "span": self.span_s,
            "per_hour": len(rows) * 3600 / self.span_s if self.span_s else None,
            "busiest_minute": max(Counter(row.time_s // 60 for row in rows).values()),
            "median_input_tokens": median_low(row.input_tokens for row in rows),
            "median_output_tokens": median_low(row.output_tokens for row in rows),
            "models": dict(Counter(row.model for row in rows if row.model).most_common()),
            "notes": list(self.notes),
        }

    def describe(self) -> list[str]:
        """The summary, in sentences."""
        found, days = self.summary(), self.span_s / 86400
        span = f"{days:.1f} days" if days >= 2 else f"{days * 24:.1f} h"
        span = span if self.span_s >= 7200 else format_duration(self.span_s)
        rate = f"{found['per_hour']:,.1f} an hour, and " if self.span_s else ""
        shares = [f"{m} {n / len(self.rows):.0%}" for m, n in list(found["models"].items())[:5]]
        count = len(found["models"])
        models = f"{count:,} model{'s' * (count > 1)}: {', '.join(shares)}{', ...' * (count > 5)}"
        return [
            f"{len(self.rows):,} requests over {span}: {rate}{found['busiest_minute']:,} in the "
            "busiest minute.",
            f"The median request has {found['median_input_tokens']:,} tokens in and "
            f"{found['median_output_tokens']:,} out.",
            models if count else "No models are named.",
            *self.notes,
        ]


def load_trace(
    given: TraceLike,
    *,
    columns: Mapping[str, str | int] | None = None,
    time_format: str | None = None,
    skip_blank: bool = False,
) -> Trace:
    """From a file, a DataFrame or rows. A file's first request is at time 0. Raises InputError.

    `columns` gives a field of `Arrival` the name of its column, or a count of tokens for every row.
    """
    if isinstance(given, Trace):
        return given
    if isinstance(given, Path | str):
        rows, notes = requests_of(given, columns or {}, time_format, skip_blank)
        return Trace(rows, str(given), tuple(notes))
    if hasattr(given, "columns"):
        frame = cast("pd.DataFrame", given)
        cells = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
        labels = frame.index if frame.index.is_unique else range(len(frame))
        table = Table(list(map(str, frame.columns)), dict(zip(labels, cells, strict=True)))
        rows, notes = requests_of(table, columns or {}, time_format, skip_blank)
        return Trace(rows, notes=tuple(notes))
    if not (rows := sorted(starmap(_arrival, enumerate(given)), key=lambda row: row.time_s)):
        raise InputError("the trace holds no requests")
    return Trace(rows)


def read_trace(path: Path | str, **options: Any) -> list[Arrival]:
    """The rows of `load_trace`, with an empty model where none is named."""
    return list(load_trace(path, **options).rows)


def write_trace(path: Path | str, trace: Iterable[Arrival]) -> None:
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(Arrival._fields)
        writer.writerows((f"{row.time_s:.6f}", *row[1:]) for row in trace)


def _arrival(number: int, row: Iterable[Any]) -> Arrival:
    with suppress(TypeError):
        arrival = Arrival(*row)
        if min(arrival.input_tokens, arrival.output_tokens) >= 0 and isfinite(arrival.time_s):
            return arrival
    raise InputError(f"the trace: row {number} is not ({', '.join(Arrival._fields[:4])})")
