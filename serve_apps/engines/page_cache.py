"""Gets models' files into the page cache, in huge pages where the kernel can.

Parking unmaps every page of a model and waking maps each again. With 2 MiB pages there are 512
times fewer. A kernel or file system that lacks them refuses the advice, and nothing is lost.
"""

import contextlib
import ctypes
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int, c_long, c_size_t, c_void_p
from pathlib import Path

import psutil

from fit.units import MiB

_HUGE_BYTES = 2 * MiB
_MADV_DONTNEED, _MADV_HUGEPAGE, _MADV_POPULATE_READ, _MADV_COLLAPSE = 4, 14, 22, 25
_REFUSALS = 8
"""Tries in a row after which huge pages are taken to be unavailable."""

# Unlike the mmap module, ctypes lets the event loop run while a call waits for the disk.
_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_libc.mmap.restype = c_long
_libc.munmap.argtypes = (c_void_p, c_size_t)
_libc.madvise.argtypes = (c_void_p, c_size_t, c_int)


class PageCache:
    """Each call returns at once, and works in a thread that maps 2 MiB at a time."""

    def __init__(self) -> None:
        self._quiet = threading.Event()
        self._closed = False
        self._jobs: set[object] = set()

    def read_ahead(self, paths: Sequence[Path]) -> None:
        self._begin(self._read, tuple(paths))

    def gather(self, paths: Sequence[Path]) -> None:
        """Move files that are cached in small pages to huge ones, whenever the node is quiet."""
        self._begin(self._gather, tuple(paths))

    def set_quiet(self, quiet: bool) -> None:
        if quiet or self._closed:
            self._quiet.set()
        else:
            self._quiet.clear()

    def close(self) -> None:
        self._closed = True
        self._quiet.set()

    def _begin(self, work: Callable[[Sequence[Path]], None], paths: tuple[Path, ...]) -> None:
        def run() -> None:
            try:
                work(paths)
            finally:
                self._jobs.discard((work, paths))

        if (work, paths) not in self._jobs:
            self._jobs.add((work, paths))
            threading.Thread(target=run, name="page-cache", daemon=True).start()

    def _read(self, paths: Sequence[Path]) -> None:
        for address, size, huge in self._pieces(paths):
            # With huge pages one fault reads the whole piece, and costs little if it is cached.
            _libc.madvise(address, 1 if huge else size, _MADV_POPULATE_READ)

    def _gather(self, paths: Sequence[Path]) -> None:
        refusals = 0
        for address, size, _ in self._pieces(paths):
            self._quiet.wait()
            if size == _HUGE_BYTES and not self._closed:
                refusals = refusals + 1 if _libc.madvise(address, size, _MADV_COLLAPSE) else 0
            if refusals == _REFUSALS:
                return

    def _pieces(self, paths: Sequence[Path]) -> Iterator[tuple[int, int, bool]]:
        """Stops at half the available RAM, past which reading would push out its own pages."""
        budget_bytes = psutil.virtual_memory().available // 2
        for path in paths:
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
                size = min(os.fstat(file.fileno()).st_size, budget_bytes)
                budget_bytes -= size
                start = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
                if start == -1:
                    continue
                try:
                    huge = _libc.madvise(start, size, _MADV_HUGEPAGE) == 0
                    for address in range(start, start + size, _HUGE_BYTES):
                        if self._closed:
                            return
                        piece_bytes = min(_HUGE_BYTES, start + size - address)
                        yield address, piece_bytes, huge
                        _libc.madvise(address, piece_bytes, _MADV_DONTNEED)
                finally:
                    _libc.munmap(start, size)
