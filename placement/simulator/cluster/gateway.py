"""The simulated gateway. It uses a cached route or asks the scheduler, and retries failures."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from placement.protocol.retries import ENGINE_RETRIES, pause_s
from placement.scheduler.commands import Deny, Grant, PublishRoutes, Route
from placement.scheduler.events import SchedulerEvent, WaiterArrived, WaiterId, WaiterLeft
from placement.simulator.cluster.environment import Environment
from placement.simulator.requests import SimulatedRequest

TellController = Callable[[SchedulerEvent], None]


class RequestTarget(Protocol):
    """What the gateway needs of a node."""

    def tick(self) -> None: ...

    def receive_request(self, request: SimulatedRequest, instance: str) -> None: ...


class SimulatedGateway:
    def __init__(
        self, env: Environment, nodes: Mapping[str, RequestTarget], tell: TellController
    ) -> None:
        self.open_requests = 0
        self.waiting: dict[WaiterId, tuple[SimulatedRequest, str | None]] = {}
        """Each waiting request, with the instance that last redirected it."""
        self._env, self._clock, self._nodes, self._tell_controller = env, env.clock, nodes, tell
        self._routes: dict[str, tuple[Route, ...]] = {}
        self._in_flight: Counter[str] = Counter()
        self._waiters: Counter[str] = Counter()
        self._last_instance: dict[tuple[str, str], str] = {}
        """The instance that last served each conversation."""

    def arrive(self, request: SimulatedRequest) -> None:
        self.open_requests += 1
        request.asking_since = self._clock.now
        self._route(request, None)

    def deliver(self, message: Grant | Deny | PublishRoutes) -> None:
        if isinstance(message, PublishRoutes):
            self._routes[message.model] = message.routes
        elif request := self._pop_waiter(message.waiter):
            if isinstance(message, Grant):
                self._send(request, message.routes)
            else:
                self._end(request, message.denial.code, message.denial.message)

    def ask_again(self) -> None:
        for waiter in self.waiting:
            self._ask(waiter)

    def leave(self, waiter: WaiterId) -> None:
        if request := self._pop_waiter(waiter):
            self._tell_controller(WaiterLeft(waiter=waiter, model=request.arrival.model))
            self._end(request, "client_left")

    def finished(
        self, request: SimulatedRequest, instance: str, error: str | None = None, message: str = ""
    ) -> None:
        self._in_flight[instance] -= 1
        self._end(request, error, message)

    def redirected(self, request: SimulatedRequest, instance: str) -> None:
        self._in_flight[instance] -= 1
        model = request.arrival.model
        self._routes[model] = tuple(
            r for r in self._routes.get(model, ()) if r.instance != instance
        )
        request.misses += 1
        self._clock.after(pause_s(request.misses), self._route, request, instance)

    def failed(self, request: SimulatedRequest, instance: str, code: str, message: str) -> None:
        request.retries += 1
        begun = request.first_token_at is not None
        if begun or request.retries > ENGINE_RETRIES or code == "client_left":
            self.finished(request, instance, code, message)
        else:
            request.asking_since = self._clock.now
            self.redirected(request, instance)

    def _route(self, request: SimulatedRequest, missed: str | None) -> None:
        model, tokens = request.arrival.model, request.arrival.input_tokens
        routes = [r for r in self._routes.get(model, ()) if r.placement.launch.context > tokens]
        if routes:
            self._send(request, routes)
            return
        request.cold = True
        if not self._waiters[model]:
            # A real gateway sends a fresh sample of its own node with its request for a route.
            next(iter(self._nodes.values())).tick()
        self._waiters[model] += 1
        waiter = ("gateway", self._env.next_number())
        self.waiting[waiter] = request, missed
        self._ask(waiter)

    def _ask(self, waiter: WaiterId) -> None:
        request, missed = self.waiting[waiter]
        model, tokens = request.arrival.model, request.arrival.input_tokens
        self._tell_controller(
            WaiterArrived(
                waiter=waiter,
                model=model,
                min_context=tokens + 1 if tokens >= self._env.least_context(model) else 0,
                may_evict=request.may_evict,
                waited_s=self._clock.now - request.asking_since,
                missed=missed,
            )
        )

    def _pop_waiter(self, waiter: WaiterId) -> SimulatedRequest | None:
        if (entry := self.waiting.pop(waiter, None)) is None:
            return None
        self._waiters[entry[0].arrival.model] -= 1
        return entry[0]

    def _send(self, request: SimulatedRequest, routes: Sequence[Route]) -> None:
        """Prefer the conversation's last replica if it has a free slot, else the least loaded."""
        route, arrival, in_flight = routes[0], request.arrival, self._in_flight
        if len(routes) > 1:
            last = self._last_instance.get((arrival.model, arrival.conversation))
            route = min(
                routes,
                key=lambda r: (
                    r.instance != last or in_flight[r.instance] >= r.placement.launch.slots,
                    in_flight[r.instance],
                ),
            )
        if arrival.conversation:
            self._last_instance[arrival.model, arrival.conversation] = route.instance
        in_flight[route.instance] += 1
        receive = self._nodes[route.node].receive_request
        self._clock.after(self._env.network_delay_s(), receive, request, route.instance)

    def _end(self, request: SimulatedRequest, error: str | None, message: str = "") -> None:
        request.ended_at, request.error, request.message = self._clock.now, error, message
        self.open_requests -= 1
