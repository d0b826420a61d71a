"""Runs an engine's code without a model, to meet now the faults that a load would meet."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from placement.failures import Cause, Failure
from placement.probes import Sample
from serve_apps.engines.diagnosis import SIGNS, Sign, diagnose
from serve_apps.engines.environment import engine_environment

_TIMEOUT_S = 60


def trial(
    command: Sequence[str | Path], sample: Sample, signs: tuple[Sign, ...] = SIGNS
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
