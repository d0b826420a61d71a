"""`roost corpus`: run documents through a profile of a running Roost."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TextIO

from fit.units import format_duration
from placement.errors import InputError
from roost.cli.corpus import read_corpus, run_document, summary
from roost.client import Client, add_url_argument

MAX_JOBS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("profile", metavar="PROFILE", help="its name, or NAME@DIGEST")
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", type=Path, help="text files, folders or .jsonl files"
    )
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="a new file for a line of JSON each"
    )
    parser.add_argument("--jobs", type=int, default=4, help="requests at once (default: 4)")
    parser.add_argument("--json", action="store_true")
    add_url_argument(parser)


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.jobs <= MAX_JOBS:
        raise InputError(f"--jobs: give a number from 1 to {MAX_JOBS}")
    documents, client = read_corpus(args.paths), Client(args.url)
    listed = client.model(args.profile)
    if "digest" not in listed:
        raise InputError(f"{args.profile} is a model; name one of the catalogue's `profiles`")
    # One digest serves the whole run, even if the catalogue changes meanwhile.
    pinned = f"{listed['id']}@{listed['digest']}"
    work = partial(run_document, client, pinned, listed["structured"])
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
    report = {"profile": pinned, **summary(results)}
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
