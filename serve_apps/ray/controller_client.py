"""A node's line to the controller. It outlives the controller, and calls again until answered."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, cast

from ray.exceptions import RayError, RayTaskError

from placement.protocol.messages import POLL_S, Address, ToController, ToNode, VersionedCatalogue
from placement.scheduler.events import NodeReported
from serve_apps.tasks import Tasks

RETRY_S = 0.2
SILENCE_S = 2 * POLL_S

logger = logging.getLogger(__name__)


class ControllerClient:
    def __init__(self, node: str, address: Address | None, controller: Any, tasks: Tasks) -> None:
        self._node = node
        self._address = address
        self._controller = controller
        self._tasks = tasks
        self._session: int | None = None
        self._outbox: list[ToController] = []
        self._flushing: asyncio.Task[object] | None = None
        self._polling: asyncio.Timeout | None = None
        self._heard_at = time.monotonic()

    def silent_s(self) -> float:
        """Since the controller last took a letter."""
        return time.monotonic() - self._heard_at

    async def attach(self) -> VersionedCatalogue:
        while True:
            try:
                attached = await self._controller.attach.remote(self._node, self._address)
            except RayError:
                await asyncio.sleep(RETRY_S)
            else:
                self._session, edition = cast(tuple[int, VersionedCatalogue], attached)
                self._heard_at = time.monotonic()
                return edition

    def send(self, letter: ToController) -> None:
        """Letters of one turn of the loop go together. While detached they are dropped."""
        if not self._outbox:
            self._flushing = self._tasks.spawn(self._flush())
        elif isinstance(letter, NodeReported) and isinstance(self._outbox[-1], NodeReported):
            self._outbox.pop()
        self._outbox.append(letter)

    async def sent(self) -> None:
        """Return once the controller has every letter so far, or is known to be gone."""
        if self._flushing:
            await asyncio.wait([self._flushing])

    async def run(
        self,
        deliver: Callable[[ToNode], None],
        reattached: Callable[[], Awaitable[None]],
        unanswered: Callable[[], None],
        idle_s: Callable[[], float],
    ) -> None:
        """`reattached` must send again whatever a new controller needs to know.

        `unanswered` is called each `SILENCE_S` for which there is no controller.
        Once this has ended letters are dropped, and another run attaches afresh.
        """
        try:
            while True:
                if self._session is None:
                    try:
                        async with asyncio.timeout(SILENCE_S):
                            deliver(await self.attach())
                    except TimeoutError:
                        unanswered()
                        continue
                    await reattached()
                for letter in await self._receive(idle_s()):
                    deliver(letter)
        finally:
            self._session = None

    async def _receive(self, idle_s: float) -> list[ToNode]:
        letters: list[ToNode] | None = None
        try:
            async with asyncio.timeout(SILENCE_S) as self._polling:
                letters = await self._controller.receive.remote(self._node, self._session, idle_s)
        except (RayError, TimeoutError):
            pass
        finally:
            self._polling = None
        if letters is None:
            logger.warning("The controller went away; attaching again.")
            self._session = None
        return letters or []

    async def _flush(self) -> None:
        letters, self._outbox, session = self._outbox, [], self._session
        if session is None:
            return
        try:
            await self._controller.send.remote(self._node, session, letters)
            self._heard_at = time.monotonic()
        except RayTaskError:
            raise
        except RayError:
            # A waiter may be lost with them, so begin afresh.
            if self._session == session and self._polling and not self._polling.expired():
                self._polling.reschedule(0)
