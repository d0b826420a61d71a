"""What the doctor reports."""

import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from placement.probes import Sample
from placement.protocol.failures import Cause, Failure
from serve_apps.engines.process.diagnosis import SIGNS, LogPattern, diagnose
from serve_apps.engines.process.environment import engine_environment

Level = Literal["ok", "warning", "error"]
FIX = ("roost", "doctor", "--fix")


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    subject: str
    message: str
    command: tuple[str, ...] = ()
    """The command that mends it, or else the one that shows more."""
    mend: Callable[[], object] | None = None
    """What `--fix` calls. Raises `RoostError`."""
    changes_speed: bool = False
    """The machine is to be measured again after the mend."""


# JOINED from trials.py:
# Runs an engine's code without a model, to meet now the faults that a load would meet.

_TIMEOUT_S = 60


def trial(
    command: Sequence[str | Path], sample: Sample, signs: tuple[LogPattern, ...] = SIGNS
) -> str | Failure:
    """What it prints in an engine's environment with every readable GPU, or why it fails."""
    gpus = [gpu.key for gpu in sample.gpus if gpu.free_bytes is not None]
    try:
        ran = subprocess.run(
            command,
            env=engine_environment(gpus) | {"LD_BIND_NOW": "1"},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_TIMEOUT_S,
        )
    except OSError as error:
        return Failure(cause=Cause.MISSING_ENGINE, message=f"It cannot be run: {error.strerror}.")
    except subprocess.TimeoutExpired:
        return Failure(cause=Cause.STALLED, message=f"It did not start within {_TIMEOUT_S} s.")
    output = ran.stdout.decode(errors="replace")
    if not ran.returncode:
        return output
    failure = diagnose("It", ran.returncode, output[-4096:], signs, loaded=False)
    if failure.cause is Cause.CRASHED and output.strip():
        last = output.strip().splitlines()[-1][:300]
        return Failure(cause=failure.cause, message=f"{failure.message} Its last words: {last}")
    return failure


# JOINED from installers.py:
# Commands that reinstall a package into a given Python's environment.


def install(python: Path | str, *packages: str, index: str | None = None) -> tuple[str, ...]:
    """With pip, or with uv for an environment that has no pip, as those that uv makes.

    An `index` is the only place looked in, whatever the user's settings add: another may hold a
    different build under the same name and version.
    """
    has_pip = any(Path(python).parent.glob("pip*"))
    tool: tuple[str, ...]
    if has_pip or not shutil.which("uv"):
        tool, alone = (str(python), "-m", "pip", "install"), "--isolated"
    else:
        tool, alone = ("uv", "pip", "install", "--python", str(python)), "--no-config"
    source = (alone, "--only-binary", ":all:", "--index-url", index) if index else ()
    return (*tool, *source, *packages)


def reinstall(python: Path | str, *packages: str) -> tuple[str, ...]:
    """Replace these packages and leave all others as they are."""
    return install(python, "--force-reinstall", "--no-deps", *packages)
