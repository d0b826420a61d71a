"""How often a model is asked for."""

from math import exp

SHORT_S = 30.0
LONG_S = 600.0
"""A short memory follows bursts, and a long one remembers what is popular."""


class Demand:
    """The mean of two request rates, one decaying over each memory."""

    __slots__ = ("_at", "_expected", "_long", "_short")

    def __init__(self, per_s: float = 0.0, now: float = 0.0) -> None:
        self._short = self._long = per_s
        self._at = now
        self._expected = 0

    def add(self, now: float, requests: int) -> None:
        age_s, self._at = now - self._at, now
        self._short = self._short * exp(-age_s / SHORT_S) + requests / SHORT_S
        self._long = self._long * exp(-age_s / LONG_S) + requests / LONG_S

    def expect(self) -> None:
        """A request that was counted as a waiter is on its way to an instance."""
        self._expected += 1

    def arrived(self, now: float, requests: int) -> None:
        counted = min(requests, self._expected)
        self._expected -= counted
        self.add(now, requests - counted)

    def per_s(self, now: float) -> float:
        age_s = now - self._at
        return (self._short * exp(-age_s / SHORT_S) + self._long * exp(-age_s / LONG_S)) / 2
