"""Decides which of an instance's requests run now, within its engine's slots and KV pool."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Literal

from fit.launch import Launch
from placement.node.commands import Admit, CountPrompt, NodeCommand, SetAside

REACTION_S = 3.0
"""The worst-case time to react to a filling pool: take a reading, then stop a request."""
LEAST_TOKENS_PER_S = 50.0
PASSING = 16
"""Only this many requests at the head of the queue may overtake one that does not fit the pool."""
FOR_A_SLOT, FOR_THE_POOL = "a slot", "room in the KV pool"


@dataclass(slots=True, eq=False, kw_only=True)
class Ticket:
    """One request at an instance, running or waiting."""

    prompt_tokens: int
    """An upper bound until it has been counted."""
    output_tokens: int | None
    resumable: bool = False
    sequences: int = 1
    arrived_at: float
    key: str = ""
    """The name of the key that it came with."""
    rank: tuple[int, int] = (0, 0)
    """Its place in the queue: its fair-queueing round, and then its request number."""
    admitted_at: float = 0.0
    set_aside_at: float | None = None
    count: Literal["unasked", "asked", "done"] = "unasked"
    decoded_tokens: int = 0
    leaving: bool = False
    """It is being set aside, and still holds its tokens."""


@dataclass(slots=True, kw_only=True)
class KvPool:
    """Predicts whether requests fit together in a KV pool whose overflow would fail them all.

    Requests are judged by the tokens that they hold and are about to generate, since one can be set
    aside before the pool fills. Those that cannot be set aside must fit even at their longest.
    """

    tokens: int
    context: int
    slots: int
    tokens_per_s: float = LEAST_TOKENS_PER_S
    """The fastest that one request has been seen to decode."""

    def holds(self, tickets: Collection[Ticket], reactions: int = 1) -> bool:
        """Whether the requests fit for the next `reactions` times `REACTION_S`."""
        reserved = [self._most(ticket) for ticket in tickets if not ticket.resumable]
        ahead = int(REACTION_S * self.tokens_per_s)
        if not reserved:  # All can resume after an overflow, so cap the margin on a fast engine.
            ahead = min(ahead, self.tokens // (4 * self.slots))
        soon = sum(self._soon(ticket, reactions * ahead) for ticket in tickets)
        return max(soon, sum(reserved)) <= self.tokens

    def _most(self, ticket: Ticket) -> int:
        most = self.context * ticket.sequences
        if ticket.output_tokens is None:
            return most
        return min(most, ticket.prompt_tokens + ticket.output_tokens)

    def _soon(self, ticket: Ticket, ahead: int) -> int:
        if ticket.sequences > 1:
            return self._most(ticket)
        return min(self._most(ticket), ticket.prompt_tokens + ticket.decoded_tokens + ahead)


class Admission:
    """One instance's request queue, with fair queueing among keys, and its traffic statistics.

    Each key's own requests are first come, first served. `waiting` is kept in order of rank.
    """

    def __init__(self, instance: str, launch: Launch, now: float) -> None:
        self.instance = instance
        self.concurrency = 1
        self.shared_pool = self.engine_is_short = False
        self.running: dict[int, Ticket] = {}
        self.waiting: dict[int, Ticket] = {}
        self.arrived = 0
        self.idle_since = now
        self.progressed_at = now
        self.cache_s = 0.0
        self.service_s = 0.0
        self.pool_wait_s = 0.0
        """Time in which a larger pool would have let another request run."""
        self._pool = KvPool(tokens=launch.pool_tokens, context=launch.context, slots=launch.slots)
        self._silent_s = 0.0
        """Time without progress on abandoned requests, kept so that retries hide no hang."""
        self._moved_at = now
        self._short_since: float | None = None
        self._last_prompt_tokens = 0
        self._round = 0
        """The highest round that has been admitted."""

    @property
    def waiting_for(self) -> str:
        if not self.waiting:
            return FOR_THE_POOL if self.engine_is_short and len(self.running) > 1 else ""
        return FOR_THE_POOL if len(self.running) < self.concurrency else FOR_A_SLOT

    def arrive(self, now: float, request: int, ticket: Ticket) -> list[NodeCommand]:
        self.arrived += 1
        ticket.rank = self._next_round(ticket.key), request
        self._enqueue(request, ticket)
        return self._review(now)

    def request_to_drop(self, key: str) -> int | None:
        """The last request in a full queue, if a new request of `key` would rank before it."""
        request, last = next(reversed(self.waiting.items()))
        return request if last.rank[0] > self._next_round(key) else None

    def longest_wait_s(self, now: float) -> float:
        if not self.waiting:
            return 0.0
        return now - min(t.set_aside_at or t.arrived_at for t in self.waiting.values())

    def recount(self, now: float, request: int, prompt_tokens: int | None) -> list[NodeCommand]:
        ticket = self.running.get(request) or self.waiting.get(request)
        if ticket and ticket.count != "done":
            ticket.prompt_tokens, ticket.count = prompt_tokens or ticket.prompt_tokens, "done"
        return self._review(now)

    def decoded(self, now: float, counts: Sequence[int], tokens_per_s: float) -> list[NodeCommand]:
        """Record generated tokens. Counts have no ids, so older requests get the larger ones."""
        self._pool.tokens_per_s = max(self._pool.tokens_per_s, tokens_per_s)
        most_first = sorted(counts, reverse=True)[: len(self.running)]
        for ticket, count in zip_longest(self.running.values(), most_first):
            ticket.decoded_tokens = count or 0
        return self._review(now)

    def set_aside(self, now: float, request: int, overflowed: bool) -> list[NodeCommand]:
        """Queue a running request again at its old rank. Its output now counts as its prompt."""
        if ticket := self._leave(now, request):
            ticket.prompt_tokens += ticket.decoded_tokens
            ticket.decoded_tokens, ticket.leaving, ticket.set_aside_at = 0, False, now
            ticket.resumable &= not overflowed
            self._enqueue(request, ticket)
        return self._review(now)

    def end(self, now: float, request: int, prefill_s: float) -> list[NodeCommand]:
        if ticket := self._leave(now, request):
            took_s = now - ticket.admitted_at
            self.service_s += (took_s - self.service_s) * (0.25 if self.service_s else 1)
            # A longer prompt most likely continues the last, and so adds to what is cached.
            if ticket.prompt_tokens > self._last_prompt_tokens:
                self.cache_s += prefill_s
            else:
                self.cache_s = max(prefill_s, self.cache_s / 2)
            self._last_prompt_tokens = ticket.prompt_tokens
            if not self.running:
                self._silent_s = 0.0 if prefill_s else now - self.progressed_at
        self.waiting.pop(request, None)
        return self._review(now)

    def overdue(self, now: float, queue_timeout: float, drain_timeout: float) -> list[int]:
        """The requests whose queue has not moved in time. One set aside gets `drain_timeout`."""
        return [
            request
            for request, ticket in self.waiting.items()
            if (
                now - max(ticket.arrived_at, self._moved_at) > queue_timeout
                if ticket.set_aside_at is None
                else now - ticket.set_aside_at > drain_timeout
            )
        ]

    def clear(self) -> tuple[list[int], list[int]]:
        """Drop every request. Returns those that the engine has seen, and then the others."""
        had = [*self.running, *(r for r, t in self.waiting.items() if t.set_aside_at is not None)]
        tickets, self.running, self.waiting = self.waiting, {}, {}
        return had, [request for request in tickets if request not in had]

    def drain_s(self, now: float) -> float:
        """Expected time to finish all requests. One past the usual time is assumed half done."""
        ages = [now - ticket.admitted_at for ticket in self.running.values()]
        longest = max((max(self.service_s - age, age / 2, 1e-3) for age in ages), default=0.0)
        return longest + self.service_s * len(self.waiting) / self.concurrency

    def _next_round(self, key: str) -> int:
        """The round for a new request. A key's are two apart, so a new key fits in between.

        Only requests that are still here count, so one that was cancelled costs its key nothing.
        """
        tickets = chain(reversed(self.waiting.values()), reversed(self.running.values()))
        after_its_own = next((ticket.rank[0] + 2 for ticket in tickets if ticket.key == key), 0)
        return max(self._round + 1, after_its_own)

    def _enqueue(self, request: int, ticket: Ticket) -> None:
        last = next(reversed(self.waiting.values()), ticket)
        self.waiting[request] = ticket
        if ticket.rank < last.rank:
            self.waiting = dict(sorted(self.waiting.items(), key=lambda item: item[1].rank))

    def _leave(self, now: float, request: int) -> Ticket | None:
        ticket = self.running.pop(request, None)
        if ticket and not self.running:
            self.idle_since = now
        return ticket

    def _review(self, now: float) -> list[NodeCommand]:
        if self._short_since is not None:
            self.pool_wait_s += now - self._short_since
        commands: list[NodeCommand] = [*self._relieve(), *self._fill(now)]
        self._short_since = now if self.waiting_for == FOR_THE_POOL else None
        return commands

    def _fits(self, tickets: Mapping[int, Ticket], reactions: int) -> bool:
        """Whether they fit the pool together. One alone always does: it ends at the context."""
        if len(tickets) < 2 or not self.shared_pool:
            return True
        return self._pool.holds(tickets.values(), reactions)

    def _relieve(self) -> Iterator[SetAside | CountPrompt]:
        """Set the youngest requests aside if the pool is about to fill."""
        staying = {request: t for request, t in self.running.items() if not t.leaving}
        while not self._fits(staying, reactions=1):
            if any(ticket.count != "done" for ticket in staying.values()):
                yield from self._count(staying)
                return
            if not (ranks := [ticket.rank for ticket in staying.values() if ticket.resumable]):
                return
            _, youngest = max(ranks)
            staying.pop(youngest).leaving = True
            yield SetAside(instance=self.instance, request=youngest)

    def _fill(self, now: float) -> Iterator[Admit | CountPrompt]:
        """Admit requests. To prevent starvation, one is overtaken only if older ones block it."""
        passed = 0
        while len(self.running) < self.concurrency and passed < min(PASSING, len(self.waiting)):
            request, ticket = next(islice(self.waiting.items(), passed, None))
            rivals = {**self.running, request: ticket}
            # Admit with twice the margin of `_relieve`, so that it is not set aside at once.
            if self._fits(rivals, reactions=2):
                if not self.running:
                    self.progressed_at = now - self._silent_s
                ticket.admitted_at = self._moved_at = now
                self._round = max(self._round, ticket.rank[0])
                self.running[request] = self.waiting.pop(request)
                yield Admit(request=request)
                continue
            yield from self._count(rivals)
            older = {number: rival for number, rival in rivals.items() if rival.rank <= ticket.rank}
            if any(t.count != "done" for t in rivals.values()) or self._fits(older, reactions=2):
                return
            passed += 1

    def _count(self, tickets: Mapping[int, Ticket]) -> Iterator[CountPrompt]:
        """Ask for exact prompt lengths, since the upper bounds may be all that keeps one out."""
        for request, ticket in tickets.items():
            if ticket.count == "unasked":
                ticket.count = "asked"
                yield CountPrompt(instance=self.instance, request=request)
