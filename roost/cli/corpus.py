"""A corpus of documents, and what becomes of each in a profile."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any, Literal

from charset_normalizer import from_bytes

from fit.units import MiB
from placement.errors import InputError
from roost.client import Client, Refused

MAX_DOCUMENT_BYTES = 16 * MiB
MAX_LINES_FILE_BYTES = 256 * MiB
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_PACKED = {b"%PDF-": "a PDF file", b"PK\x03\x04": "a Word or zip file", b"{\\rtf": "an RTF file"}
_REFUSALS = ("invalid_request", "input_too_long", "context_length_exceeded", "request_too_large")


@dataclass(frozen=True, slots=True)
class Document:
    id: str
    text: str = ""
    problem: str | None = None
    """Why it has no text."""


@dataclass(frozen=True, slots=True)
class DocumentResult:
    id: str
    outcome: Literal["valid", "refused", "invalid", "failed"]
    """The input was `refused`, the output was `invalid`, or Roost `failed` to answer."""
    seconds: float = 0.0
    output: Any = None
    code: str | None = None
    message: str | None = None


def read_corpus(paths: Sequence[Path]) -> list[Document]:
    """A folder stands for its files, and a `.jsonl` file for its lines."""
    documents: list[Document] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: there is no such file or folder")
        for file in _files(path) if path.is_dir() else [path]:
            lines = file.suffix.lower() == ".jsonl"
            try:
                text = _text(file, MAX_LINES_FILE_BYTES if lines else MAX_DOCUMENT_BYTES)
            except ValueError as error:
                documents.append(Document(str(file), problem=str(error)))
            else:
                documents += _lines(file, text) if lines else [Document(str(file), text)]
    if not documents:
        raise InputError(f"{', '.join(map(str, paths))}: there are no documents")
    return documents


def run_document(
    client: Client, profile: str, structured: bool, document: Document
) -> DocumentResult:
    if document.problem:
        return DocumentResult(document.id, "refused", code="unreadable", message=document.problem)
    request = {"model": profile, "messages": [{"role": "user", "content": document.text.strip()}]}
    began = time.monotonic()
    try:
        text = client.chat(request)["choices"][0]["message"]["content"]
    except Refused as refusal:
        code, message = refusal.error["code"], refusal.error["message"]
        seconds = time.monotonic() - began
        if code in _REFUSALS:
            return DocumentResult(document.id, "refused", seconds, None, code, message)
        if code.startswith("output_"):
            return DocumentResult(document.id, "invalid", seconds, None, code, message)
        return DocumentResult(document.id, "failed", seconds, None, code, message)
    return DocumentResult(
        document.id, "valid", time.monotonic() - began, json.loads(text) if structured else text
    )


def summary(results: Sequence[DocumentResult]) -> dict[str, Any]:
    """Latency is of the documents that the model answered, well or badly."""
    counts = Counter(result.outcome for result in results)
    times = sorted(r.seconds for r in results if r.outcome in ("valid", "invalid"))
    ranks = {"p50": 0.5, "p95": 0.95, "max": 1.0} if times else {}
    return {
        "documents": len(results),
        **{name: counts[name] for name in ("valid", "refused", "invalid", "failed")},
        "codes": dict(Counter(result.code for result in results if result.code)),
        "latency": {name: times[ceil(rank * len(times)) - 1] for name, rank in ranks.items()},
    }


def _files(folder: Path) -> Iterator[Path]:
    for file in sorted(folder.rglob("*")):
        if file.is_file() and not any(p.startswith(".") for p in file.relative_to(folder).parts):
            yield file


def _text(path: Path, limit_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limit_bytes + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    if len(content) > limit_bytes:
        raise ValueError(f"it is larger than the limit of {limit_bytes // MiB} MiB")
    for start, kind in _PACKED.items():
        if content.startswith(start):
            raise ValueError(f"it is {kind}; save it as plain text")
    if (decoded := from_bytes(content, cp_isolation=ENCODINGS).best()) is None:
        raise ValueError("it is not text; save it as UTF-8")
    return str(decoded).replace("\r\n", "\n").replace("\r", "\n")


def _lines(path: Path, text: str) -> Iterator[Document]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        match record:
            case {"text": str(content)}:
                yield Document(str(record.get("id", f"{path}:{number}")), content)
            case _:
                problem = 'it is not a line like {"id": "a", "text": "..."}'
                yield Document(f"{path}:{number}", problem=problem)
