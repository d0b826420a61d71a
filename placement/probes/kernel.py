"""Reads small files under /proc and /sys, without the cost of a buffered file object."""

import os


def read(path: str) -> bytes:
    """Empty if the file cannot be read, as when a process has ended or a controller is absent."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 16384)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def figure(table: bytes, label: bytes) -> int | None:
    """The number on the line that starts with `label`, which includes its colon or space."""
    _, found, rest = (b"\n" + table).partition(b"\n" + label)
    return int(rest.split(None, 1)[0]) if found else None
