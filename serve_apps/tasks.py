"""Background tasks that are kept alive, logged if they fail, and cancelled together."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

RESTARTS = 5
"""A loop is abandoned after this many restarts in a row, each within `STEADY_S` of the last."""
STEADY_S = 60.0
RESTART_PAUSE_S = 0.2

logger = logging.getLogger(__name__)


class Tasks:
    """Unlike `asyncio.TaskGroup`, one task's failure leaves the others running."""

    def __init__(self) -> None:
        self.fault: str | None = None
        """Names a loop that failed too often and was abandoned. Only a new process fixes that."""
        self._running: set[asyncio.Task[object]] = set()

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def keep(self, name: str, loop: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Run a loop that must never end, and start it again when it does."""
        self.spawn(self._keep(name, loop))

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _keep(self, name: str, loop: Callable[[], Coroutine[Any, Any, object]]) -> None:
        failures = 0
        while failures <= RESTARTS:
            began = time.monotonic()
            # As a task of its own, a loop that meets a cancelled future cannot cancel this one.
            await asyncio.wait([self.spawn(loop())])
            failures = 1 + failures * (time.monotonic() - began < STEADY_S)
            await asyncio.sleep(RESTART_PAUSE_S)
        self.fault = f"{name} keeps failing"

    def _finished(self, task: asyncio.Task[object]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("A background task failed.", exc_info=error)
