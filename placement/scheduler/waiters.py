"""The requests that wait for one model, with the sums that rank it."""

from dataclasses import dataclass
from math import inf

from placement.scheduler.events import WaiterId


@dataclass(frozen=True, slots=True, kw_only=True)
class Waiter:
    since: float
    min_context: int
    may_evict: bool
    will_call: bool


class Waiters:
    __slots__ = ("_since", "_since_sum", "by_id")

    def __init__(self) -> None:
        self.by_id: dict[WaiterId, Waiter] = {}
        self._since: float | None = None
        self._since_sum = 0.0

    def __len__(self) -> int:
        return len(self.by_id)

    def add(self, id: WaiterId, waiter: Waiter) -> None:
        self._since = min(self.since, waiter.since)
        self._since_sum = waiter.since + (self._since_sum if self.by_id else 0.0)
        self.by_id[id] = waiter

    def remove(self, id: WaiterId) -> bool:
        if waiter := self.by_id.pop(id, None):
            self._since = None
            self._since_sum -= waiter.since
        return waiter is not None

    @property
    def since(self) -> float:
        """When the longest wait began."""
        if self._since is None:
            self._since = min((waiter.since for waiter in self.by_id.values()), default=inf)
        return self._since

    def waited_s(self, now: float) -> float:
        """By all of them together."""
        return len(self.by_id) * now - self._since_sum if self.by_id else 0.0
