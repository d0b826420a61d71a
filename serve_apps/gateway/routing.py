"""Chooses the instance for a request: from cached routes, or else by asking the controller."""

import asyncio
import itertools
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from hashlib import blake2b

import msgspec

from placement.config.catalogue import Catalogue
from placement.controller.messages import Loading, ResendRoutes, ToController
from placement.scheduler.commands import Deny, Grant, PublishRoutes, Route
from placement.scheduler.events import KeepAliveAsked, WaiterArrived, WaiterLeft
from serve_apps.apis import Json
from serve_apps.calls import ApiError, Call, Waits

RECHECK_S = 10.0
"""When to ask again for a dropped route: after the controller would have noticed a lost node."""
CONTROLLER_SILENT_S = 3.0
"""A controller that has accepted no report for this long is assumed to be down."""
REMEMBERED_CONVERSATIONS = 20_000
PREFIX_LENGTH = 512
"""How much of a plain prompt identifies its conversation, in characters or tokens."""
MOVE_MARGIN_REQUESTS = 2
"""A conversation moves, at the cost of a prefill, only if its replica has no free slot and another
has this many requests fewer."""
PREAMBLE_ROLES = ("system", "developer")


class Router:
    def __init__(
        self,
        node: str,
        boot: int,
        send: Callable[[ToController], None],
        report: Callable[[], Awaitable[None]],
        catalogue: Callable[[], Catalogue],
        silent_s: Callable[[], float] = float,
    ) -> None:
        """`report` sends this node's fresh memory sample, so the controller need not ask for it.

        Waiters are numbered from `boot`. `silent_s` gives how long the controller has been silent.
        """
        self.in_flight: Counter[str] = Counter()
        """The number of this gateway's requests in flight, by instance."""
        self.others_load: Callable[[Route], int] = lambda _: 0
        """Gives the number of other gateways' requests in flight at an instance."""
        self._balancer = Balancer(lambda r: self.in_flight[r.instance] + self.others_load(r))
        self._used_at = -math.inf
        self._closed = False
        self._node = node
        self._send = send
        self._report = report
        self._catalogue = catalogue
        self._routes: dict[str, tuple[Route, ...]] = {}
        self._published: dict[str, tuple[Route, ...]] = {}
        """Routes as the controller last sent them, including those that `drop` has removed."""
        self._silent_s = silent_s
        self._kept_alive: dict[str, tuple[str, float]] = {}
        self._numbers = itertools.count(boot)
        self._waiting: dict[int, tuple[WaiterArrived, asyncio.Future[Grant | Deny]]] = {}
        self._loading_since: dict[int, float] = {}
        """When each waiter's model began to load, if it has."""

    def cached(self, model: str, min_context: int) -> list[Route]:
        routes = self._routes.get(model, ())
        return [route for route in routes if route.placement.launch.context >= min_context]

    def choose(self, routes: Sequence[Route], call: Call) -> Route:
        """The balancer sees a single instance's conversations too, if it may gain a replica."""
        self._used_at = time.monotonic()
        spec = self._catalogue().models.get(call.model)
        if len(routes) == 1 and (spec is None or spec.replicas.max == 1):
            return routes[0]
        return self._balancer.choose(sorted(routes, key=lambda r: r.node != self._node), call)

    async def ask(
        self,
        model: str,
        *,
        min_context: int = 0,
        may_evict: bool = True,
        waited_s: float = 0.0,
        missed: str | None = None,
        will_call: bool = True,
        key: str = "",
        waits: Waits | None = None,
    ) -> tuple[Route, ...]:
        """Ask the controller for a ready instance, and wait. Raises `ApiError` if it refuses.

        However it ends, the time is added to `waits`.
        """
        number, began = next(self._numbers), time.monotonic()
        waiter = WaiterArrived(
            waiter=(self._node, number),
            model=model,
            min_context=min_context,
            may_evict=may_evict,
            waited_s=waited_s,
            missed=missed,
            will_call=will_call,
            key=key,
        )
        if not any(other.model == model for other, _ in self._waiting.values()):
            await self._report()
        if self._closed:
            raise self._stopping()
        future: asyncio.Future[Grant | Deny] = asyncio.get_running_loop().create_future()
        self._waiting[number] = (waiter, future)
        self._send(waiter)
        try:
            while not (await asyncio.wait([future], timeout=CONTROLLER_SILENT_S / 3))[0]:
                # The controller is down and cannot say whether dropped routes work, so retry them.
                if will_call and self._silent_s() > CONTROLLER_SILENT_S:
                    self._routes[model] = self._published.get(model, ())
                    if routes := self.cached(model, min_context):
                        self._send(WaiterLeft(waiter=waiter.waiter, model=model))
                        return tuple(routes)
            answer = future.result()
        except asyncio.CancelledError:
            self._send(WaiterLeft(waiter=waiter.waiter, model=model))
            raise
        finally:
            del self._waiting[number]
            now = time.monotonic()
            loading_since = max(began, self._loading_since.pop(number, now))
            if waits:
                waits.queued_s += loading_since - began
                waits.loading_s += now - loading_since
        if isinstance(answer, Deny):
            denial = answer.denial
            raise ApiError(denial.code, denial.message, denial.details, denial.retry_after_s)
        known = self._routes.get(model, ())
        self._routes[model] = (*known, *(route for route in answer.routes if route not in known))
        return answer.routes

    def keep_alive(self, model: str, seconds: float | None, instance: str = "") -> None:
        """Pass Ollama's `keep_alive` to the controller if it changed; clients always repeat it.

        `seconds` is None if the request had none. That only cancels a pending `keep_alive: 0`.
        """
        last = self._kept_alive.get(model)
        if seconds is None and last and last[1] == 0:
            spec = self._catalogue().models.get(model)
            seconds = math.inf if spec is None or spec.idle_timeout is None else spec.idle_timeout
        if seconds is not None and (not instance or last != (instance, seconds)):
            self._kept_alive[model] = (instance, seconds)
            self._send(KeepAliveAsked(model=model, seconds=seconds))

    def idle_s(self) -> float:
        """How long this gateway has had no request."""
        if self.in_flight or self._waiting:
            self._used_at = time.monotonic()
        return time.monotonic() - self._used_at

    def drop(self, model: str, route: Route) -> None:
        """Forget a route that missed. If replicas remain, no miss will refresh it, so ask later."""
        known = self._routes[model]
        self._routes[model] = tuple(r for r in known if r.instance != route.instance)
        if 0 < len(self._routes[model]) < len(known):
            asyncio.get_running_loop().call_later(RECHECK_S, self._send, ResendRoutes((model,)))

    def deliver(self, message: Grant | Deny | PublishRoutes | Loading) -> None:
        if isinstance(message, PublishRoutes):
            self._routes[message.model] = self._published[message.model] = message.routes
        elif isinstance(message, Loading):
            for number, (waiter, _) in self._waiting.items():
                if waiter.model == message.model:
                    self._loading_since.setdefault(number, time.monotonic() - message.for_s)
        elif (entry := self._waiting.get(message.waiter[1])) and not entry[1].done():
            entry[1].set_result(message)

    def introduce(self) -> None:
        """Ask a new controller for the cached routes again, and resend every waiter."""
        self._kept_alive.clear()
        self._send(ResendRoutes(tuple(self._routes)))
        for waiter, _ in self._waiting.values():
            self._send(waiter)

    def give_up(self) -> None:
        """Fail every waiter, because no controller is there to time them out."""
        message = "The placement controller does not answer, so no model can be loaded."
        self._fail_all(lambda: ApiError("controller_unavailable", message, retry_after_s=5))

    def close(self) -> None:
        """Fail every waiter, and every later call to `ask`."""
        self._closed = True
        self._fail_all(self._stopping)

    def _stopping(self) -> ApiError:
        return ApiError("node_lost", f"Roost is stopping on {self._node}.", retry_after_s=5)

    def _fail_all(self, error: Callable[[], ApiError]) -> None:
        for _, future in self._waiting.values():
            if not future.done():
                future.set_exception(error())


