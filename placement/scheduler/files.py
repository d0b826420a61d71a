"""Which nodes can read a model, as far as they have been asked."""

from collections.abc import Collection

from placement.store.records import Inspection


class Files:
    __slots__ = ("answers", "asked_at", "barred", "failed_at", "reading")

    def __init__(self) -> None:
        self.answers: dict[str, Inspection | str] = {}
        self.asked_at: dict[str, float] = {}
        """The nodes that owe an answer."""
        self.failed_at = 0.0
        self.reading: Inspection | None = None
        """The model as the first node that could read it sees it."""
        self.barred: frozenset[str] = frozenset()
        """Nodes that cannot get it, or that hold another model under the same path."""

    def take(self, node: str, answer: Inspection | str, now: float) -> None:
        self.asked_at.pop(node, None)
        self.answers[node] = answer
        if isinstance(answer, str):
            self.failed_at = now
        self._compare()

    def forget(self, nodes: Collection[str]) -> None:
        for node in nodes:
            self.asked_at.pop(node, None)
        if [self.answers.pop(node) for node in nodes if node in self.answers]:
            self._compare()

    @property
    def failures(self) -> dict[str, str]:
        return {node: answer for node, answer in self.answers.items() if isinstance(answer, str)}

    def _compare(self) -> None:
        read = {node: a for node, a in self.answers.items() if not isinstance(a, str)}
        self.reading = first = read[min(read)] if read else None
        alike = {node for node, a in read.items() if first and a.shapes == first.shapes}
        self.barred = frozenset(self.answers.keys() - alike)
