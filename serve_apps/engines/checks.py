"""Helpers for the engines' `roost doctor` checks: findings, trial runs and install commands."""

import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from placement.probes import Sample
from placement.protocol.failures import Cause, Failure
from serve_apps.engines.process.diagnosis import LOG_PATTERNS, LogPattern, diagnose
from serve_apps.engines.process.environment import PROBE_TIMEOUT_S, engine_environment, run_captured

Level = Literal["ok", "warning", "error"]
FIX = ("roost", "doctor", "--fix")


@dataclass(frozen=True, slots=True)
class Finding:
    """One line of the doctor's report."""

    level: Level
    subject: str
    message: str
    command: tuple[str, ...] = ()
    """The command that fixes the problem or, if none can, one that shows more about it."""
    fix: Callable[[], object] | None = None
    """What `--fix` calls. Raises `RoostError`."""
    changes_speed: bool = False
    """The fix changes the engine's speed, so the CPU is measured again afterwards."""


def trial_run(
    command: Sequence[str | Path],
    sample: Sample,
    log_patterns: tuple[LogPattern, ...] = LOG_PATTERNS,
) -> str | Failure:
    """Run an engine's command with every readable GPU visible. Return its output or its failure.

    `LD_BIND_NOW` resolves all symbols at start, which exposes faults that only a load would hit.
    """
    gpus = [gpu.key for gpu in sample.gpus if gpu.free_bytes is not None]
    try:
        ran = run_captured(command, engine_environment(gpus) | {"LD_BIND_NOW": "1"})
    except OSError as error:
        return Failure(cause=Cause.MISSING_ENGINE, message=f"It cannot be run: {error.strerror}.")
    except subprocess.TimeoutExpired:
        return Failure(cause=Cause.STALLED, message=f"It did not start within {PROBE_TIMEOUT_S} s.")
    output = ran.stdout.decode(errors="replace")
    if not ran.returncode:
        return output
    failure = diagnose("It", ran.returncode, output[-4096:], log_patterns, loaded=False)
    if failure.cause is Cause.CRASHED and output.strip():
        last = output.strip().splitlines()[-1][:300]
        return Failure(cause=failure.cause, message=f"{failure.message} Its last output: {last}")
    return failure


def install(python: Path | str, *packages: str, index: str | None = None) -> tuple[str, ...]:
    """The install command to show the user: pip, or uv if that Python has no pip.

    If `index` is given, the user's own indexes are ignored, because one of them may hold a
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
