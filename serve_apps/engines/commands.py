"""The runner's end of the commands that Roost's own launchers take; see `inside.obeying`."""

import asyncio
import contextlib
import json
import sys
from collections import deque
from pathlib import Path

from placement.failures import Cause
from serve_apps.engines.inside.obeying import DONE_AND_PAUSABLE
from serve_apps.engines.interface import EngineFailed
from serve_apps.engines.process import GuardedProcess

_ANSWER_TIMEOUT_S = 20.0


def launcher_command(module: str, *, site_packages: bool = False) -> list[str]:
    """Runs `module.main()` in a Python that reads no settings and imports as little as it can."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return [sys.executable, "-I" if site_packages else "-IS", "-c", code]


class Commands:
    """Tells a launcher to load `settings`, and marks its process loaded when it has."""

    def __init__(self, process: GuardedProcess, settings: object, threads: int) -> None:
        self._process = process
        self._group = process.group
        self.pausable = False
        """Known once it has loaded."""
        self._threads = (threads, threads)
        self._loop = asyncio.get_running_loop()
        self._answers: deque[asyncio.Future[None]] = deque()
        if not self._group.ended.done():
            self._loop.add_reader(self._group.control, self._hear)
            self.send(f"load {json.dumps(settings)}")

    def use_threads(self, batch: int, single: int) -> None:
        if (batch, single) != self._threads:
            self._threads = (batch, single)
            self.send(f"threads {batch} {single}")

    async def run(self, command: str) -> None:
        """`park`, `unmap` or `wake`. Raises `EngineFailed`."""
        answer: asyncio.Future[None] = self._loop.create_future()
        self._answers.append(answer)
        self.send(command)
        await asyncio.wait(
            (answer, self._group.ended), timeout=_ANSWER_TIMEOUT_S, return_when="FIRST_COMPLETED"
        )
        if self._group.ended.done():
            raise EngineFailed(await self._process.exited())
        if not answer.done():
            meaning = f"did not {command} within {_ANSWER_TIMEOUT_S:.0f} s"
            raise self._process.fail(Cause.STALLED, meaning)

    def send(self, line: str) -> None:
        # A launcher that cannot be written to is dead or frozen, and is dealt with as such.
        with contextlib.suppress(OSError):
            self._group.control.sendall(f"{line}\n".encode())

    def _hear(self) -> None:
        try:
            answered = self._group.control.recv(1)
        except OSError:
            answered = b""
        if not answered:
            self._loop.remove_reader(self._group.control)
        elif self._answers and self._process.settled.done():
            self._answers.popleft().set_result(None)
        else:
            self.pausable = answered == DONE_AND_PAUSABLE
            self._group.read_output()
            self._process.mark_loaded()
