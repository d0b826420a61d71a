"""A trace's rows, and what became of each."""

from dataclasses import dataclass
from typing import NamedTuple


class Arrival(NamedTuple):
    """One row of a trace."""

    time_s: float
    model: str
    input_tokens: int
    output_tokens: int
    conversation: str = ""
    """Requests that share it continue each other, so an engine may have their prefix cached."""


@dataclass(slots=True, eq=False)
class Request:
    """An arrival on its way through the world."""

    arrival: Arrival
    may_evict: bool = True
    cold: bool = False
    """It had to ask the scheduler for an instance."""
    node: str | None = None
    admitted_at: float | None = None
    first_token_at: float | None = None
    ended_at: float | None = None
    error: str | None = None
    message: str = ""
    misses: int = 0
    retries: int = 0
    asking_since: float = 0.0
