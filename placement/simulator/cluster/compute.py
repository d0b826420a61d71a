"""A simulated engine's work: it prefills prompts in rounds, and decodes answers in one batch.

Requests share the engine's KV pool, and engines that are busy on one device share its time evenly.
For speed, the clock gets one event for each change in a batch, and none for a single token.
"""

from collections import deque
from collections.abc import Sequence
from math import inf
from typing import Protocol

from fit.gpu_pace import Pace
from placement.simulator.cluster.caches import PromptCache
from placement.simulator.cluster.clock import Clock
from placement.simulator.requests import Attempt

Device = dict["Batch", None]
"""The batches that are busy on a device. A dict, because the order must be reproducible."""

ROUND_TOKENS = 2048
"""Prompts that wait together are read in one round up to this size, as both engines batch them."""
SPARE_TOKENS = 16
"""A request enters the pool only with room for a page of its answer."""


class BatchListener(Protocol):
    def finished(self, attempt: Attempt) -> None: ...

    def overflowed(self, attempts: Sequence[Attempt]) -> None:
        """llama.cpp's KV pool has filled, which fails every request that was in it."""


class Batch:
    def __init__(
        self,
        clock: Clock,
        pace: Pace,
        decoders: float,
        devices: Sequence[Device],
        cache: PromptCache,
        listener: BatchListener,
        *,
        manages_pool: bool,
    ) -> None:
        """With `manages_pool` the engine queues and preempts, like vLLM. Else the node must."""
        self._pace, self._decoders = pace, decoders
        self.cache = cache
        self.frozen = self.busy = False
        self.waiting: deque[Attempt] = deque()
        """The attempts that wait for room in the KV pool."""
        self._clock = clock
        self._devices = devices
        self._listener = listener
        self._manages_pool = manages_pool
        self._prompts: deque[Attempt] = deque()
        self._prefilling: list[Attempt] = []
        self._decoding: list[Attempt] = []
        self._prefill_left_s = 0.0
        self._step_s = self._share = 1.0
        self._at = clock.now
        self._timer = 0

    def add(self, attempt: Attempt) -> None:
        self._catch_up()
        attempt.decoded_tokens = 0.0
        self.waiting.append(attempt)
        self._reschedule()

    def drop(self, attempt: Attempt) -> None:
        """Remove an attempt. It keeps the tokens generated so far, so it can be added again."""
        self._catch_up()
        if attempt in self._decoding:
            self._release(attempt)
        for attempts in (self.waiting, self._prompts, self._prefilling):
            if attempt in attempts:
                attempts.remove(attempt)
        self._reschedule()

    def clear(self) -> None:
        for attempts in (self.waiting, self._prompts, self._prefilling, self._decoding):
            attempts.clear()
        self._reschedule()

    def decoded_tokens(self) -> tuple[int, ...]:
        """The tokens that each attempt in the KV pool has generated since it last entered."""
        self._catch_up()
        return tuple([int(attempt.decoded_tokens) for attempt in self._in_pool()])

    @property
    def tokens_per_s(self) -> float:
        return self._share / self._step_s if self._decoding and not self._prefilling else 0.0

    def _in_pool(self) -> list[Attempt]:
        return [*self._decoding, *self._prefilling, *self._prompts]

    def _used_tokens(self) -> float:
        return sum([attempt.prompt_tokens + attempt.decoded_tokens for attempt in self._in_pool()])

    def _release(self, attempt: Attempt) -> None:
        """Take an attempt out of the KV pool. Its output so far becomes part of its prompt."""
        self._decoding.remove(attempt)
        done_tokens = min(round(attempt.decoded_tokens), attempt.output_tokens)
        attempt.prompt_tokens += done_tokens
        attempt.output_tokens -= done_tokens
        attempt.decoded_tokens = 0.0
        self.cache.keep(attempt.cache_key, attempt.prompt_tokens)

    def _catch_up(self) -> None:
        worked_s, self._at = (self._clock.now - self._at) * self._share, self._clock.now
        if self._prefilling:
            self._prefill_left_s -= worked_s
        elif worked_s:
            for attempt in self._decoding:
                attempt.decoded_tokens += worked_s / self._step_s

    def _reschedule(self) -> None:
        if self.waiting:
            self._fill_pool()
        if self._prompts and not self._prefilling:
            self._begin_round()
        busy = bool(self._prefilling or self._decoding)
        if busy != self.busy:
            self.busy = busy
            for device in self._devices:
                if busy:
                    device[self] = None
                else:
                    del device[self]
            for neighbour in {b: None for device in self._devices for b in device if b is not self}:
                neighbour._catch_up()
                neighbour._set_timer()
        self._set_timer()

    def _fill_pool(self) -> None:
        """First come, first served. A lone request always fits."""
        used_tokens = self._used_tokens()
        while self.waiting:
            attempt = self.waiting[0]
            full = used_tokens + attempt.prompt_tokens + SPARE_TOKENS > self.cache.pool_tokens
            if full and used_tokens and self._manages_pool:
                return
            self._prompts.append(self.waiting.popleft())
            cached = self.cache.take(attempt.cache_key, used_tokens, attempt.prompt_tokens)
            attempt.cached_tokens = max(
                0, min(cached, attempt.shared_tokens, attempt.prompt_tokens - 1)
            )
            used_tokens += attempt.prompt_tokens
            if attempt.request.admitted_at is None:
                attempt.request.admitted_at = self._clock.now

    def _begin_round(self) -> None:
        self._prefill_left_s, round_tokens = 0.0, 0
        while self._prompts:
            attempt = self._prompts[0]
            new_tokens = attempt.prompt_tokens - attempt.cached_tokens
            round_tokens += new_tokens
            if self._prefilling and round_tokens > ROUND_TOKENS:
                return
            self._prefilling.append(self._prompts.popleft())
            seconds = self._pace.prefill_s(new_tokens, attempt.cached_tokens)
            attempt.prefill_s = attempt.prefill_s or seconds
            self._prefill_left_s += seconds

    def _set_timer(self) -> None:
        self._timer += 1
        if not self.busy:
            return
        full_speed = 1.0 if self._prefilling else self._decoders
        self._share = min(1.0, full_speed / max(map(len, self._devices)))
        work_s, due = self._prefill_left_s, None
        if not self._prefilling:
            count, used_tokens = len(self._decoding), self._used_tokens()
            due = min(self._decoding, key=_steps_left)
            steps = _steps_left(due)
            until_full = (self.cache.pool_tokens - used_tokens) / count if count > 1 else inf
            if until_full < steps:
                steps, due = max(0.0, until_full), None
            # Contexts grow with each step, so the middle of the stretch gives its mean speed.
            self._step_s = self._pace.decode_step_s(count, int(used_tokens + count * steps / 2))
            work_s = steps * self._step_s
        self._clock.after(max(0.0, work_s) / self._share, self._on_timer, self._timer, due)

    def _on_timer(self, timer: int, due: Attempt | None) -> None:
        """`due` has its last token. If it is None, a prefill ended or the KV pool filled."""
        if timer != self._timer or self.frozen:
            return
        self._catch_up()
        if due:
            self._release(due)
            self._reschedule()
            self._listener.finished(due)
        elif self._prefilling:
            for attempt in self._prefilling:
                attempt.decoded_tokens = 1.0
                if attempt.request.first_token_at is None:
                    attempt.request.first_token_at = self._clock.now
            self._decoding += self._prefilling
            self._prefilling = []
            self._reschedule()
        elif self._manages_pool:
            self._release(youngest := self._decoding[-1])
            self.waiting.appendleft(youngest)
            self._reschedule()
        else:
            failed = list(self._decoding)
            for attempt in failed:
                self._release(attempt)
            self.cache.clear()
            self._reschedule()
            self._listener.overflowed(failed)


def _steps_left(attempt: Attempt) -> float:
    return attempt.output_tokens - attempt.decoded_tokens
