"""The store's dealings with the file system: stamps, locks and free room."""

import errno
import hashlib
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fit.units import MiB, format_size
from placement.errors import ModelError

_SPARE_BYTES = 64 * MiB
"""Left free, so that logs and state can still be written."""
_MEND = "free some, or point HF_HOME (downloads) or ROOST_HOME (conversions) at a larger disk"


class Stamp(NamedTuple):
    """Changes whenever the file does: `ctime` cannot be set back."""

    size: int
    inode: int
    mtime_ns: int
    ctime_ns: int


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def short_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def require_room(needs: Iterable[tuple[Path, int]]) -> None:
    """Needs that fall on one file system are added together."""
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
                f"{folders[device]}, which has {format_size(free)} free; {_MEND}"
            )


@contextmanager
def exclusively(lock_path: Path) -> Iterator[None]:
    """Waits for other threads and processes. A holder that dies releases the lock."""
    from filelock import FileLock

    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock_path):
        yield


def describe_os_error(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full; {_MEND}, then try again: what was downloaded is kept"
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)
