"""Reads a trace file into a table. It takes CSV, as spreadsheets save it, and JSON."""

import csv
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator, Mapping, Sequence
from io import StringIO
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fit.units import MiB
from placement.errors import InputError

MAX_FILE_BYTES = 256 * MiB
MAX_KEYS = 500
HEADER_LINES = 50
"""How far down the header is looked for."""


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Mapping[Any, Sequence[Any]]
    """By line number, each with a cell for every heading. A blank cell is "" or None."""


def read_table(path: Path | str, known_in: Callable[[Sequence[str]], int]) -> Table:
    """The header is the line in which `known_in` counts the most names of columns."""
    text = _text(path)
    if re.search(r"^\s*(\{\s*\"|\[\s*\{)", text[:4096], re.MULTILINE):
        return _json(path, text)
    return _csv(path, text, known_in)


def _text(path: Path | str) -> str:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES // MiB} MiB")
    marked = content.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if marked else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: is not UTF-8 text; save it as CSV in UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path}: holds NUL bytes, so it is not text; save it as CSV in UTF-8")
    return StringIO(text, newline=None).read()


def _json(path: Path | str, text: str) -> Table:
    """One object on each line, or one array of them."""
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    records: dict[int, dict[str, Any]] = {}
    number = 1
    try:
        whole = text.lstrip().startswith("[")
        parts: list[Any] = text.split("\n")
        if whole:
            parts = msgspec.json.decode(text, type=list[msgspec.Raw])
        for number, part in enumerate(parts, start=1):
            if whole or str(part).strip():
                records[number] = dict(_flattened(decode(part)))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}:{number}: {error}; write one JSON object on each line") from None
    headings = list({key: None for record in records.values() for key in record})
    if len(headings) > MAX_KEYS:
        raise InputError(f"{path}: has over {MAX_KEYS} different keys; keep the requests' own")
    return Table(headings, {at: [*map(record.get, headings)] for at, record in records.items()})


def _flattened(record: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A nested key is named `outer.inner`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", each) for inner, each in value.items())
        else:
            yield key, value


def _csv(path: Path | str, text: str, known_in: Callable[[Sequence[str]], int]) -> Table:
    lines = enumerate(islice(StringIO(text), HEADER_LINES), start=1)
    headers = [
        (number, delimiter, next(csv.reader([line[:10_000]], delimiter=delimiter), []))
        for (number, line), delimiter in product(lines, ",;\t|")
    ]
    above, delimiter, names = max(
        headers, key=lambda each: (known_in(each[2]), len(each[2]) > 2), default=(0, ",", [])
    )
    names, rows = [name.strip() for name in names], {}
    csv.field_size_limit(MAX_FILE_BYTES)  # A gateway's log may hold whole prompts.
    body = islice(StringIO(text), above, None)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for written in reader:
            cells, number = [cell.strip() for cell in written], above + reader.line_num
            # Files that were joined repeat their header.
            if not any(cells) or cells == names or cells[0].startswith("# "):
                continue
            if any(cells[len(names) :]):
                raise InputError(
                    f"{path}:{number}: has more cells than its header's {len(names)}; "
                    f"quote a value that holds {delimiter!r}"
                )
            rows[number] = cells + [""] * (len(names) - len(cells))
    except csv.Error as error:
        raise InputError(
            f"{path}:{max(rows, default=above) + 1}: is not valid CSV: {error}"
        ) from None
    return Table(names, rows)
