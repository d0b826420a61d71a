"""Asks an engine's program about itself, once for each version of its file."""

import contextlib
import hashlib
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from placement.storage.files import replace_file
from placement.storage.home import roost_home

_TIMEOUT_S = 60


def remembered_output(program: Path, command: Sequence[str], env: Mapping[str, str]) -> str | None:
    """What `command` prints, or None if it fails. Kept until `program` or its folder changes."""
    try:
        file, folder = program.stat(), program.resolve().parent.stat()
        key = (command, file.st_ino, file.st_size, file.st_ctime_ns, folder.st_mtime_ns)
        memo = roost_home() / "engines" / f"v1-{hashlib.sha256(repr(key).encode()).hexdigest()}"
        if memo.is_file():
            return memo.read_text(encoding="utf-8")
        # llama.cpp loads backend libraries from the folder that it runs in.
        output = subprocess.run(
            command,
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_TIMEOUT_S,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    text = output.decode(errors="replace")
    with contextlib.suppress(OSError):
        replace_file(memo, text.encode())
    return text
