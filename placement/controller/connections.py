"""The controller's outgoing messages: a queue for each node, and one for the console.

The controller never calls anyone. Each reader keeps a call open, which returns when its queue
has something in it.
"""

import asyncio
import contextlib
import secrets
import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any

from placement.controller.messages import POLL_S, Address, DrainState, Peer, ToNode
from placement.protocol.questions import Answer, Question, Subject
from placement.storage.log_file import LogFile

NODE_QUEUE_LIMIT = 100_000
CONSOLE_LIMIT = 1000


class MessageQueue:
    """Drops its oldest message when full."""

    def __init__(self, limit: int = NODE_QUEUE_LIMIT) -> None:
        self._messages: deque[Any] = deque(maxlen=limit)
        self._filled = asyncio.Event()

    def put(self, message: Any) -> None:
        self._messages.append(message)
        self._filled.set()

    async def take(self, timeout_s: float) -> list[Any]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._filled.wait()
        self._filled.clear()
        messages = list(self._messages)
        self._messages.clear()
        return messages


class Console(MessageQueue):
    """The lines that `roost serve` prints."""

    def __init__(self, decisions_log: Path) -> None:
        super().__init__(CONSOLE_LIMIT)
        self._log = LogFile(decisions_log)

    def put_decision(self, line: str) -> None:
        self.put(line)
        self._log.write(line)


@dataclass(slots=True)
class NodeConnection:
    session: int
    """Changes each time the node attaches, so that calls from an earlier runner are ignored."""
    address: Address | None
    queue: MessageQueue = field(default_factory=MessageQueue)
    known_peers: dict[str, Address] = field(default_factory=dict)
    last_request_at: float = -inf
    drain_state: DrainState = field(default_factory=DrainState)
    dismissed: bool = False
    """The runner is being removed. Its last reports must not put the node back in service."""


class NodeConnections(dict[str, NodeConnection]):
    """The attached nodes, by name."""

    def __init__(self) -> None:
        self._answers: dict[str, dict[str, Any]] = {}
        """For each open question, the answers by node."""

    def post(self, node: str, message: ToNode, peers: Iterable[str] = ()) -> None:
        """Queues a message, after the addresses of the `peers` that the message refers to."""
        if (connection := self.get(node)) is None:
            return
        for name in peers:
            address = other.address if (other := self.get(name)) else None
            if address and name != node and connection.known_peers.get(name) != address:
                connection.known_peers[name] = address
                connection.queue.put(Peer(name, address))
        connection.queue.put(message)

    def announce_lost(self, node: str) -> None:
        for connection in self.values():
            if connection.known_peers.pop(node, None):
                connection.queue.put(Peer(node, None))

    def dismiss(self, node: str) -> None:
        """Ignores the node's runner from now on, and drops its connection once it has exited."""

        def drop() -> None:
            if self.get(node) is connection:
                del self[node]

        if connection := self.get(node):
            connection.dismissed = True
            asyncio.get_running_loop().call_later(6 * POLL_S, drop)

    async def ask(
        self, in_service: Collection[str], subject: Subject, timeout_s: float
    ) -> dict[str, Any]:
        """Each node's answer, or None. A node that leaves `in_service` is not waited for."""
        question, deadline = Question(secrets.token_hex(8), subject), time.monotonic() + timeout_s
        answers = self._answers[question.id] = dict.fromkeys(in_service)
        try:
            for node in answers:
                self.post(node, question)
            while time.monotonic() < deadline and any(  # noqa: ASYNC110
                answer is None and node in in_service for node, answer in answers.items()
            ):
                await asyncio.sleep(0.01)
            return answers
        finally:
            del self._answers[question.id]

    def record_answer(self, node: str, answer: Answer) -> None:
        if answer.id in self._answers:
            self._answers[answer.id][node] = answer.value