class Balancer:
    """Picks the least loaded replica, unless another has the conversation in its KV cache.

    A conversation is identified by a digest of its opening messages. For one that this gateway has
    not seen, the digest ranks the replicas, so that every gateway makes the same guess.
    """

    def __init__(self, load: Callable[[Route], int]) -> None:
        self._load = load
        self._last_instance: OrderedDict[bytes, str] = OrderedDict()

    def choose(self, routes: Sequence[Route], call: Call) -> Route:
        opening, continued = _opening(call.request)
        loads = {route.instance: self._load(route) for route in routes}
        if opening is None:
            return min(routes, key=lambda route: loads[route.instance])
        key = _digest(msgspec.json.encode((call.model, opening)))
        ranked = sorted(routes, key=lambda route: _digest(key + route.instance.encode()))
        chosen = min(ranked, key=lambda route: loads[route.instance])
        known = self._last_instance.pop(key, None)
        previous = next((r for r in routes if r.instance == known), ranked[0])
        if continued or (previous.instance == known and "prompt" in call.request):
            load = loads[previous.instance]
            has_slot = load < previous.placement.launch.slots
            if has_slot or load - loads[chosen.instance] < MOVE_MARGIN_REQUESTS:
                chosen = previous
        self._last_instance[key] = chosen.instance
        if len(self._last_instance) > REMEMBERED_CONVERSATIONS:
            self._last_instance.popitem(last=False)
        return chosen


def _opening(request: Json) -> tuple[object, bool]:
    """What every turn of a conversation begins with, and whether this is a later turn."""
    if key := request.get("prompt_cache_key"):
        return key, True
    if isinstance(prompt := request.get("prompt"), str | list):
        return prompt[:PREFIX_LENGTH], False
    messages = request.get("messages") or request.get("input")
    if not isinstance(messages, list):
        return None, False
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            break
        if message.get("role") not in PREAMBLE_ROLES:
            preamble = request.get("system") or request.get("instructions")
            return (preamble, messages[: index + 1]), index + 1 < len(messages)
    return None, False


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=12).digest()
