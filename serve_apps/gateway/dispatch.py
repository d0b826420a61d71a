"""Sends a request to an instance, and finds another route if that one misses or fails.

All retries happen here, before the client has had a byte.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from placement.protocol.retries import ENGINE_RETRIES, pause_s
from placement.scheduler.commands import Route
from serve_apps.calls import ApiError, Call, Reply, RetryableError, RouteMissed, Runners, read_head
from serve_apps.gateway.routing import Router

ANSWER_TOKENS = 2048
"""The context to allow for an answer of unknown length, when an instance's context is reduced."""
BYTES_PER_TOKEN = 3
"""Lower than most text has, so that a prompt's length is seldom underestimated."""


@dataclass(slots=True)
class EngineAnswer:
    route: Route
    reply: Reply
    head: bytes
    cold: bool
    """No route was cached, so the request had to ask the controller."""


@dataclass(slots=True)
class _Attempts:
    """The state of one request's attempts to reach an engine."""

    call: Call
    may_evict: bool
    timeout_s: float
    began: float = field(default_factory=time.monotonic)
    route: Route | None = None
    """The route of the latest attempt, if it got one."""
    cold: bool = False
    missed: str | None = None
    """The instance that last missed or failed."""
    misses: int = 0
    failures: int = 0
    asked_for_larger: bool = False


class Dispatcher:
    def __init__(self, router: Router, runners: Runners) -> None:
        self._router = router
        self._runners = runners

    async def answer(
        self, call: Call, may_evict: bool, timeout_s: float, min_context: int = 0
    ) -> EngineAnswer:
        """Return once an engine has begun to answer. The caller must then call `finish`.

        If the prompt is too long for an instance with a reduced context, a larger one is requested.
        """
        attempts = _Attempts(call, may_evict, timeout_s)
        contexts, too_long = [min_context], None
        while True:
            try:
                return await self._reach(attempts, contexts[-1])
            except ApiError as error:
                route = attempts.route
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
        """The largest context among the model's cached routes; 0 if there is none."""
        routes = self._router.cached(model, 0)
        return max((route.placement.launch.context for route in routes), default=0)

    def finish(self, route: Route, reply: Reply | None) -> None:
        if reply:
            reply.close()
        in_flight = self._router.in_flight
        in_flight[route.instance] -= 1
        if not in_flight[route.instance]:
            del in_flight[route.instance]

    async def _reach(self, attempts: _Attempts, min_context: int) -> EngineAnswer:
        """Try routes until an instance admits the request and begins its answer."""
        call = attempts.call
        while True:
            route = await self._route(attempts, min_context)
            if route.placement.degraded and not (min_context or attempts.asked_for_larger):
                route = await self._with_room_to_answer(attempts, route)
            try:
                return await self._try(route, call, attempts.cold)
            except (RouteMissed, RetryableError) as error:
                self._router.drop(call.model, route)
                attempts.missed = route.instance
                attempts.misses += 1
                if isinstance(error, RetryableError):
                    attempts.failures, attempts.began = attempts.failures + 1, time.monotonic()
                    if attempts.failures > ENGINE_RETRIES:
                        raise
                    continue
            if pause := pause_s(attempts.misses):
                if time.monotonic() - attempts.began > attempts.timeout_s:
                    message = f"{call.model} is loaded, but {route.node} does not take requests."
                    raise ApiError("queue_timeout", message, retry_after_s=5.0)
                await asyncio.sleep(pause)

    async def _with_room_to_answer(self, attempts: _Attempts, route: Route) -> Route:
        """Swap `route` for a larger instance, if its context would cut the answer and one fits."""
        call, placement, attempts.asked_for_larger = attempts.call, route.placement, True
        needed = len(call.body) // BYTES_PER_TOKEN + (call.output_tokens or ANSWER_TOKENS)
        wanted = min(needed, placement.full_context)
        if call.output_tokens != 0 and wanted > placement.launch.context:
            with contextlib.suppress(ApiError):
                return await self._route(attempts, wanted)
        attempts.route = route
        return route

    async def _route(self, attempts: _Attempts, min_context: int) -> Route:
        routes: Sequence[Route] = self._router.cached(attempts.call.model, min_context)
        if not routes:
            attempts.route, attempts.cold = None, True
            routes = await self._router.ask(
                attempts.call.model,
                min_context=min_context,
                may_evict=attempts.may_evict,
                waited_s=time.monotonic() - attempts.began,
                missed=attempts.missed,
                key=attempts.call.key,
                waits=attempts.call.waits,
            )
        attempts.route = self._router.choose(routes, attempts.call)
        return attempts.route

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
    """Contexts to request, as a stack: first with room for an answer, then for the prompt alone."""
    least = route.placement.launch.context + 1
    if isinstance(tokens := error.details.get("n_prompt_tokens"), int):
        least = max(least, tokens + 1)
    return [least, least + min(call.output_tokens or ANSWER_TOKENS, ANSWER_TOKENS)]
