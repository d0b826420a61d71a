"""Turns finished requests into records of their times and token counts.

The gateway only queues each outcome. The records are made later and in batches, so that they delay
no reply, and go to the sinks: the metrics, the trace, the request log and the keys' usage.
"""

import asyncio
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from serve_apps.apis import APIS
from serve_apps.gateway.inference import RequestOutcome
from serve_apps.runner.engine_replies import EventStream

DELAY_S = 0.25
BATCH = 32
"""Kept small, because a batch is processed on the event loop that relays the streams."""
HEAD_BYTES = 1024
TAIL_BYTES = 1536
"""Engines put token counts at the start or the end of a reply, so only those are searched."""
PHASES = ("queued", "loading", "reading", "writing")
"""The parts of a request's time. An engine reads the prompt, and writes the answer."""

CHARACTERS_PER_TOKEN = 4
PROMPT_KEYS = (
    *("messages", "prompt", "input", "system", "instructions", "tools"),
    *("query", "documents"),
)
MEDIA_KEYS = frozenset({"image_url", "input_audio", "source", "file_data"})
WALK_LIMIT = 20_000
"""The most JSON values that an estimate visits, which bounds its time for a huge request."""

# Generated text cannot match, because a quote inside a JSON string follows a backslash.
_COUNT = re.compile(
    rb'"((?:prompt|completion|input|output|cache_read_input)_tokens|(?:prompt|cache|predicted)_n)"'
    rb": ?(\d{1,9})\b"
)
_WRITING_MS = re.compile(rb'"predicted_ms": ?(\d{1,12}(?:\.\d+)?)[,}]')


class RequestRecord(NamedTuple):
    """All that is kept of a request. After the first, the fields are the trace's columns."""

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
        """A client that leaves counts as a failure only if its answer had not begun."""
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
        batch = [self._record(outcome, ended_at) for outcome, ended_at in pending]
        for sink in self.sinks:
            sink(batch)

    def _record(self, outcome: RequestOutcome, ended_at: float) -> RequestRecord:
        ends = outcome.head[:HEAD_BYTES] + b"\0" + outcome.tail[-TAIL_BYTES:]
        read, written = reported_tokens(ends)
        code = (
            "ok"
            if outcome.code == "client_left" and _stream_was_complete(outcome)
            else outcome.code
        )
        if code != "ok":
            written = None
        estimated = read is None or written is None
        if written is None:
            # A stream has about one token in each event. A request that got no answer takes the
            # length of its model's last one, so that a replay of the trace counts it as demand.
            written = outcome.events or self._last_output.get(outcome.model, 1)
        if code == "ok":
            self._last_output[outcome.model] = written
        return RequestRecord(
            outcome.arrived_at,
            outcome.model,
            estimated_input_tokens(outcome.request) if read is None else read,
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
    """Splits the time that a request did not spend waiting into reading and writing."""
    waits = outcome.waits
    rest_s = max(0.0, ended_at - outcome.arrived_at - waits.queued_s - waits.loading_s)
    if outcome.first_token_at is not None:
        writing_s = ended_at - outcome.first_token_at
    elif outcome.request.get("stream") is True or not APIS[outcome.path].output_limits:
        writing_s = 0.0
    elif reported := _WRITING_MS.search(reply):  # From llama.cpp's `timings`.
        writing_s = float(reported[1]) / 1000
    else:
        return None, rest_s
    return max(0.0, rest_s - writing_s), min(writing_s, rest_s)


def _stream_was_complete(outcome: RequestOutcome) -> bool:
    """Clients hang up on a stream's last event, sometimes before the engine has closed it."""
    events = EventStream(outcome.path)
    events.feed(outcome.tail)
    return events.finished


def reported_tokens(reply: bytes) -> tuple[int | None, int | None]:
    """Input and output tokens from OpenAI's or Anthropic's `usage` or llama.cpp's `timings`."""
    counts = {key: int(value) for key, value in _COUNT.findall(reply)}
    if b"prompt_tokens" in counts:
        return counts[b"prompt_tokens"], counts.get(b"completion_tokens", 0)
    if b"prompt_n" in counts:
        return counts[b"prompt_n"] + counts.get(b"cache_n", 0), counts.get(b"predicted_n")
    if (fresh := counts.get(b"input_tokens")) is not None:
        return fresh + counts.get(b"cache_read_input_tokens", 0), counts.get(b"output_tokens")
    return None, counts.get(b"output_tokens")


def estimated_input_tokens(request: dict[str, Any]) -> int:
    """Estimates from the length of the prompt's text. Images and audio are not counted."""
    values = [request[key] for key in PROMPT_KEYS if key in request]
    characters = 0
    for value in values:  # The list grows as nested values are found.
        room = WALK_LIMIT - len(values)
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, list) and value and isinstance(value[0], int):
            characters += len(value) * CHARACTERS_PER_TOKEN
        elif isinstance(value, list):
            values += value[:room]
        elif isinstance(value, dict) and len(value) <= room:
            values += [item for key, item in value.items() if key not in MEDIA_KEYS]
    return max(1, characters // CHARACTERS_PER_TOKEN)
