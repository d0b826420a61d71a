"""The base class of running engines: loading, logging, failure diagnosis and HTTP calls."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Coroutine
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import psutil

from fit.launch import Measured
from placement.probes.processes import ProcessTree
from placement.protocol.failures import Cause, Failure
from serve_apps.engines.interface import EngineFailed, EngineProcess, PartOrder
from serve_apps.engines.process.diagnosis import LOG_PATTERNS, LogPattern, diagnose
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.process.log import EngineLog

T = TypeVar("T")
IDLE_CORE_SHARE = 0.03
"""An engine that uses less than this share of a core may only be answering progress polls."""
_POLL_S = 0.02


class GuardedProcess(EngineProcess):
    """An engine in a guarded process group. By default it cannot park or count tokens.

    A subclass calls `mark_loaded` once the engine can answer, from `on_log_line` or from a
    coroutine that it passes to `run_while_alive`.
    """

    log_patterns: tuple[LogPattern, ...] = LOG_PATTERNS
    """The failure messages to recognise in the log. The first that matches wins."""
    threads = 0
    """The cores that the engine uses while busy; 0 if it does not compute on the CPU."""
    learned: Measured | None = None
    """Set before the process ends if the planner can use it to avoid the same failure."""

    def __init__(self, order: PartOrder, group: ProcessGroup, socket: Path, log: Path) -> None:
        self.order = order
        self.group = group
        self.pid = group.pid
        self.tree = ProcessTree(self.pid)
        self.socket = socket
        self.concurrency = order.placement.launch.slots
        self.log = EngineLog(log, (each.pattern for each in self.log_patterns))
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once the engine has loaded or died."""
        self._subject = f"{order.placement.launch.engine} for {order.placement.model}"
        self._kill_reason: Failure | None = None
        self._failure: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        # Deferred until the subclass's constructor has run, because `on_log_line` may need it.
        asyncio.get_running_loop().call_soon(group.listen, self._take_output)
        group.ended.add_done_callback(self._on_exit)

    def on_log_line(self, line: str) -> None:
        """Called with each line that the engine prints until it has loaded."""

    def run_while_alive(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a background task that is cancelled when the process group ends."""
        task = asyncio.create_task(work)
        self.group.ended.add_done_callback(lambda _: task.cancel())

    def mark_loaded(self) -> None:
        if not self.settled.done() and self._kill_reason is None:
            self.log.seal()
            self.settled.set_result(None)

    def fail(self, cause: Cause, meaning: str, advice: str = "") -> EngineFailed:
        """Kill the engine, and return the error. `meaning` completes "llama.cpp for chat ..."."""
        self._kill_reason = self._kill_reason or Failure(
            cause=cause,
            message=f"{self._subject} {meaning}.",
            advice=advice,
            log_tail=self.log.tail,
        )
        self.group.kill()
        return EngineFailed(self._kill_reason)

    async def loaded(self) -> None:
        await asyncio.shield(self.settled)
        if self._failure.done() or self._kill_reason:
            raise EngineFailed(await self.exited())

    async def exited(self) -> Failure:
        return await asyncio.shield(self._failure)

    def kill(self) -> None:
        self.fail(Cause.CRASHED, "was stopped by Roost")

    async def park(self) -> None:
        raise self.fail(Cause.CRASHED, "cannot park")

    async def wake(self) -> None:
        raise self.fail(Cause.CRASHED, "cannot park")

    def of_each_process(self, read: Callable[[psutil.Process], T]) -> list[T]:
        """Read something from each of the engine's processes, skipping any that has just ended."""
        values = []
        for pid in self.tree.members():
            with contextlib.suppress(psutil.Error):
                values.append(read(psutil.Process(pid)))
        return values

    async def wait_until_listening(self, port: int) -> list[str]:
        """Wait until one of the engine's processes listens on a TCP port. Return the addresses.

        A test connection would not do, because another program may have taken the port.
        """
        while True:
            found = await asyncio.to_thread(
                self.of_each_process, lambda process: process.net_connections("tcp")
            )
            listeners = [each.laddr for each in chain(*found) if each.status == psutil.CONN_LISTEN]
            if addresses := [address.ip for address in listeners if address.port == port]:
                return addresses
            await asyncio.sleep(_POLL_S)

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
                self.on_log_line(line)

    def _on_exit(self, ended: asyncio.Future[int]) -> None:
        self.log.feed(b"\n")
        self.socket.unlink(missing_ok=True)
        failure = self._kill_reason or diagnose(
            self._subject, ended.result(), self.log.tail, self.log_patterns, loaded=self.log.sealed
        )
        self._failure.set_result(replace(failure, learned=self.learned))
        if not self.settled.done():
            self.settled.set_result(None)
