"""Turning finished requests into figures, off the path of their replies."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from serve_apps.apis import APIS
from serve_apps.gateway.inference import RequestOutcome
from serve_apps.observability import tokens
from serve_apps.runner.engine_replies import EventStream

DELAY_S = 0.25
BATCH = 32
"""Small, so that working through one holds up no stream for long."""
HEAD_BYTES = 1024
TAIL_BYTES = 1536
"""Counts stand at one end of a reply or the other."""
PHASES = ("queued", "loading", "reading", "writing")
"""What a request's time is split into."""


class RequestRecord(NamedTuple):
    """All that is kept of a request."""

    arrived_at: float
    model: str
    input_tokens: int
    output_tokens: int
    first_byte_s: float | None
    total_s: float
    outcome: str
    cold: bool
    streamed: bool
    estimated: bool
    """The engine did not report both counts."""
    key: str = ""
    queued_s: float = 0.0
    loading_s: float = 0.0
    reading_s: float | None = None
    """None if the engine's time cannot be split. All of it then counts as writing."""
    writing_s: float = 0.0

    @property
    def failed(self) -> bool:
        """A client that stops an answer is no failure, but one that gave up waiting for it is."""
        stopped = self.outcome == "client_left" and self.first_byte_s is not None
        return self.outcome != "ok" and not stopped


class Recorder:
    def __init__(self, *sinks: Callable[[list[RequestRecord]], None]) -> None:
        self.sinks = list(sinks)
        self._pending: list[tuple[RequestOutcome, float]] = []
        self._timer: asyncio.Handle | None = None
        self._last_output: dict[str, int] = {}

    def observe(self, outcome: RequestOutcome) -> None:
        self._pending.append((outcome, time.monotonic()))
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(DELAY_S, self.flush)
        elif len(self._pending) == BATCH:
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        if self._timer is None:
            return
        self._timer.cancel()
        pending, self._pending, self._timer = self._pending, [], None
        batch = [self._served(outcome, ended_at) for outcome, ended_at in pending]
        for sink in self.sinks:
            sink(batch)

    def _served(self, outcome: RequestOutcome, ended_at: float) -> RequestRecord:
        ends = outcome.head[:HEAD_BYTES] + b"\0" + outcome.tail[-TAIL_BYTES:]
        read, written = tokens.reported(ends)
        code = "ok" if outcome.code == "client_left" and _had_it_all(outcome) else outcome.code
        if code != "ok":
            written = None
        estimated = read is None or written is None
        if written is None:
            # A stream has about a token in each event. A request that got nothing would have been
            # answered at some length on better hardware, so it borrows its model's last one.
            written = outcome.events or self._last_output.get(outcome.model, 1)
        if code == "ok":
            self._last_output[outcome.model] = written
        return RequestRecord(
            outcome.arrived_at,
            outcome.model,
            tokens.estimated_input(outcome.request) if read is None else read,
            written,
            outcome.first_byte_s,
            ended_at - outcome.arrived_at,
            code,
            outcome.cold,
            outcome.request.get("stream") is True,
            estimated,
            outcome.key,
            outcome.waits.queued_s,
            outcome.waits.loading_s,
            *_engine_times(outcome, ended_at, ends),
        )


def _engine_times(
    outcome: RequestOutcome, ended_at: float, reply: bytes
) -> tuple[float | None, float]:
    """What is left of a request's time after its waits, as reading and writing."""
    waits = outcome.waits
    rest_s = max(0.0, ended_at - outcome.arrived_at - waits.queued_s - waits.loading_s)
    writing_s: float | None
    if outcome.first_token_at is not None:
        writing_s = ended_at - outcome.first_token_at
    elif outcome.request.get("stream") is True or not APIS[outcome.path].output_limits:
        writing_s = 0.0
    elif (writing_s := tokens.reported_writing_s(reply)) is None:
        return None, rest_s
    return max(0.0, rest_s - writing_s), min(writing_s, rest_s)


def _had_it_all(outcome: RequestOutcome) -> bool:
    """Clients hang up at a stream's last event, which can be before the engine has closed it."""
    events = EventStream(outcome.path)
    events.feed(outcome.tail)
    return events.finished
