"""Getting a request to an engine that answers, however often that takes a new route.

All retries happen here, before the client has had a byte.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from placement.scheduler.commands import Route
from serve_apps.calls import ApiError, Broken, Call, Missed, Reply, Runners
from serve_apps.gateway.routing import Router

ENGINE_RETRIES = 2
"""Bounded, because the request itself may be what ends the engine."""
FREE_MISSES = 2
MISS_PAUSE_S = 0.02
ANSWER_TOKENS = 1024
"""Room sought for the answer when a prompt needs a larger instance."""


@dataclass(slots=True)
class Answer:
    route: Route
    reply: Reply
    head: bytes
    """The first bytes of a stream, or the whole of any other reply."""
    cold: bool


class Dispatcher:
    def __init__(self, router: Router, runners: Runners) -> None:
        self._router = router
        self._runners = runners

    async def answer(self, call: Call, may_evict: bool, timeout_s: float) -> Answer:
        """The caller must `finish` what this returns."""
        router, began = self._router, time.monotonic()
        contexts, too_long = [0], None
        missed, misses, failures, cold = None, 0, 0, False
        while True:
            route = None
            routes: Sequence[Route] = router.cached(call.model, contexts[-1])
            try:
                if not routes:
                    cold = True
                    routes = await router.ask(
                        call.model,
                        min_context=contexts[-1],
                        may_evict=may_evict,
                        waited_s=time.monotonic() - began,
                        missed=missed,
                    )
                route = router.choose(routes, call)
                return await self._try(route, call, cold)
            except (Missed, Broken) as error:
                assert route is not None
                router.drop(call.model, route)
                missed, misses = route.instance, misses + 1
                if isinstance(error, Broken):
                    failures, began = failures + 1, time.monotonic()
                    if failures > ENGINE_RETRIES:
                        raise
                elif misses > FREE_MISSES:
                    if time.monotonic() - began > timeout_s:
                        message = (
                            f"{call.model} is loaded, but {route.node} does not take requests."
                        )
                        raise ApiError("queue_timeout", message, retry_after_s=5.0) from None
                    await asyncio.sleep(MISS_PAUSE_S * min(misses, 10))
            except ApiError as error:
                if too_long and error.code == "does_not_fit":
                    contexts.pop()
                    if not contexts:
                        details = {**too_long.details, **error.details}
                        raise ApiError(too_long.code, too_long.message, details) from None
                elif route and error.code == "context_length_exceeded" and route.placement.degraded:
                    too_long, contexts = error, _larger_contexts(error, route, call)
                else:
                    raise

    def finish(self, route: Route, reply: Reply | None) -> None:
        if reply:
            reply.close()
        in_flight = self._router.in_flight
        in_flight[route.instance] -= 1
        if not in_flight[route.instance]:
            del in_flight[route.instance]

    async def _try(self, route: Route, call: Call, cold: bool) -> Answer:
        self._router.in_flight[route.instance] += 1
        reply = None
        try:
            reply = await self._runners.open(route, call)
            chunks = [await reply.read()]
            while chunks[-1] and not reply.streamed:
                chunks.append(await reply.read())
        except BaseException:
            self.finish(route, reply)
            raise
        return Answer(route, reply, b"".join(chunks), cold)


def _larger_contexts(error: ApiError, route: Route, call: Call) -> list[int]:
    """The contexts to ask for, the last first: with room for an answer, then the bare prompt."""
    least = route.placement.launch.context + 1
    if isinstance(tokens := error.details.get("n_prompt_tokens"), int):
        least = max(least, tokens + 1)
    return [least, least + min(call.output_tokens or ANSWER_TOKENS, ANSWER_TOKENS)]
