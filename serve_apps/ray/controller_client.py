"""A node's connection to the controller. It attaches again whenever the controller restarts."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, cast

from ray.exceptions import RayError, RayTaskError

from placement.controller.messages import POLL_S, Address, ToController, ToNode, VersionedCatalogue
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
        self._unsent: list[ToController] = []
        self._flushing: asyncio.Task[object] | None = None
        self._polling: asyncio.Timeout | None = None
        self._heard_at = time.monotonic()

    def silent_s(self) -> float:
        """The time since the controller last accepted a message."""
        return time.monotonic() - self._heard_at

    async def attach(self) -> VersionedCatalogue:
        while True:
            try:
                attached = await self._controller.attach.remote(self._node, self._address)
            except RayError:
                await asyncio.sleep(RETRY_S)
            else:
                self._session, versioned = cast(tuple[int, VersionedCatalogue], attached)
                self._heard_at = time.monotonic()
                return versioned

    def send(self, message: ToController) -> None:
        """Messages are batched per iteration of the event loop, and dropped while detached."""
        if not self._unsent:
            self._flushing = self._tasks.spawn(self._flush())
        elif isinstance(message, NodeReported) and isinstance(self._unsent[-1], NodeReported):
            self._unsent.pop()
        self._unsent.append(message)

    async def sent(self) -> None:
        """Return once the controller has every message so far, or is known to be gone."""
        if self._flushing:
            await asyncio.wait([self._flushing])

    async def run(
        self,
        deliver: Callable[[ToNode], None],
        reattached: Callable[[], Awaitable[None]],
        unanswered: Callable[[], None],
        idle_s: Callable[[], float],
    ) -> None:
        """Passes the controller's messages to `deliver`, until cancelled.

        `reattached` must resend whatever a new controller needs to know. `unanswered` is called
        every `SILENCE_S` while there is no controller.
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
                for message in await self._receive(idle_s()):
                    deliver(message)
        finally:
            self._session = None

    async def _receive(self, idle_s: float) -> list[ToNode]:
        messages: list[ToNode] | None = None
        try:
            async with asyncio.timeout(SILENCE_S) as self._polling:
                messages = await self._controller.receive.remote(self._node, self._session, idle_s)
        except (RayError, TimeoutError):
            pass
        finally:
            self._polling = None
        if messages is None:
            logger.warning("The controller went away; attaching again.")
            self._session = None
        return messages or []

    async def _flush(self) -> None:
        messages, self._unsent, session = self._unsent, [], self._session
        if session is None:
            return
        try:
            await self._controller.send.remote(self._node, session, messages)
            self._heard_at = time.monotonic()
        except RayTaskError:
            raise
        except RayError:
            # The lost batch may have held a waiter. End the poll, so that `run` attaches again.
            if self._session == session and self._polling and not self._polling.expired():
                self._polling.reschedule(0)
