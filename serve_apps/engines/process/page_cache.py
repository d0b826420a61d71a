"""Reads a model's files into the page cache ahead of the engine that will map them."""

import contextlib
import os
import threading
from pathlib import Path

from placement.models.records import ModelFiles
from placement.probes.host import Cgroup, ram_pool

_reading: set[tuple[Path, bool]] = set()
"""The reads in progress: each model's path, and whether it has the default budget."""


def read_ahead(files: ModelFiles, budget_bytes: int | None = None) -> None:
    """Start reading the files in a background thread, up to `budget_bytes`.

    The default budget is half the available RAM, beyond which the read would evict its own pages.
    """
    if (key := (files.path, budget_bytes is None)) not in _reading:
        _reading.add(key)
        threading.Thread(target=_read, args=(files, budget_bytes, key), daemon=True).start()


def _read(files: ModelFiles, budget_bytes: int | None, key: tuple[Path, bool]) -> None:
    if budget_bytes is None:
        budget_bytes = (ram_pool(Path("/"), Cgroup(Path("/")), None).free_bytes or 0) // 2
    with contextlib.suppress(OSError), Path(os.devnull).open("wb") as sink:
        for path in filter(None, (*files.weights, files.projector, files.draft)):
            with path.open("rb") as file:
                while sent := os.sendfile(sink.fileno(), file.fileno(), None, budget_bytes):
                    budget_bytes -= sent
    _reading.discard(key)
