"""File-system helpers of the store: free space, and cached SHA-256 digests.

A file is hashed once. Its digest is kept in memory and under `ROOST_HOME`, with the file's `Stamp`,
and is computed again only when the stamp changes.
"""

import errno
import hashlib
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fit.units import MiB, format_size
from placement.errors import ModelError
from placement.storage.home import roost_home

_SPARE_BYTES = 64 * MiB
"""Left free, so that logs and state can still be written."""
_DISK_ADVICE = (
    "free some, or point HF_HOME (downloads) or ROOST_HOME (conversions) at a larger disk"
)


class Stamp(NamedTuple):
    """A file's metadata, which changes whenever its content does: `ctime` cannot be set back."""

    size: int
    inode: int
    mtime_ns: int
    ctime_ns: int


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def short_key(*parts: object) -> str:
    """A digest of the parts' `repr`. Stored names depend on it, so the parts must not change."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def require_room(needs: Iterable[tuple[Path, int]]) -> None:
    """Raises `ModelError` unless each file system has room for the (path, bytes) needs on it."""
    folders: dict[int, Path] = {}
    totals: Counter[int] = Counter()
    for path, size_bytes in needs:
        folder = next(place for place in (path, *path.parents) if place.exists())
        device = folder.stat().st_dev
        folders.setdefault(device, folder)
        totals[device] += size_bytes
    for device, total in totals.items():
        free = shutil.disk_usage(folders[device]).free
        if total and total + _SPARE_BYTES > free:
            raise ModelError(
                f"not enough disk room: needs {format_size(total + _SPARE_BYTES)} in "
                f"{folders[device]}, which has {format_size(free)} free; {_DISK_ADVICE}"
            )


def describe_os_error(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full; {_DISK_ADVICE}, then try again: what was downloaded is kept"
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)


_RECORD_VERSION = 1
_CLOCK_TICK_S = 0.02

_known: dict[Path, tuple[Stamp, str]] = {}


def verify(path: Path, sha256: str) -> None:
    """Raises `ModelError` unless the file has this digest. Never changes or moves the file."""
    try:
        found = digest_of(path)
    except OSError as error:
        raise ModelError(describe_os_error(error)) from None
    if found != sha256.lower():
        raise ModelError(f"{path}: {describe_mismatch(found, sha256)}")


def describe_mismatch(found: str, pinned: str) -> str:
    return (
        f"its sha256 is {found}, not the pinned {pinned}; "
        "restore the right file, or correct `sha256` if you trust this one"
    )


def combined_digest(digests: Sequence[str]) -> str:
    """One file's own digest; for several, the digest of their digests, one to a line."""
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(f"{digest}\n" for digest in digests).encode()).hexdigest()


def digest_of(path: Path) -> str:
    if (digest := known_digest(path)) is not None:
        return digest
    # File times are coarse: a write in the same clock tick as the last would not change the stamp.
    # Wait for that tick to pass before hashing.
    if abs(time.time() - stamp_of(path).ctime_ns / 1e9) < _CLOCK_TICK_S:
        time.sleep(_CLOCK_TICK_S)
    stamp = stamp_of(path)
    digest = hash_file(path)
    if stamp_of(path) != stamp:
        raise ModelError(f"{path} changed while it was read; try again once it is complete")
    remember_digest(path, stamp, digest)
    return digest


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def known_digest(path: Path) -> str | None:
    """The digest if it is remembered and the file is unchanged. Reads none of the file."""
    stamp = stamp_of(path)
    if path not in _known or _known[path][0] != stamp:
        try:
            record = json.loads(_record_path(path).read_bytes())
            if record["version"] != _RECORD_VERSION or Stamp(*record["stamp"]) != stamp:
                return None
            _known[path] = stamp, str(record["sha256"])
        except (OSError, ValueError, LookupError, TypeError):
            return None
    return _known[path][1]


def remember_digest(path: Path, stamp: Stamp, digest: str) -> None:
    """Ignores write errors: a missing or partial record only means hashing the file again."""
    _known[path] = stamp, digest
    record = _record_path(path)
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(
            json.dumps({"version": _RECORD_VERSION, "stamp": stamp, "sha256": digest})
        )


def _record_path(path: Path) -> Path:
    return roost_home() / "digests" / f"{short_key(os.fspath(path))}.json"
