"""Which nodes can read a model, as far as they have been asked."""

import re
from collections.abc import Collection
from math import inf

from placement.models.store.records import Inspection

_NODES_DESCRIBED = 3
_ABSENT = re.compile(r"no such file or folder|^No engine can run")
"""It is usual for a node to lack a local model, or the engine for one."""


class Files:
    __slots__ = (
        "answered_at", "answers", "asked_at", "barred", "error", "failed_at", "reading", "version",
        "warning",
    )  # fmt: skip

    def __init__(self) -> None:
        self.answers: dict[str, Inspection | str] = {}
        self.asked_at: dict[str, float] = {}
        """The nodes that owe an answer."""
        self.answered_at = self.failed_at = -inf
        self.reading: Inspection | None = None
        """The model as the first node that could read it sees it."""
        self.error: str | None = None
        """Why none can read it. This stands while they are asked again."""
        self.barred: frozenset[str] = frozenset()
        """Nodes that cannot get it, or that hold another model under the same path."""
        self.warning: str | None = None
        """Names the nodes that are barred though they have a copy. Others can still serve it."""
        self.version = 0
        """Rises with each change of the answers."""

    def take(self, node: str, answer: Inspection | str, now: float) -> None:
        self.asked_at.pop(node, None)
        self.answered_at = now
        if isinstance(answer, str):
            self.failed_at = now
        elif answer == self.reading:
            answer = self.reading  # Nodes that share one object are planned for as one.
        self.answers[node] = answer
        self._compare()

    def forget(self, nodes: Collection[str]) -> None:
        for node in nodes:
            self.asked_at.pop(node, None)
        if [self.answers.pop(node) for node in nodes if node in self.answers]:
            self._compare()

    def reading_on(self, node: str) -> Inspection | None:
        """Shapes differ with the CPU and after a conversion. None for a node that is barred."""
        answer = self.answers.get(node, self.reading)
        return None if isinstance(answer, str) or node in self.barred else answer

    @property
    def failures(self) -> dict[str, str]:
        return {node: answer for node, answer in self.answers.items() if isinstance(answer, str)}

    def _compare(self) -> None:
        read = {node: a for node, a in self.answers.items() if not isinstance(a, str)}
        self.reading = first = read[min(read)] if read else None
        alike = {node for node, a in read.items() if first and a.likeness == first.likeness}
        self.barred = frozenset(self.answers.keys() - alike)
        self.warning = self._describe_barred(read.keys() - alike, min(read)) if read else None
        self.version += 1
        if self.answers:
            self.error = None if read else min(self.failures.items())[1]

    def _describe_barred(self, differing: Collection[str], first: str) -> str | None:
        said = [
            f"It is not started on {node}: {failure.rstrip('.')}."
            for node, failure in sorted(self.failures.items())
            if not _ABSENT.search(failure)
        ]
        if differing:
            said.insert(
                0,
                f"It is not started on {', '.join(sorted(differing))}, whose copy differs from "
                f"that on {first}. Put the same files on each.",
            )
        return " ".join(said[:_NODES_DESCRIBED]) or None
