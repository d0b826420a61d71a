"""A trace's rows, and what became of each."""

from collections.abc import Hashable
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
class SimulatedRequest:
    """An arrival on its way through the world."""

    arrival: Arrival
    may_evict: bool = True
    shared_tokens: int | None = None
    """How much of its prompt repeats its conversation's last request. By default, all of that."""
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


@dataclass(slots=True, eq=False, kw_only=True)
class Attempt:
    """A request on one instance. If it is set aside, what it has said joins its prompt."""

    number: int
    request: SimulatedRequest
    instance: str
    prompt_tokens: int
    output_tokens: int
    """Those that are still to come."""
    cached_tokens: int = 0
    decoded_tokens: float = 0.0
    prefill_s: float = 0.0
    """What its prompt first took, with the device to itself."""

    @property
    def topic(self) -> Hashable:
        """What a prompt cache knows it by."""
        return self.request.arrival.conversation or self.number

    @property
    def shared_tokens(self) -> int:
        """The most of its prompt that a cache can hold."""
        request = self.request
        begun = request.first_token_at is not None
        return (
            self.prompt_tokens if begun or request.shared_tokens is None else request.shared_tokens
        )
