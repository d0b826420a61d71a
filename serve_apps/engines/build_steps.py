"""Runs the commands of a build or an install, with output in a log and progress on stderr."""

import contextlib
import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Never

from tqdm import tqdm

from fit.units import format_size
from placement.errors import RoostError

_NINJA_STATUS = re.compile(r"\[(\d+)/(\d+)\] ")
_ERROR_LINE = re.compile(r"\berror\b|No space left|Killed", re.IGNORECASE)


class BuildFailed(RoostError):
    """A build or install failed. The previous engine, if any, stays in use."""


def say(message: str) -> None:
    print(f"roost: {message}", file=sys.stderr, flush=True)


def require_disk(subject: str, folder: Path, need_bytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < need_bytes:
        sizes = f"needs {format_size(need_bytes)} in {folder}, which has {format_size(free)}"
        raise BuildFailed(f"{subject} {sizes}. Free some room, or set ROOST_HOME.")


def uses_uv() -> bool:
    """Whether to install with uv, whose environments have no pip."""
    return importlib.util.find_spec("pip") is None and shutil.which("uv") is not None


def pip_install(python: str | Path) -> tuple[str | Path, ...]:
    """The start of a command that installs packages for `python`, which needs no pip of its own."""
    if uses_uv():
        return ("uv", "pip", "install", "--python", python)
    return (sys.executable, "-m", "pip", "--python", python, "install", "--no-user")


def run_step(
    doing: str, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
) -> None:
    """Run one command. `doing` describes it, such as "compiling". Raises `BuildFailed`."""
    say(doing)
    lines = []
    with log.open("a", encoding="utf-8", buffering=1) as file, contextlib.ExitStack() as stack:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        stack.enter_context(process)
        # If this is interrupted, terminating the program also stops its compilers.
        stack.callback(process.wait)
        stack.callback(process.terminate)
        assert process.stdout
        file.write(f"$ {shlex.join(map(str, command))}\n")
        bar = None
        for line in process.stdout:
            file.write(line)
            if status := _NINJA_STATUS.match(line):
                if bar is None:
                    bar = stack.enter_context(_bar(int(status[2])))
                bar.total = int(status[2])
                bar.update(int(status[1]) - bar.n)
            elif line.strip():
                lines.append(line.strip()[:300])
        process.wait()
    if process.returncode:
        first = next((n for n, line in enumerate(lines) if _ERROR_LINE.search(line)), None)
        cause = "\n".join(lines[-4:] if first is None else lines[first : first + 4])
        raise BuildFailed(f"The build failed while {doing}:\n{cause}\nThe rest is in {log}.")


def _bar(total: int) -> "tqdm[Never]":
    return tqdm(
        total=total,
        bar_format="{percentage:3.0f}% {bar} {n}/{total} files, {elapsed}",
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        miniters=1,
    )
