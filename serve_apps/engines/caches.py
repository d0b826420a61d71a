"""Two caches under `ROOST_HOME`: what an engine's program prints, and its measured speeds.

Their file names are digests of a `repr()`, which test_stored_keys.py pins.
"""

import contextlib
import hashlib
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from fit.snapshot import Speeds
from placement.probes.host import Cgroup, usable_cores
from placement.storage.files import replace_file
from placement.storage.home import roost_home
from serve_apps.engines.process.environment import run_captured


def cached_output(program: Path, command: Sequence[str], env: Mapping[str, str]) -> str | None:
    """What `command` prints, or None if it fails. Cached until `program` or its folder changes."""
    try:
        file, folder = program.stat(), program.resolve().parent.stat()
        key = (command, file.st_ino, file.st_size, file.st_ctime_ns, folder.st_mtime_ns)
        cached = roost_home() / "engines" / f"v1-{hashlib.sha256(repr(key).encode()).hexdigest()}"
        if cached.is_file():
            return cached.read_text(encoding="utf-8")
        ran = run_captured(command, env)
        ran.check_returncode()
    except (OSError, subprocess.SubprocessError):
        return None
    text = ran.stdout.decode(errors="replace")
    with contextlib.suppress(OSError):
        replace_file(cached, text.encode())
    return text


@dataclass(frozen=True, slots=True)
class _SpeedsFile:
    version: Literal[1]
    speeds: Speeds


def speeds_key(program: Path, cpu_kind: str) -> str:
    """Identify a build on a machine: by the program's file, the CPU kind and the core count."""
    file, root = program.stat(), Path("/")
    identity = (file.st_size, file.st_mtime_ns, cpu_kind, usable_cores(root, Cgroup(root)))
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def stored_speeds(key: str) -> Speeds | None:
    """What `roost selftest` measured. None if the file is missing, damaged or of a later format."""
    try:
        speeds = msgspec.json.decode(_speeds_path(key).read_bytes(), type=_SpeedsFile).speeds
    except (OSError, msgspec.DecodeError):
        return None
    rates = [min(row.prefill_bytes_s, row.decode_bytes_s) for row in speeds.cpu + speeds.gpus]
    return speeds if all(rate > 0 for rate in rates) else None


def store_speeds(key: str, speeds: Speeds) -> None:
    replace_file(_speeds_path(key), msgspec.json.encode(_SpeedsFile(1, speeds)))


def _speeds_path(key: str) -> Path:
    return roost_home() / "speeds" / f"{key}.json"
