"""The server from the xllamacpp wheel, which takes commands through Roost's launcher."""

import asyncio
import contextlib
import json
from collections import deque
from pathlib import Path

from placement.failures import Cause
from serve_apps.engines.group import ProcessGroup
from serve_apps.engines.interface import EngineFailed, EngineOrder
from serve_apps.engines.llama_server.server import LlamaServer

_ANSWER_TIMEOUT_S = 20.0


class EmbeddedServer(LlamaServer):
    """`launcher.py` describes the commands."""

    def __init__(
        self, order: EngineOrder, group: ProcessGroup, socket: Path, log: Path, threads: int
    ) -> None:
        super().__init__(order, group, socket, log, threads)
        self._threads = threads
        self._loop = asyncio.get_running_loop()
        self._answers: deque[asyncio.Future[None]] = deque()

    def load(self, arguments: list[str]) -> None:
        if not self.group.ended.done():
            self._loop.add_reader(self.group.control, self._hear)
            self._send(f"load {json.dumps(arguments)}")

    def saw(self, line: str) -> None:
        self._check_placement(line)

    def use_threads(self, count: int) -> None:
        if count != self._threads:
            self._threads = count
            self._send(f"threads {count}")

    async def park(self) -> None:
        await self._command("park")

    async def wake(self) -> None:
        await self._command("wake")

    async def _command(self, name: str) -> None:
        answer: asyncio.Future[None] = self._loop.create_future()
        self._answers.append(answer)
        self._send(name)
        await asyncio.wait(
            (answer, self.group.ended), timeout=_ANSWER_TIMEOUT_S, return_when="FIRST_COMPLETED"
        )
        if self.group.ended.done():
            raise EngineFailed(await self.exited())
        if not answer.done():
            raise self.fail(Cause.STALLED, f"did not {name} within {_ANSWER_TIMEOUT_S:.0f} s")

    def _send(self, line: str) -> None:
        # A launcher that cannot be written to is dead or frozen, and is dealt with as such.
        with contextlib.suppress(OSError):
            self.group.control.sendall(f"{line}\n".encode())

    def _hear(self) -> None:
        try:
            count = len(self.group.control.recv(64))
        except OSError:
            count = 0
        if not count:
            self._loop.remove_reader(self.group.control)
        elif not self.settled.done():
            self.group.read_output()
            self.mark_loaded()
            count -= 1
        for _ in range(count):
            self._answers.popleft().set_result(None)
