"""A request at each stage: a trace's row, its progress through a run, and one try on an engine."""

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
    """A request of the trace, and what has happened to it so far."""

    arrival: Arrival
    may_evict: bool = True
    shared_tokens: int | None = None
    """The prompt tokens that repeat the conversation's last request. None means all of those."""
    cold: bool = False
    """True if the gateway had to ask the scheduler for a route."""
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
    """A request on one instance. If it is set aside, its output so far joins its prompt."""

    number: int
    request: SimulatedRequest
    instance: str
    prompt_tokens: int
    output_tokens: int
    """The tokens that are still to be generated."""
    cached_tokens: int = 0
    decoded_tokens: float = 0.0
    prefill_s: float = 0.0
    """The time of the prompt's first prefill, had the engine had the device to itself."""

    @property
    def cache_key(self) -> Hashable:
        return self.request.arrival.conversation or self.number

    @property
    def shared_tokens(self) -> int:
        """The most prompt tokens that can come from a cache."""
        shared, begun = self.request.shared_tokens, self.request.first_token_at is not None
        return self.prompt_tokens if begun or shared is None else shared
