"""Simulated time: a queue of calls, each due at some moment."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any


class Clock:
    """Calls due at the same time run in the order in which they were scheduled."""

    __slots__ = ("_calls", "_order", "now")

    def __init__(self, now: float) -> None:
        self.now = now
        self._calls: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = count()

    def after(self, delay_s: float, call: Callable[..., object], *args: Any) -> None:
        heappush(self._calls, (self.now + delay_s, next(self._order), call, args))

    def at(self, time: float, call: Callable[..., object], *args: Any) -> None:
        heappush(self._calls, (max(time, self.now), next(self._order), call, args))

    @property
    def next_at(self) -> float:
        return self._calls[0][0] if self._calls else inf

    def advance(self) -> None:
        self.now, _, call, args = heappop(self._calls)
        call(*args)
