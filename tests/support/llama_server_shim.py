"""The wheel's real server, run as a `llama-server` binary is: for machines that have none."""

import shlex
from pathlib import Path

from serve_apps.engines.llama_cpp.installed import wheel_program


def write_program(path: Path, shell: str) -> Path:
    path.write_text(f"#!/bin/sh\n{shell}\n")
    path.chmod(0o755)
    return path


def write_shim(folder: Path, before: str = "") -> Path:
    """`before` is shell that runs first."""
    run = f'exec {shlex.join(wheel_program().command)} "$@"'
    return write_program(folder / "llama-server", f"{before}\n{run}")
