"""Trace files: Roost's CSV however a spreadsheet saved it, Azure's CSV, and Mooncake's JSONL."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from io import StringIO
from math import isfinite
from pathlib import Path
from typing import Annotated

import msgspec
from charset_normalizer import from_bytes

from fit.units import MiB
from placement.errors import InputError
from placement.simulator.requests import Arrival

MAX_FILE_BYTES = 256 * MiB
MAX_TOKENS = 100_000_000
MAX_TIME_S = 1e10
HEADER = "time_s,model,input_tokens,output_tokens"
HEADER_LINES = 50
"""How far down the header is looked for."""

_COLUMNS = {
    "times": "time_s",
    "timestamp": "time_s",
    "model": "model",
    "inputtokens": "input_tokens",
    "contexttokens": "input_tokens",
    "outputtokens": "output_tokens",
    "generatedtokens": "output_tokens",
    "conversation": "conversation",
}
_REQUIRED = ("time_s", "input_tokens", "output_tokens")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,.'\u2019\s]\d{3})+")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")

Row = tuple[int, dict[str, str]]
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class _MooncakeRow(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=MAX_TIME_S * 1000)]
    """Milliseconds."""
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int] = []
    model: str = ""


def read_trace(path: Path | str) -> list[Arrival]:
    """Rows in order of time from 0, with an empty model where none is named. Raises InputError."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES // MiB} MiB")
    if (decoded := from_bytes(content).best()) is None:
        raise InputError(f"{path}: is not text; save it as CSV with the columns {HEADER}")
    text = str(decoded)
    read = _mooncake if re.search(r"^\s*[{\[]\s*[{\"]", text[:4096], re.M) else _csv
    if not (rows := sorted(read(path, text), key=lambda row: row.time_s)):
        raise InputError(f"{path}: holds no requests; add a row for each under its header")
    first_s = rows[0].time_s
    return (
        [row._replace(time_s=round(row.time_s - first_s, 6)) for row in rows] if first_s else rows
    )


def write_trace(path: Path | str, trace: Iterable[Arrival]) -> None:
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(Arrival._fields)
        writer.writerows((f"{row.time_s:.6f}", *row[1:]) for row in trace)


def _mooncake(path: Path | str, text: str) -> Iterator[Arrival]:
    decode = msgspec.json.Decoder(_MooncakeRow, strict=False).decode
    for number, line in enumerate(StringIO(text, newline=None), start=1):
        try:
            row = decode(line) if line.strip() else None
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"{path}:{number}: {error}; each line needs one object with timestamp, "
                "input_length and output_length"
            ) from None
        if row:
            # The first block is a system prompt that all share. The second tells who is talking.
            talk = str(row.hash_ids[1]) if len(row.hash_ids) > 1 else ""
            yield Arrival(
                row.timestamp / 1000, row.model, row.input_length, row.output_length, talk
            )


def _csv(path: Path | str, text: str) -> Iterator[Arrival]:
    rows = _table(path, text)
    seconds = _time_reader([cells["time_s"] for _, cells in rows])
    for number, cells in rows:
        column = "time_s"
        try:
            time_s = seconds(cells[column])
            input_tokens = _tokens(cells[column := "input_tokens"])
            output_tokens = _tokens(cells[column := "output_tokens"])
        except ValueError as error:
            raise InputError(f"{path}:{number}: {column}: {cells[column][:40]!r} {error}") from None
        model, conversation = cells.get("model", ""), cells.get("conversation", "")
        yield Arrival(time_s, model, input_tokens, output_tokens, conversation)


def _table(path: Path | str, text: str) -> list[Row]:
    """The known cells of each row under the header, with its line number."""
    lines = StringIO(text, newline=None).readlines()
    at, delimiter, names = _header(path, lines)
    reader = csv.reader(lines[at + 1 :], delimiter=delimiter, skipinitialspace=True)
    known = [(index, name) for index, name in enumerate(names) if name]
    rows = []
    try:
        for cells in reader:
            number = at + 1 + reader.line_num
            if not "".join(cells).strip() or cells[0].startswith("# "):
                continue
            if len(cells) <= known[-1][0] or "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{path}:{number}: has {len(cells)} cells under a header of {len(names)}; "
                    f"give every column, and quote a value that holds {delimiter!r}"
                )
            row = {name: cells[index].strip() for index, name in known}
            if (
                row["time_s"][:1].isdigit() or _column(row["time_s"]) != "time_s"
            ):  # Or a new header.
                rows.append((number, row))
    except csv.Error as error:
        raise InputError(f"{path}:{at + 1 + reader.line_num}: not valid CSV: {error}") from None
    return rows


def _header(path: Path | str, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    nearest: list[str] = []
    for at, line in enumerate(lines[:HEADER_LINES]):
        for delimiter in ",;\t|":
            names = list(map(_column, next(csv.reader([line[:10_000]], delimiter=delimiter), [])))
            if all(name in names for name in _REQUIRED):
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise InputError(f"{path}:{at + 1}: two columns give {twice[0]}; remove one")
                return at, delimiter, names
            nearest = max(nearest, [name for name in names if name], key=len)
    missing = ", ".join(name for name in _REQUIRED if name not in nearest)
    raise InputError(f"{path}: has no column {missing}; its header should be {HEADER}")


def _column(heading: str) -> str:
    return _COLUMNS.get(re.sub(r"[^a-z]", "", heading.lower()), "")


def _tokens(cell: str) -> int:
    if not cell.isdigit():
        grouped = _GROUPED.fullmatch(cell)
        cell = re.sub(r"\D", "", cell) if grouped else cell.replace(",", ".")
    count = _number(cell, "is not a count of tokens; write a whole number")
    if not (count.is_integer() and 0 <= count <= MAX_TOKENS):
        raise ValueError(f"is not a count of tokens; write a whole number from 0 to {MAX_TOKENS:,}")
    return int(count)


def _time_reader(cells: Sequence[str]) -> Callable[[str], float]:
    """A column's cells together tell whether it holds dates, and what its commas mean."""
    if cells and _DATE.match(cells[0]):
        return _moment
    commas = [cell for cell in cells if "," in cell]
    decimal_comma = any(c.rfind(",") > c.rfind(".") and not _GROUPED.fullmatch(c) for c in commas)
    unclear = not decimal_comma and not any("." in cell for cell in cells)

    def seconds(cell: str) -> float:
        if "," in cell and unclear:
            raise ValueError("could be a fraction or thousands; write it with a decimal point")
        if decimal_comma and "." in cell and not _GROUPED.fullmatch(cell.partition(",")[0]):
            raise ValueError("has a decimal point, but other rows have commas; use one of them")
        if commas or not cell.replace(".", "").isdigit():
            cell = re.sub(r"[.'\u2019\s]" if decimal_comma else r"[,'\u2019\s]", "", cell)
        value = _number(
            cell.replace(",", "."), "is not a time; write seconds, or a date as 2025-01-31 09:30:00"
        )
        if not 0 <= value <= MAX_TIME_S:
            raise ValueError(f"is out of range; write seconds from 0 to {MAX_TIME_S:,.0f}")
        return value

    return seconds


def _number(cell: str, problem: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        raise ValueError(problem) from None
    if not isfinite(value):
        raise ValueError(problem)
    return value


def _moment(cell: str) -> float:
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise ValueError("is not a date; write one like 2025-01-31 09:30:00.25") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
