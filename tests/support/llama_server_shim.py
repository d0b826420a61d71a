"""The wheel's real server, run as a `llama-server` binary is: for machines that have none."""

import signal
import sys
from importlib.util import find_spec
from pathlib import Path


def write_program(path: Path, shell: str) -> Path:
    path.write_text(f"#!/bin/sh\n{shell}\n")
    path.chmod(0o755)
    return path


def write_shim(folder: Path, before: str = "") -> Path:
    """`before` is shell that runs first."""
    root = Path(__file__).parents[2]
    run = f'PYTHONPATH="{root}" exec "{sys.executable}" -m {__name__} "$@"'
    return write_program(folder / "llama-server", f"{before}\n{run}")


if __name__ == "__main__":
    from serve_apps.engines.llama_server.launcher import Embedded

    engine = Embedded(str(next(Path(find_spec("xllamacpp").origin).parent.glob("*.so"))))
    server = engine.wheel.Server(engine.parse(sys.argv[1:]))
    signal.pause()
