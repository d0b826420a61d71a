"""Reads a model into the page cache ahead of its engine."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from fit.units import MiB

# The kernel cuts each request for read-ahead to the device's own limit, which may be this small.
_STEP_BYTES = MiB // 8


def read_ahead(paths: Sequence[Path]) -> None:
    """Blocks. Stops at half the available RAM, past which it would push out its own pages."""
    budget_bytes = psutil.virtual_memory().available // 2
    for path in paths:
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
            size_bytes = min(os.fstat(file.fileno()).st_size, budget_bytes)
            budget_bytes -= size_bytes
            for offset in range(0, size_bytes, _STEP_BYTES):
                os.posix_fadvise(file.fileno(), offset, _STEP_BYTES, os.POSIX_FADV_WILLNEED)
