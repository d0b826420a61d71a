"""What every engine's process has in common: its group, its log, its socket and its end."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from fit.launch import Measured
from placement.protocol.failures import Cause, Failure
from serve_apps.engines.interface import EngineFailed, EngineProcess, PartOrder
from serve_apps.engines.process.diagnosis import SIGNS, LogPattern, diagnose
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.process.log import EngineLog


class GuardedProcess(EngineProcess):
    """A subclass calls `mark_loaded` when its engine can answer, usually from `saw`."""

    signs: tuple[LogPattern, ...] = SIGNS
    """The failures that it can name. The first that matches wins."""
    threads = 0
    """The cores that it uses while busy; 0 if it does not compute on the CPU."""
    learned: Measured | None = None
    """Set before it ends, if the cause of its failure can be planned around."""

    def __init__(self, order: PartOrder, group: ProcessGroup, socket: Path, log: Path) -> None:
        self.order = order
        self.group = group
        self.pid = group.pid
        self.socket = socket
        self.log = EngineLog(log, (sign.pattern for sign in self.signs))
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once it has loaded or is gone."""
        self._subject = f"{order.placement.launch.engine} for {order.placement.model}"
        self._verdict: Failure | None = None
        self._failure: Failure | None = None
        self._gone = asyncio.Event()
        # After the subclass's constructor, which `saw` may depend on.
        asyncio.get_running_loop().call_soon(group.listen, self._take_output)
        group.ended.add_done_callback(self._end)

    def saw(self, line: str) -> None:
        """Called with each line that the engine prints until it has loaded."""

    def mark_loaded(self) -> None:
        if not self.settled.done() and self._verdict is None:
            self.log.seal()
            self.settled.set_result(None)

    def fail(self, cause: Cause, meaning: str, advice: str = "") -> EngineFailed:
        """Kill it for a fault that Roost found. `meaning` follows "llama.cpp for chat"."""
        self._verdict = self._verdict or Failure(
            cause=cause,
            message=f"{self._subject} {meaning}.",
            advice=advice,
            log_tail=self.log.tail,
        )
        self.group.kill()
        return EngineFailed(self._verdict)

    async def loaded(self) -> None:
        await asyncio.shield(self.settled)
        if self._failure or self._verdict:
            raise EngineFailed(await self.exited())

    async def exited(self) -> Failure:
        await self._gone.wait()
        assert self._failure
        return self._failure

    def kill(self) -> None:
        self.fail(Cause.CRASHED, "was stopped by Roost")

    async def ask(
        self, path: str, body: bytes | None = None, *, timeout_s: float | None, text: bool = False
    ) -> Any:
        """GET, or POST `body`, and return the JSON (or `text`) of a 200 reply; else None."""
        import aiohttp  # Slow to import, and commands that only discover engines never ask.

        try:
            async with (
                asyncio.timeout(timeout_s),
                aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(self.socket))) as session,
                session.request(
                    "GET" if body is None else "POST",
                    f"http://engine{path}",
                    data=body,
                    headers={"content-type": "application/json"},
                ) as reply,
            ):
                if reply.status != 200:
                    return None
                content = await reply.read()
                return content.decode() if text else json.loads(content)
        except (aiohttp.ClientError, OSError, ValueError):
            return None

    def _take_output(self, chunk: bytes) -> None:
        for line in self.log.feed(chunk):
            if not self.settled.done():
                self.saw(line)

    def _end(self, ended: asyncio.Future[int]) -> None:
        self.log.feed(b"\n")
        self.socket.unlink(missing_ok=True)
        self._failure = self._verdict or diagnose(
            self._subject, ended.result(), self.log.tail, self.signs, loaded=self.log.sealed
        )
        self._failure = replace(self._failure, learned=self.learned)
        self._gone.set()
        if not self.settled.done():
            self.settled.set_result(None)
