"""A running server that Roost knows only by its port, its health route and its processes."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from placement.probes.family import Family
from placement.protocol.failures import Cause
from serve_apps.addresses import LOOPBACK, is_loopback
from serve_apps.apis import APIS
from serve_apps.engines.interface import EngineOrder, Progress
from serve_apps.engines.media import check_media
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.process.guarded import GuardedProcess
from serve_apps.engines.tasks import refuse_other_task

_POLL_S = 0.05
_LEAST_WORK = 0.03
"""The part of a core below which a server is taken to be doing nothing."""


class CommandServer(GuardedProcess):
    order: EngineOrder
    shared_pool = False

    def __init__(
        self,
        order: EngineOrder,
        group: ProcessGroup,
        socket: Path,
        log: Path,
        port: int,
        health: str,
    ) -> None:
        super().__init__(order, group, socket, log)
        self.port = port
        self.concurrency = order.placement.launch.slots
        self._family = Family(self.pid)
        self._cpu = (time.monotonic(), 0.0)
        self._busy_polls = 0
        self._starting = asyncio.create_task(self._start(health))
        group.ended.add_done_callback(lambda _: self._starting.cancel())

    async def park(self) -> None:
        raise self.fail(Cause.CRASHED, "cannot park")

    async def wake(self) -> None:
        """It is never parked."""

    async def progress(self) -> Progress:
        """It reports none, so its use of the CPU stands in. Driving a GPU takes a core too."""
        now, cpu_s = time.monotonic(), 0.0
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                cpu_s += sum(process.cpu_times()[:4])
        (since, before_s), self._cpu = self._cpu, (now, cpu_s)
        self._busy_polls += cpu_s - before_s > _LEAST_WORK * max(1.0, now - since)
        return Progress(counter=self._busy_polls)

    async def count_tokens(self, route: str, body: bytes) -> int | None:
        return None

    def adapt(self, route: str, request: dict[str, Any]) -> dict[str, Any] | None:
        """The server knows the model by its name in the catalogue, and not by an alias."""
        if self.order.spec.task != "auto":
            refuse_other_task(self.order, route)
        check_media(request)
        name = self.order.placement.model
        unchanged = APIS[route].form or request.get("model") == name
        return None if unchanged else request | {"model": name}

    async def _start(self, health: str) -> None:
        """Another program may have taken the port, so nothing is sent until this one listens."""
        while not (addresses := await asyncio.to_thread(self._listening_on)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        if exposed := next((each for each in addresses if not is_loopback(each)), None):
            meaning = f"listens on {exposed}, where it would answer anyone without a key"
            advice = f"Have `engines.{self.order.spec.engine}.command` listen on {LOOPBACK}."
            self.fail(Cause.BAD_ARGUMENT, meaning, advice)
            return
        while not await self._answers(health):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        self.group.read_output()
        self.mark_loaded()

    def _listening_on(self) -> list[str]:
        addresses = []
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                addresses += [
                    each.laddr.ip
                    for each in process.net_connections("tcp")
                    if each.status == psutil.CONN_LISTEN and each.laddr.port == self.port
                ]
        return addresses

    async def _answers(self, health: str) -> bool:
        """Servers answer 503 while they load. One without the route is ready once it listens."""
        import aiohttp  # Slow to import, and commands that only discover engines never ask.

        try:
            async with (
                aiohttp.ClientSession() as session,
                session.get(
                    f"http://{LOOPBACK}:{self.port}{health}", allow_redirects=False
                ) as reply,
            ):
                return reply.status < 500
        except (aiohttp.ClientError, OSError):
            return False

    def _processes(self) -> Iterator[psutil.Process]:
        for pid in self._family.members():
            with contextlib.suppress(psutil.Error):
                yield psutil.Process(pid)
