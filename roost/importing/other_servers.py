"""Carries over a server that is none of Roost's engines, as a command under `engines`."""

import os
from pathlib import Path

from fit.units import GiB, MiB
from placement.config.catalogue import EngineSettings
from placement.config.yaml_file import load_record
from placement.errors import InputError
from placement.probes import Prober
from serve_apps.engines.command_lines import Entry, Note, full_path

CONTAINERS = ("docker", "podman", "nerdctl")
WEIGHTS_FACTOR, OVERHEAD_BYTES = 1.25, 1 * GiB
"""A first guess at a server's memory. Roost raises the claim if it measures more."""


def as_command(
    command: list[str], env: Entry, health: str | None, devices: Entry, folder: Path, note: Note
) -> tuple[Entry, Entry]:
    """The engine's settings, and the model's keys. Raises `InputError`.

    The largest file or folder among the arguments is taken for the model.
    """
    program, *words = command
    if (name := Path(program).name) in CONTAINERS:
        raise InputError(f"it runs {name}, and Roost can neither measure nor stop a container")
    values = [word.partition("=")[2] if word.startswith("-") else word for word in words]
    sizes = [_size_bytes(full_path(value, folder)) if value else 0 for value in values]
    if not any(sizes):
        raise InputError(
            f"its command for {name} names no model file on this machine, so its memory is not "
            "known; add it by hand, as docs/reference/other-servers.md describes"
        )
    at = sizes.index(max(sizes))
    words[at] = words[at].removesuffix(values[at]) + "{model}"
    program = full_path(program, folder) if "/" in program else program
    settings = {"command": [program, *words], "env": env, "health": health}
    settings = {key: value for key, value in settings.items() if value}
    load_record(settings, EngineSettings)
    needed = f"{round((sizes[at] * WEIGHTS_FACTOR + OVERHEAD_BYTES) / MiB)}MiB"
    on_gpu = "gpus" in devices or (not devices and bool(Prober().sample({}).gpus))
    note("its `memory` is a guess from the size of its model; set it to the most that it takes")
    return settings, {
        "source": full_path(values[at], folder),
        "memory": {"gpu": needed, "ram": "2GiB"} if on_gpu else {"ram": needed},
        "gpus": devices.get("gpus"),
    }


def _size_bytes(path: str) -> int:
    """Of a file, or of those directly in a folder. A script is no model."""
    try:
        if Path(path).is_dir():
            return sum(file.stat().st_size for file in os.scandir(path) if file.is_file())
        return 0 if path.endswith((".py", ".sh")) else Path(path).stat().st_size
    except (OSError, ValueError):
        return 0
