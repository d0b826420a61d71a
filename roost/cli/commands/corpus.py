"""`roost corpus`: run documents through a profile of a running Roost."""

import argparse
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, Literal, TextIO

from charset_normalizer import from_bytes

from fit.units import MiB, format_duration
from placement.errors import InputError
from roost.cli.options import add_json_option
from roost.client import Client, Refused, add_url_argument

MAX_JOBS = 256
MAX_DOCUMENT_BYTES = 16 * MiB
MAX_LINES_FILE_BYTES = 256 * MiB
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_NOT_PLAIN_TEXT = {
    b"%PDF-": "a PDF file",
    b"PK\x03\x04": "a Word or zip file",
    b"{\\rtf": "an RTF file",
}
_REFUSALS = ("invalid_request", "input_too_long", "context_length_exceeded", "request_too_large")


@dataclass(frozen=True, slots=True)
class Document:
    id: str
    text: str = ""
    problem: str | None = None
    """Why the document could not be read."""


@dataclass(frozen=True, slots=True)
class DocumentResult:
    id: str
    outcome: Literal["valid", "refused", "invalid", "failed"]
    """The input was `refused`, the output was `invalid`, or Roost `failed` to answer."""
    seconds: float = 0.0
    output: Any = None
    code: str | None = None
    message: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("profile", metavar="PROFILE", help="its name, or NAME@DIGEST")
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", type=Path, help="text files, folders or .jsonl files"
    )
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="a new file, for one JSON line per document"
    )
    parser.add_argument("--jobs", type=int, default=4, help="requests at once (default: 4)")
    add_json_option(parser)
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.jobs <= MAX_JOBS:
        raise InputError(f"--jobs: give a number from 1 to {MAX_JOBS}")
    documents, client = read_corpus(args.paths), Client(args.url)
    listed = client.model(args.profile)
    if "digest" not in listed:
        raise InputError(f"{args.profile} is a model; name one of the catalogue's `profiles`")
    # Name the digest, so that every document meets the same profile even if the catalogue changes.
    pinned = f"{listed['id']}@{listed['digest']}"
    work = partial(_run_document, client, pinned, listed["structured"])
    results, pool = [], ThreadPoolExecutor(args.jobs)
    with _create(args.out) as out:
        try:
            for result in pool.map(work, documents):
                results.append(result)
                print(json.dumps(asdict(result)), file=out, flush=True)
                if result.code:
                    print(f"{result.id}: {result.code}: {result.message}", file=sys.stderr)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    report = {"profile": pinned, **_summary(results)}
    if args.json:
        print(json.dumps(report))
    else:
        counts = (f"{report[key]} {key}" for key in ("valid", "refused", "invalid", "failed"))
        times = (f"{name} {format_duration(s)}" for name, s in report["latency"].items())
        print(f"{pinned}\n{len(results)} documents: {', '.join(counts)}")
        print(f"Latency: {', '.join(times) or 'nothing was answered'}")
    return 0 if report["valid"] == len(results) else 1


def _create(path: Path | None) -> TextIO:
    try:
        return path.open("x") if path else Path(os.devnull).open("w")
    except OSError as error:
        raise InputError(f"--out: {path}: {error.strerror}; name a new file") from None


def read_corpus(paths: Sequence[Path]) -> list[Document]:
    """Each file is a document, those under a folder included. So is each line of a .jsonl file."""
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


def _run_document(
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


def _summary(results: Sequence[DocumentResult]) -> dict[str, Any]:
    """The latency counts only documents that the model answered, whether validly or not."""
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
    for start, kind in _NOT_PLAIN_TEXT.items():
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
