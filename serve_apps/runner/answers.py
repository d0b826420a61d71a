"""A node's answers to the controller's questions."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from placement.models.store.records import Inspection
from placement.node.machine import Node
from placement.protocol.questions import Answer, Question, ReadLogs, ReadModels
from placement.scheduler.events import ModelInspected
from serve_apps.engines.process.log import read_logs
from serve_apps.runner.model_library import ModelLibrary
from serve_apps.tasks import Tasks

READERS = 2
"""Headers are read in the loop's threads, of which starts must keep some."""


class Answers:
    def __init__(
        self, node: Node, log_dir: Path, send: Callable[[Answer], None], tasks: Tasks
    ) -> None:
        self._node = node
        self._log_dir = log_dir
        self._send = send
        self._tasks = tasks

    def take(self, question: Question) -> None:
        self._tasks.spawn(self._answer(question))

    async def _answer(self, question: Question) -> None:
        value: object
        match question.subject:
            case ReadLogs(model, lines):
                value = await asyncio.to_thread(read_logs, self._log_dir, model, lines)
            case ReadModels() as subject:
                value = await self._read_models(subject)
        self._send(Answer(question.id, value))

    async def _read_models(self, subject: ReadModels) -> dict[str, Inspection | str]:
        """Reads them just as they would be once applied, but tells the scheduler nothing."""
        found: list[ModelInspected] = []
        library = ModelLibrary(self._node.name, subject.catalogue, self._node.engines, found.append)
        names = iter(subject.names)

        async def read() -> None:
            for name in names:
                await library.inspect(name)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(subject.within_s):
                await asyncio.gather(*(read() for _ in range(READERS)))
        return {each.model: each.result for each in found}
