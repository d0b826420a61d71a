"""A gateway: it routes from its cache, asks the scheduler otherwise, and retries until a token."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from placement.protocol.retries import ENGINE_RETRIES, pause_s
from placement.scheduler.commands import Deny, Grant, PublishRoutes, Route
from placement.scheduler.events import WaiterArrived, WaiterId, WaiterLeft
from placement.simulator.requests import SimulatedRequest

if TYPE_CHECKING:
    from placement.simulator.cluster.world import World


class SimulatedGateway:
    def __init__(self, world: "World") -> None:
        self.open_requests = 0
        self.waiting: dict[WaiterId, tuple[SimulatedRequest, str | None]] = {}
        """Each with the instance that last turned it away."""
        self._world = world
        self._clock = world.clock
        self._routes: dict[str, tuple[Route, ...]] = {}
        self._in_flight: Counter[str] = Counter()
        self._waiters: Counter[str] = Counter()
        self._homes: dict[tuple[str, str], str] = {}
        """The instance that last served each conversation."""

    def arrive(self, request: SimulatedRequest) -> None:
        self.open_requests += 1
        request.asking_since = self._clock.now
        self._route(request, None)

    def deliver(self, letter: Grant | Deny | PublishRoutes) -> None:
        if isinstance(letter, PublishRoutes):
            self._routes[letter.model] = letter.routes
        elif request := self._answered(letter.waiter):
            if isinstance(letter, Grant):
                self._send(request, letter.routes)
            else:
                self._end(request, letter.denial.code, letter.denial.message)

    def ask_again(self) -> None:
        for waiter in self.waiting:
            self._ask(waiter)

    def leave(self, waiter: WaiterId) -> None:
        if request := self._answered(waiter):
            self._world.control.tell(WaiterLeft(waiter=waiter, model=request.arrival.model))
            self._end(request, "client_left")

    def finished(self, request: SimulatedRequest, instance: str, error: str | None = None) -> None:
        self._in_flight[instance] -= 1
        self._end(request, error)

    def missed(self, request: SimulatedRequest, instance: str) -> None:
        self._in_flight[instance] -= 1
        model = request.arrival.model
        self._routes[model] = tuple(
            r for r in self._routes.get(model, ()) if r.instance != instance
        )
        request.misses += 1
        self._clock.after(pause_s(request.misses), self._route, request, instance)

    def broke(self, request: SimulatedRequest, instance: str, code: str, message: str) -> None:
        request.retries += 1
        begun = request.first_token_at is not None
        if begun or request.retries > ENGINE_RETRIES or code == "client_left":
            self._in_flight[instance] -= 1
            self._end(request, code, message)
        else:
            request.asking_since = self._clock.now
            self.missed(request, instance)

    def _route(self, request: SimulatedRequest, missed: str | None) -> None:
        model, tokens = request.arrival.model, request.arrival.input_tokens
        routes = [r for r in self._routes.get(model, ()) if r.placement.launch.context > tokens]
        if routes:
            self._send(request, routes)
            return
        world, request.cold = self._world, True
        if not self._waiters[model]:
            next(iter(world.hosts.values())).tick()
        self._waiters[model] += 1
        waiter = ("gateway", world.next_number())
        self.waiting[waiter] = request, missed
        self._ask(waiter)

    def _ask(self, waiter: WaiterId) -> None:
        request, missed = self.waiting[waiter]
        model, tokens = request.arrival.model, request.arrival.input_tokens
        self._world.control.tell(
            WaiterArrived(
                waiter=waiter,
                model=model,
                min_context=tokens + 1 if tokens >= self._world.least_context(model) else 0,
                may_evict=request.may_evict,
                waited_s=self._clock.now - request.asking_since,
                missed=missed,
            )
        )

    def _answered(self, waiter: WaiterId) -> SimulatedRequest | None:
        if (entry := self.waiting.pop(waiter, None)) is None:
            return None
        self._waiters[entry[0].arrival.model] -= 1
        return entry[0]

    def _send(self, request: SimulatedRequest, routes: Sequence[Route]) -> None:
        """To the least loaded replica, unless its conversation's has a slot free."""
        route, arrival, in_flight = routes[0], request.arrival, self._in_flight
        if len(routes) > 1:
            home = self._homes.get((arrival.model, arrival.conversation))
            route = min(
                routes,
                key=lambda r: (
                    r.instance != home or in_flight[r.instance] >= r.placement.launch.slots,
                    in_flight[r.instance],
                ),
            )
        if arrival.conversation:
            self._homes[arrival.model, arrival.conversation] = route.instance
        in_flight[route.instance] += 1
        world = self._world
        arrive = world.hosts[route.node].traffic.arrive
        self._clock.after(world.network.delay_s(), arrive, request, route.instance)

    def _end(self, request: SimulatedRequest, error: str | None, message: str = "") -> None:
        if self._world.witness:
            self._world.witness.request_ended(request)
        request.ended_at, request.error, request.message = self._clock.now, error, message
        self.open_requests -= 1
