"""A node's line to the controller. It outlives the controller, and calls again until answered."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from ray.exceptions import RayError

from placement.mail import POLL_S, Edition, ToController, ToNode
from placement.scheduler.events import NodeReported

RETRY_S = 0.2
SILENCE_S = 2 * POLL_S

logger = logging.getLogger(__name__)


class Link:
    def __init__(self, node: str, controller: Any) -> None:
        self.node = node
        self.controller = controller
        self.edition: Edition | None = None
        self._session: int | None = None
        self._outbox: list[ToController] = []

    async def attach(self) -> Edition:
        while True:
            try:
                self._session, edition = await self.controller.attach.remote(
                    self.node, self.edition
                )
            except RayError:
                await asyncio.sleep(RETRY_S)
            else:
                self.edition = edition
                return self.edition

    def send(self, letter: ToController) -> None:
        """Letters of one turn of the loop go together. While detached they are dropped."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        elif isinstance(letter, NodeReported) and isinstance(self._outbox[-1], NodeReported):
            self._outbox.pop()
        self._outbox.append(letter)

    async def run(
        self,
        deliver: Callable[[ToNode], None],
        reattached: Callable[[], Awaitable[None]],
        unanswered: Callable[[], None],
    ) -> None:
        """`reattached` must send again whatever a new controller needs to know.

        `unanswered` is called each `SILENCE_S` for which there is no controller.
        """
        while True:
            try:
                async with asyncio.timeout(SILENCE_S):
                    letters = await self.controller.receive.remote(self.node, self._session)
            except (RayError, TimeoutError):
                letters = None
            if letters is None:
                logger.warning("The controller went away; attaching again.")
                self._session = None
                while self._session is None:
                    try:
                        async with asyncio.timeout(SILENCE_S):
                            deliver(await self.attach())
                    except TimeoutError:
                        unanswered()
                await reattached()
                continue
            for letter in letters:
                if isinstance(letter, Edition):
                    self.edition = letter
                deliver(letter)

    def _flush(self) -> None:
        letters, self._outbox = self._outbox, []
        if self._session is not None:
            self.controller.send.remote(self.node, letters)
