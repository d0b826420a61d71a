"""SHA-256 digests of files, each computed once and again only when its file changes."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from placement.errors import ModelError
from placement.models.store.disk import Stamp, describe_os_error, short_key, stamp_of
from placement.storage.home import roost_home

_VERSION = 1
_CLOCK_TICK_S = 0.02

_known: dict[Path, tuple[Stamp, str]] = {}


def verify(path: Path, sha256: str) -> None:
    """Raises ModelError unless the file has this digest. The file is never touched."""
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


def combined(digests: Sequence[str]) -> str:
    """One file's own digest; for several, the digest of their digests, one to a line."""
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(f"{digest}\n" for digest in digests).encode()).hexdigest()


def digest_of(path: Path) -> str:
    if (digest := known_digest(path)) is not None:
        return digest
    # A write in the same clock tick as the last one would leave the stamp as it is.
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
            if record["version"] != _VERSION or Stamp(*record["stamp"]) != stamp:
                return None
            _known[path] = stamp, str(record["sha256"])
        except (OSError, ValueError, LookupError, TypeError):
            return None
    return _known[path][1]


def remember_digest(path: Path, stamp: Stamp, digest: str) -> None:
    """A record that cannot be written, or is torn, costs only another hashing."""
    _known[path] = stamp, digest
    record = _record_path(path)
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({"version": _VERSION, "stamp": stamp, "sha256": digest}))


def _record_path(path: Path) -> Path:
    return roost_home() / "digests" / f"{short_key(os.fspath(path))}.json"
