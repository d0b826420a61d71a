"""Gives this process's pages back to the kernel without changing what it would read from them."""

import ctypes
import os
import select
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_void_p

PAGE = os.sysconf("SC_PAGE_SIZE")
TRIM_BYTES = 2 << 20
"""The free space at the top of the heap that a loaded engine keeps."""
_MADV_DONTNEED = 4
_M_TRIM_THRESHOLD = -1
_BLOCK_BYTES = 512 << 10
"""Small enough to come from the heap."""

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (c_void_p, c_size_t, c_int)

Span = tuple[int, int]
"""An address and a size."""


def _table(name: str) -> list[bytes]:
    with open(f"/proc/self/{name}", "rb") as table:  # noqa: PTH123 - pathlib is large
        return table.read().splitlines()


def _span(line: bytes) -> Span:
    start, end = (int(bound, 16) for bound in line.split(None, 1)[0].split(b"-"))
    return start, end - start


def writable_spans(path: str) -> Iterator[Span]:
    """Where a loaded library keeps its variables."""
    ending = os.fsencode(os.path.realpath(path))
    return (_span(line) for line in _table("maps") if line.endswith(ending) and b" rw-p " in line)


def zero(address: int, size: int) -> None:
    """Fill private, anonymous memory with zeros, which take no RAM until they are written."""
    head = min(size, -address % PAGE)
    whole = (size - head) // PAGE * PAGE
    if _libc.madvise(address + head, whole, _MADV_DONTNEED):
        whole = 0
    ctypes.memset(address, 0, head)
    ctypes.memset(address + head + whole, 0, size - head - whole)


def grow_heap(size: int, until_readable: int) -> None:
    """Have the kernel supply this much free heap now, so that a load need not wait for it."""
    _libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)
    blocks: list[bytes] = []
    while len(blocks) * _BLOCK_BYTES < size and not select.select([until_readable], [], [], 0)[0]:
        blocks.append(b"." * _BLOCK_BYTES)


def trim_heap() -> None:
    _libc.mallopt(_M_TRIM_THRESHOLD, TRIM_BYTES)
    _libc.malloc_trim(0)


class FilePages:
    """Pages that are exact copies of a file's: model weights, and libraries' code and constants.

    Unmapped, they stay in the page cache for as long as the kernel has no better use for the RAM,
    and come back by themselves when they are touched. Make it before loading a model, which would
    slow its survey of the libraries.
    """

    def __init__(self) -> None:
        self._libraries = set()
        heading = b""
        for line in _table("smaps"):
            if not line[:1].isupper():
                heading = line
            elif line.startswith(b"Anonymous:") and line.split()[1] == b"0":
                # A read-only mapping with private pages was changed by the linker.
                _, access, _, _, inode, *_ = heading.split()
                if access in (b"r--p", b"r-xp") and inode != b"0":
                    self._libraries.add(heading)

    def release(self) -> None:
        """Also gives back the heap's free pages."""
        _libc.malloc_trim(0)
        spans = [
            _span(line)
            for line in _table("maps")
            if line in self._libraries or (b" r--s " in line and b" /dev/nvidia" not in line)
        ]
        for address, size in spans:
            _libc.madvise(address, size, _MADV_DONTNEED)
