"""Getting a request to an engine that answers, however often that takes a new route.

All retries happen here, before the client has had a byte.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from placement.protocol.retries import ENGINE_RETRIES, pause_s
from placement.scheduler.commands import Route
from serve_apps.calls import ApiError, Broken, Call, Missed, Reply, Runners, read_head
from serve_apps.gateway.routing import Router

ANSWER_TOKENS = 2048
"""Room sought for an answer of unknown length, where an instance has less than its full context."""
BYTES_PER_TOKEN = 3
"""Low for most text, so that a prompt's length is seldom underrated."""


@dataclass(slots=True)
class EngineAnswer:
    route: Route
    reply: Reply
    head: bytes
    cold: bool


@dataclass(slots=True)
class _Search:
    """One request's tries so far."""

    call: Call
    may_evict: bool
    timeout_s: float
    began: float = field(default_factory=time.monotonic)
    route: Route | None = None
    """That of the latest try, if it got one."""
    cold: bool = False
    missed: str | None = None
    misses: int = 0
    failures: int = 0
    sought_room: bool = False


class Dispatcher:
    def __init__(self, router: Router, runners: Runners) -> None:
        self._router = router
        self._runners = runners

    async def answer(
        self, call: Call, may_evict: bool, timeout_s: float, min_context: int = 0
    ) -> EngineAnswer:
        """The caller must `finish` what this returns.

        A prompt that is too long for a shrunken instance asks for a larger one.
        """
        search = _Search(call, may_evict, timeout_s)
        contexts, too_long = [min_context], None
        while True:
            try:
                return await self._reach(search, contexts[-1])
            except ApiError as error:
                route = search.route
                if too_long and error.code == "does_not_fit":
                    contexts.pop()
                    if not contexts:
                        details = {**too_long.details, **error.details}
                        raise ApiError(too_long.code, too_long.message, details) from None
                elif route and error.code == "context_length_exceeded" and route.placement.degraded:
                    too_long, contexts = error, _larger_contexts(error, route, call)
                else:
                    raise

    def context_of(self, model: str) -> int:
        """The largest among the model's ready instances; 0 if none is known here."""
        routes = self._router.cached(model, 0)
        return max((route.placement.launch.context for route in routes), default=0)

    def finish(self, route: Route, reply: Reply | None) -> None:
        if reply:
            reply.close()
        in_flight = self._router.in_flight
        in_flight[route.instance] -= 1
        if not in_flight[route.instance]:
            del in_flight[route.instance]

    async def _reach(self, search: _Search, min_context: int) -> EngineAnswer:
        """Go on to another instance while one does not take the request, or fails under it."""
        call = search.call
        while True:
            route = await self._route(search, min_context)
            if route.placement.degraded and not (min_context or search.sought_room):
                route = await self._with_room_to_answer(search, route)
            try:
                return await self._try(route, call, search.cold)
            except (Missed, Broken) as error:
                self._router.drop(call.model, route)
                search.missed = route.instance
                search.misses += 1
                if isinstance(error, Broken):
                    search.failures, search.began = search.failures + 1, time.monotonic()
                    if search.failures > ENGINE_RETRIES:
                        raise
                    continue
            if pause := pause_s(search.misses):
                if time.monotonic() - search.began > search.timeout_s:
                    message = f"{call.model} is loaded, but {route.node} does not take requests."
                    raise ApiError("queue_timeout", message, retry_after_s=5.0)
                await asyncio.sleep(pause)

    async def _with_room_to_answer(self, search: _Search, route: Route) -> Route:
        """A larger instance, if this shrunken one would cut the answer short and a larger fits."""
        call, placement, search.sought_room = search.call, route.placement, True
        needed = len(call.body) // BYTES_PER_TOKEN + (call.output_tokens or ANSWER_TOKENS)
        wanted = min(needed, placement.full_context)
        if call.output_tokens != 0 and wanted > placement.launch.context:
            with contextlib.suppress(ApiError):
                return await self._route(search, wanted)
        search.route = route
        return route

    async def _route(self, search: _Search, min_context: int) -> Route:
        routes: Sequence[Route] = self._router.cached(search.call.model, min_context)
        if not routes:
            search.route, search.cold = None, True
            routes = await self._router.ask(
                search.call.model,
                min_context=min_context,
                may_evict=search.may_evict,
                waited_s=time.monotonic() - search.began,
                missed=search.missed,
                key=search.call.key,
                waits=search.call.waits,
            )
        search.route = self._router.choose(routes, search.call)
        return search.route

    async def _try(self, route: Route, call: Call, cold: bool) -> EngineAnswer:
        self._router.in_flight[route.instance] += 1
        reply = None
        try:
            reply = await self._runners.open(route, call)
            return EngineAnswer(route, reply, await read_head(reply), cold)
        except BaseException:
            self.finish(route, reply)
            raise


def _larger_contexts(error: ApiError, route: Route, call: Call) -> list[int]:
    """The contexts to ask for, the last first: with room for an answer, then the bare prompt."""
    least = route.placement.launch.context + 1
    if isinstance(tokens := error.details.get("n_prompt_tokens"), int):
        least = max(least, tokens + 1)
    return [least, least + min(call.output_tokens or ANSWER_TOKENS, ANSWER_TOKENS)]
