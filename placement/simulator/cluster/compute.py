"""An engine's work: it reads prompts in rounds, and decodes answers together in one batch.

Requests share the engine's KV pool, and engines that are busy on one device share its time evenly.
No event is spent on a single token.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Protocol

from placement.simulator.cluster.clock import Clock
from placement.simulator.cluster.prompt_cache import PromptCache
from placement.simulator.requests import Attempt

Device = dict["Batch", None]
"""The batches that are busy on it."""

ROUND_TOKENS = 2048
"""Prompts that wait together are read in one round up to this size, as both engines batch them."""
SPARE_TOKENS = 16
"""A request enters the pool only with room for a page of its answer."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Speed:
    prefill_s: Callable[[int, int], float]
    """To read so many tokens, after so many that are cached."""
    step_s: Callable[[int, int], float]
    """One token for each of so many requests, whose contexts add up to so many tokens."""
    decoders: float = 1.0


class BatchListener(Protocol):
    def finished(self, job: Attempt) -> None: ...

    def overflowed(self, jobs: Sequence[Attempt]) -> None:
        """A pool that the engine does not manage has filled, which fails all that were in it."""


class Batch:
    def __init__(
        self,
        clock: Clock,
        speed: Speed,
        devices: Sequence[Device],
        cache: PromptCache,
        listener: BatchListener,
        *,
        manages_pool: bool,
    ) -> None:
        """With `manages_pool` it queues and preempts as vLLM does. Otherwise its node must."""
        self.speed = speed
        self.cache = cache
        self.frozen = self.busy = False
        self.waiting: deque[Attempt] = deque()
        """For room in the pool."""
        self._clock = clock
        self._devices = devices
        self._listener = listener
        self._manages_pool = manages_pool
        self._prompts: deque[Attempt] = deque()
        self._reading: list[Attempt] = []
        self._answering: list[Attempt] = []
        self._reading_left_s = 0.0
        self._step_s = self._share = 1.0
        self._at = clock.now
        self._timer = 0

    def add(self, job: Attempt) -> None:
        self._catch_up()
        job.decoded_tokens = 0.0
        self.waiting.append(job)
        self._go_on()

    def drop(self, job: Attempt) -> None:
        """Give a job up. It keeps its text, so it can be added again."""
        self._catch_up()
        if job in self._answering:
            self._release(job)
        for jobs in (self.waiting, self._prompts, self._reading):
            if job in jobs:
                jobs.remove(job)
        self._go_on()

    def clear(self) -> None:
        for jobs in (self.waiting, self._prompts, self._reading, self._answering):
            jobs.clear()
        self._go_on()

    def decoded_tokens(self) -> tuple[int, ...]:
        """By each job in the pool, since it last entered it."""
        self._catch_up()
        return tuple([int(job.decoded_tokens) for job in self._in_pool()])

    @property
    def tokens_per_s(self) -> float:
        return self._share / self._step_s if self._answering and not self._reading else 0.0

    def _in_pool(self) -> list[Attempt]:
        return [*self._answering, *self._reading, *self._prompts]

    def _used_tokens(self) -> float:
        return sum([job.prompt_tokens + job.decoded_tokens for job in self._in_pool()])

    def _release(self, job: Attempt) -> None:
        """Take it out of the pool. What it has said becomes part of its prompt."""
        self._answering.remove(job)
        said_tokens = min(round(job.decoded_tokens), job.output_tokens)
        job.prompt_tokens += said_tokens
        job.output_tokens -= said_tokens
        job.decoded_tokens = 0.0
        self.cache.keep(job.topic, job.prompt_tokens)

    def _catch_up(self) -> None:
        worked_s, self._at = (self._clock.now - self._at) * self._share, self._clock.now
        if self._reading:
            self._reading_left_s -= worked_s
        elif worked_s:
            for job in self._answering:
                job.decoded_tokens += worked_s / self._step_s

    def _go_on(self) -> None:
        if self.waiting:
            self._fill_pool()
        if self._prompts and not self._reading:
            self._begin_round()
        busy = bool(self._reading or self._answering)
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
            job = self.waiting[0]
            full = used_tokens + job.prompt_tokens + SPARE_TOKENS > self.cache.pool_tokens
            if full and used_tokens and self._manages_pool:
                return
            self._prompts.append(self.waiting.popleft())
            cached = self.cache.take(job.topic, used_tokens, job.prompt_tokens)
            job.cached_tokens = max(0, min(cached, job.shared_tokens, job.prompt_tokens - 1))
            used_tokens += job.prompt_tokens
            if job.request.admitted_at is None:
                job.request.admitted_at = self._clock.now

    def _begin_round(self) -> None:
        self._reading_left_s, round_tokens = 0.0, 0
        while self._prompts:
            job = self._prompts[0]
            new_tokens = job.prompt_tokens - job.cached_tokens
            round_tokens += new_tokens
            if self._reading and round_tokens > ROUND_TOKENS:
                return
            self._reading.append(self._prompts.popleft())
            seconds = self.speed.prefill_s(new_tokens, job.cached_tokens)
            job.prefill_s = job.prefill_s or seconds
            self._reading_left_s += seconds

    def _set_timer(self) -> None:
        self._timer += 1
        if not self.busy:
            return
        full_speed = 1.0 if self._reading else self.speed.decoders
        self._share = min(1.0, full_speed / max(map(len, self._devices)))
        work_s, due = self._reading_left_s, None
        if not self._reading:
            count, used_tokens = len(self._answering), self._used_tokens()
            due = min(self._answering, key=_steps_left)
            steps = _steps_left(due)
            until_full = (self.cache.pool_tokens - used_tokens) / count if count > 1 else inf
            if until_full < steps:
                steps, due = max(0.0, until_full), None
            # Contexts grow with each step, so the middle of the stretch gives its mean speed.
            self._step_s = self.speed.step_s(count, int(used_tokens + count * steps / 2))
            work_s = steps * self._step_s
        self._clock.after(max(0.0, work_s) / self._share, self._ring, self._timer, due)

    def _ring(self, timer: int, due: Attempt | None) -> None:
        """`due` has its last token. Without one, a round has been read or the pool is full."""
        if timer != self._timer or self.frozen:
            return
        self._catch_up()
        if due:
            self._release(due)
            self._go_on()
            self._listener.finished(due)
        elif self._reading:
            for job in self._reading:
                job.decoded_tokens = 1.0
                if job.request.first_token_at is None:
                    job.request.first_token_at = self._clock.now
            self._answering += self._reading
            self._reading = []
            self._go_on()
        elif self._manages_pool:
            self._release(youngest := self._answering[-1])
            self.waiting.appendleft(youngest)
            self._go_on()
        else:
            failed = list(self._answering)
            for job in failed:
                self._release(job)
            self.cache.clear()
            self._go_on()
            self._listener.overflowed(failed)


def _steps_left(job: Attempt) -> float:
    return job.output_tokens - job.decoded_tokens
