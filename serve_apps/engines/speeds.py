"""The stored measurements of `roost selftest`, one file for each build and kind of machine."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from fit.snapshot import Speeds
from placement.probes.cgroup import Cgroup
from placement.probes.host import usable_cores
from placement.storage.files import replace_file
from placement.storage.home import roost_home


@dataclass(frozen=True, slots=True)
class _Stored:
    version: Literal[1]
    speeds: Speeds


def speeds_key(program: Path, cpu_kind: str) -> str:
    """Changes with the program's file, the kind of CPU and the number of cores."""
    file, root = program.stat(), Path("/")
    identity = (file.st_size, file.st_mtime_ns, cpu_kind, usable_cores(root, Cgroup(root)))
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def stored_speeds(key: str) -> Speeds | None:
    """A file that is damaged, or of a later format, counts as absent."""
    try:
        speeds = msgspec.json.decode(_path(key).read_bytes(), type=_Stored).speeds
    except (OSError, msgspec.DecodeError):
        return None
    rates = [min(row.prefill_bytes_s, row.decode_bytes_s) for row in speeds.cpu + speeds.gpus]
    return speeds if all(rate > 0 for rate in rates) else None


def store_speeds(key: str, speeds: Speeds) -> None:
    replace_file(_path(key), msgspec.json.encode(_Stored(1, speeds)))


def _path(key: str) -> Path:
    return roost_home() / "speeds" / f"{key}.json"
