"""How often a model is asked for."""

from math import exp

MEMORIES_S = (30.0, 600.0)
"""A short memory follows bursts, and a long one remembers what is popular."""


class Demand:
    """The mean of request rates that decay over each of `MEMORIES_S`."""

    __slots__ = ("_at", "_rates")

    def __init__(self) -> None:
        self._rates = [0.0] * len(MEMORIES_S)
        self._at = 0.0

    def add(self, now: float, requests: int) -> None:
        decayed = zip(self._decayed(now), MEMORIES_S, strict=True)
        self._rates = [rate + requests / memory_s for rate, memory_s in decayed]
        self._at = now

    def per_s(self, now: float) -> float:
        return sum(self._decayed(now)) / len(MEMORIES_S)

    def _decayed(self, now: float) -> list[float]:
        pairs = zip(self._rates, MEMORIES_S, strict=True)
        return [rate * exp((self._at - now) / memory_s) for rate, memory_s in pairs]
