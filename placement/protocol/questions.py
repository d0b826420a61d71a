"""Questions that the controller puts to every node for an operator. They change nothing."""

import asyncio
import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from placement.config.catalogue import Catalogue

_POLL_S = 0.01


@dataclass(frozen=True, slots=True)
class ReadLogs:
    """Answered with the ends of the logs of the model's latest starts."""

    model: str
    lines: int


@dataclass(frozen=True, slots=True)
class ReadModels:
    """Answered with an `Inspection` or an error for each name that was reached in `within_s`."""

    catalogue: Catalogue
    names: tuple[str, ...]
    within_s: float


Subject = ReadLogs | ReadModels


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    subject: Subject


@dataclass(frozen=True, slots=True)
class Answer:
    id: str
    value: Any


class Questions:
    def __init__(
        self, post: Callable[[str, Question], None], nodes: Callable[[], Collection[str]]
    ) -> None:
        """`nodes` gives those that are in service."""
        self._post = post
        self._nodes = nodes
        self._open: dict[str, dict[str, Any]] = {}

    async def ask(self, subject: Subject, timeout_s: float) -> dict[str, Any]:
        """Each node's answer, or None if it gave none. A node that is lost is not waited for."""
        question, deadline = Question(secrets.token_hex(8), subject), time.monotonic() + timeout_s
        answers = self._open[question.id] = dict.fromkeys(self._nodes())
        try:
            for node in answers:
                self._post(node, question)
            while time.monotonic() < deadline and self._awaited(answers):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
            return answers
        finally:
            del self._open[question.id]

    def take(self, node: str, answer: Answer) -> None:
        if answer.id in self._open:
            self._open[answer.id][node] = answer.value

    def _awaited(self, answers: dict[str, Any]) -> bool:
        return any(node in answers and answers[node] is None for node in self._nodes())
