"""Finds which column of a table holds each field of a request, and turns the rows into requests."""

import re
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from placement.errors import InputError
from placement.simulator.requests import Arrival
from placement.simulator.traces.cells import MAX_TOKENS, UNITS, CellError, seconds, token_counts
from placement.simulator.traces.files import Table, read_table

NAMES = {
    "time_s": "time timestamp ts date datetime created created_at gmt_create arrival arrival_time "
    "arrived_at start_time request_time",
    "model": "model model_name model_id checkpoint_model_version_id",
    "input_tokens": "input_tokens prompt_tokens context_tokens request_tokens input_length "
    "num_prefill_tokens",
    "output_tokens": "output_tokens completion_tokens generated_tokens response_tokens "
    "output_length num_decode_tokens",
    "conversation": "conversation conversation_id session_id",
}
"""For each field, the names that public traces and gateways' logs give it."""
TOKENS = ("input_tokens", "output_tokens")
_UNIT_WORDS = {word: unit for unit, (_, words) in UNITS.items() for word in (unit, words)}


def _normalised(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


_FIELDS = {_normalised(name): field for field, names in NAMES.items() for name in names.split()}
_UNIT_IN_NAME = {
    _normalised(name) + word: unit
    for name in NAMES["time_s"].split()
    for word, unit in _UNIT_WORDS.items()
}


def _field_of(heading: str) -> str | None:
    key = _normalised(heading.rpartition(".")[2] or heading)
    return "time_s" if key in _UNIT_IN_NAME else _FIELDS.get(key)


def requests_of(
    given: Table | Path | str,
    columns: Mapping[str, str | int],
    time_format: str | None,
    skip_blank: bool,
) -> tuple[list[Arrival], list[str]]:
    """The requests in order of time, and sentences that tell the user how they were read."""
    if unknown := columns.keys() - NAMES.keys():
        raise InputError(f"a trace has no field {min(unknown)!r}; use one of: {', '.join(NAMES)}")
    if time_format and time_format not in UNITS and "%" not in time_format:
        raise InputError(f"the time format is one of {', '.join(UNITS)}, or a pattern with %")
    if isinstance(given, Table):
        table, where, at = given, "the trace", "the trace: row "
    else:
        named = set(map(str, columns.values()))
        table = read_table(given, lambda row: sum(bool(_field_of(c) or c in named) for c in row))
        where, at = str(given), f"{given}:"
    headings = table.headings
    chosen = {field: _column(where, headings, field, columns.get(field)) for field in NAMES}
    _check_enough(where, headings, chosen, columns)
    cells = {field: _cells(table, chosen[field]) for field in NAMES}
    unit = _UNIT_IN_NAME.get(_normalised(str(chosen["time_s"])))
    if "hash_ids" in headings:  # Mooncake's format.
        unit = unit or "ms"
        if chosen["conversation"] is None:
            cells["conversation"] = list(map(_second_block, _cells(table, "hash_ids")))

    # A row with no model is read, and is refused only when it is matched to a catalogue.
    needed = ["time_s", *TOKENS, *["model"] * (skip_blank and any(cells["model"]))]
    blanks = {i: field for field in needed[::-1] for i, c in enumerate(cells[field]) if c == ""}
    lines = list(table.rows)
    if blanks and not skip_blank:
        raise InputError(
            f"{at}{lines[min(blanks)]}: {chosen[blanks[min(blanks)]]}: is blank; fill it in, or "
            f"skip the rows with a blank (--skip-blank), which number {len(blanks):,}"
        )
    kept = [index not in blanks for index in range(len(lines))]
    lines = list(compress(lines, kept))
    cells = {field: list(compress(column, kept)) for field, column in cells.items()}
    if not lines:
        raise InputError(f"{where}: holds no requests; add a row for each under its header")
    field = "time_s"
    try:
        times, form = seconds(cells[field], time_format, unit)
        for field in TOKENS:
            cells[field] = token_counts(cells[field])
    except CellError as error:
        raise InputError(f"{at}{lines[error.index]}: {chosen[field]}: {error}") from None

    # A frame's seconds may be on a snapshot's clock, so they stay unless they are Unix times.
    if (first_s := min(times)) > 1e8 or not isinstance(given, Table):
        times = [round(time_s - first_s, 6) for time_s in times]
    models, conversations = (map(str, cells[field]) for field in ("model", "conversation"))
    unsorted = map(
        Arrival, times, models, cells["input_tokens"], cells["output_tokens"], conversations
    )
    rows = sorted(unsorted, key=lambda row: row.time_s)
    sources = [
        f"{field} from {name!r}" for field, name in chosen.items() if name not in (None, field)
    ]
    notes = [f"Took {', '.join(sources)}."] if sources else []
    if form != "seconds" or chosen["time_s"] != "time_s":
        notes.append(f"Read the times as {form}.")
    if blanks:
        notes.append(f"Skipped {len(blanks):,} rows with a blank cell.")
    if len(set(times)) < len(times) and not any(time_s % 60 for time_s in times):
        notes.append("Every time is a whole minute, so a minute's requests all arrive at once.")
    return rows, notes


def _column(
    where: str, headings: Sequence[str], field: str, choice: str | int | None
) -> str | int | None:
    """A field's source: a heading, a count of tokens to give every row, or None if it has none."""
    if choice == "":
        return None
    if choice is None:
        found = [name for name in headings if _field_of(name) == field]
        found = [name for name in found if _normalised(name) == _normalised(field)] or found
    elif not (found := [name for name in headings if name == str(choice)]):
        is_count = re.fullmatch(r"[0-9]{1,9}", str(choice)) and int(choice) <= MAX_TOKENS
        if field in TOKENS and is_count:
            return int(choice)
        raise InputError(f"{where}: has no column {choice!r}; it has {_listed(headings)}")
    if len(found) > 1:
        raise InputError(
            f"{where}: the columns {_listed(found)} could each give {field}; "
            f"remove one, or name one (--column {field}=NAME)"
        )
    return found[0] if found else None


def _check_enough(
    where: str,
    headings: Sequence[str],
    chosen: Mapping[str, str | int | None],
    choices: Mapping[str, str | int],
) -> None:
    if missing := [field for field in ("time_s", *TOKENS) if chosen[field] is None]:
        # With no known column, the first line may be data, which is not to be printed.
        has = f" among {_listed(headings)}" if any(chosen.values()) else ""
        raise InputError(
            f"{where}: has no column {', '.join(missing)}{has}; name each one's column "
            f"(--column {missing[0]}=NAME), or give every request one count (--column "
            "output_tokens=200)"
        )
    likely = [name for name in headings if re.search("(?i)model|deployment", name)]
    if likely and chosen["model"] is None and "model" not in choices:
        raise InputError(
            f"{where}: the column {likely[0][:40]!r} may name the model; say so (--column "
            "model=NAME), or have the requests shared out at random (--column model=)"
        )


def _cells(table: Table, source: str | int | None) -> list[Any]:
    """A field's cells, from a source as `_column` gives it. A blank cell is the empty string."""
    if not isinstance(source, str):
        return ["" if source is None else source] * len(table.rows)
    index = table.headings.index(source)
    return ["" if row[index] is None else row[index] for row in table.rows.values()]


def _second_block(blocks: object) -> str:
    """A conversation id from Mooncake's block hashes. The first is the shared system prompt."""
    return str(blocks[1]) if isinstance(blocks, list) and len(blocks) > 1 else ""


def _listed(headings: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in headings[:30])
