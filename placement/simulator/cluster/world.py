"""Builds a simulated cluster, and drives it with a trace's requests, periodic ticks and faults."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import product
from math import inf

from fit.plan import Placement, Victim
from fit.snapshot import NodeView
from placement.protocol import orders
from placement.protocol.reports import DRAINING
from placement.scheduler import events
from placement.scheduler.machine import TICK_S
from placement.scheduler.model import revision_of
from placement.simulator.cluster.controller import SimulatedController
from placement.simulator.cluster.engine import Process
from placement.simulator.cluster.environment import Environment
from placement.simulator.cluster.gateway import SimulatedGateway
from placement.simulator.cluster.node import SimulatedNode
from placement.simulator.requests import Arrival, SimulatedRequest
from placement.simulator.results import StateSpan
from placement.simulator.setting import Faults, Setting

SETTLE_S = 0.5
"""The controller starts this long before time zero, so that it has the nodes' reports by then."""
SETTLED = frozenset({"ready", "parked"})
NO_FAULTS = Faults()
EVENTS_BETWEEN_CHECKS = 4000
QUIET_TICK_S = 5.0
"""Ticks take most of a run's time, so the simulator spaces them out while they decide nothing."""


class World:
    def __init__(self, setting: Setting) -> None:
        self.env = env = Environment(setting)
        self.clock = env.clock
        self.requests: list[SimulatedRequest] = []
        self.nodes: dict[str, SimulatedNode] = {}
        self.gateway = SimulatedGateway(env, self.nodes, self._tell_controller)
        self.controller = SimulatedController(env, setting, self.nodes, self.gateway)
        self._orders_given: Counter[str] = Counter()
        self._coming: list[SimulatedRequest] = []
        """The requests that have yet to arrive, with the next one last."""
        self._ticked_at = -inf
        timeouts = [spec.idle_timeout for spec in env.catalogue.models.values()]
        self._longest_pause_s = min(filter(None, timeouts), default=inf) / 20
        """Ticks are at most this far apart, so that an idle timeout is at most 5% late."""
        for view in setting.nodes:
            self.join(view)
        self._preload(setting.parked, park=True)
        self._preload(setting.resident, park=False)
        self.clock.at(-SETTLE_S, self.controller.start, 0.0)
        self.clock.at(-SETTLE_S, self.controller.restore_demand)
        self.clock.at(-SETTLE_S, self._tick)

    def join(self, view: NodeView) -> None:
        self.env.views[view.name] = view
        self.nodes[view.name] = SimulatedNode(self.env, view, self.gateway, self._tell_controller)

    def play(
        self, trace: Iterable[Arrival], until: Callable[[], bool] | None = None
    ) -> list[SimulatedRequest]:
        """Run until every request has ended, or `until`, which is called now and then, is true."""
        requests = list(map(SimulatedRequest, sorted(trace, key=lambda row: row.time_s)))
        self.requests += requests
        self._coming = requests[::-1]
        if requests:
            self.clock.at(requests[0].arrival.time_s, self._arrive)
            self._schedule_faults()
        advance, gateway = self.clock.advance, self.gateway
        events_run = 0
        while self._coming or gateway.open_requests:
            advance()
            events_run += 1
            if until and events_run % EVENTS_BETWEEN_CHECKS == 0 and until():
                break
        return requests

    def run_until(self, time_s: float) -> None:
        while self.clock.next_at <= time_s:
            self.clock.advance()
        self.clock.now = max(self.clock.now, time_s)

    def processes(self) -> list[tuple[SimulatedNode, Process]]:
        return [(node, p) for node in self.nodes.values() for p in node.processes.values()]

    def timeline(self) -> list[StateSpan]:
        """Every span since time zero, including those that have not ended."""
        spans = [*self.env.spans, *(node.span_of(process) for node, process in self.processes())]
        spans = [span._replace(start_s=max(0.0, span.start_s)) for span in spans if span.end_s > 0]
        return sorted(spans, key=lambda span: span.start_s)

    def _tell_controller(self, event: events.SchedulerEvent) -> None:
        self.env.send(self.controller.step, event)

    def _preload(self, placements: Iterable[Placement], park: bool) -> None:
        """Start instances as an earlier scheduler would have. The run's scheduler adopts them."""
        catalogue = self.env.catalogue
        for placement in placements:
            spec, id = catalogue.models[placement.model], f"{self.env.next_number():09x}"
            start = orders.Start(
                instance=id,
                placement=placement,
                revision=revision_of(spec),
                fingerprint=placement.model,
                priority=spec.priority,
                pinned=spec.floor > 0,
            )
            self._order(placement, start, orders.Proceed(instance=id))
            if park and catalogue.policy.parking:
                victim = Victim(id=id, model=placement.model, park=True)
                self._order(placement, orders.Evict(victims=(victim,)))
            elif park:
                self._order(placement, orders.Halt(instance=id))

    def _order(self, placement: Placement, *actions: orders.Action) -> None:
        """Send orders to each of the placement's nodes, and run until they are carried out."""
        for part, action in product(placement.parts, actions):
            node = self.nodes[part.node]
            self._orders_given[part.node] += 1
            number, boot = self._orders_given[part.node], node.machine.boot if node.machine else 0
            node.receive_order(orders.Order(boot=boot, epoch=1, number=number, action=action))
        while self.clock.next_at < inf:
            self.clock.advance()

    def _arrive(self) -> None:
        self.gateway.arrive(self._coming.pop())
        if self._coming:
            self.clock.at(self._coming[-1].arrival.time_s, self._arrive)

    def _tick(self) -> None:
        now = self.clock.now
        tick_s = min([n.machine.tick_s for n in self.nodes.values() if n.machine] or [TICK_S])
        quiet_s = min(QUIET_TICK_S, self._longest_pause_s)
        if now - self._ticked_at >= quiet_s - 1e-9 or not self._is_quiet():
            for node in self.nodes.values():
                node.tick()
            if now - self._ticked_at >= TICK_S - 1e-9:
                self._ticked_at = now
                self.clock.after(tick_s / 100, self.controller.step, events.Ticked())
                if self.env.faults.loss:
                    self.gateway.ask_again()
        self.clock.after(max(tick_s, self._idle_pause_s()), self._tick)

    def _is_quiet(self) -> bool:
        """True if nothing queues, drains, scales or shares a KV pool, so a tick decides nothing."""
        scheduler = self.controller.scheduler
        if not (self._coming and scheduler and self.env.faults == NO_FAULTS):
            return False
        cluster = scheduler.cluster
        if any(model.wait.until < inf for model in cluster.waiting.values()):
            return False
        if any(not m.spec.floor <= len(m.parts) <= 1 for m in cluster.models.values()):
            return False
        for node in self.nodes.values():
            if node.machine is None:
                return False
            for instance in node.machine.instances.values():
                requests = instance.requests
                if requests.waiting or len(requests.running) > 1 or instance.phase in DRAINING:
                    return False
        return True

    def _idle_pause_s(self) -> float:
        """Ticks slow down while nothing happens, so that a long gap in a trace costs little."""
        env, now, processes = self.env, self.clock.now, self.processes()
        if self.gateway.open_requests or any(p.state not in SETTLED for _, p in processes):
            env.active_at = now
        if not (self._coming and env.reliable_network):
            return 0.0
        gap_s = self._coming[-1].arrival.time_s - now
        return min((now - env.active_at) / 2, gap_s, self._longest_pause_s if processes else inf)

    def _schedule_faults(self) -> None:
        faults = self.env.faults
        self._schedule_fault(faults.engine_crashes_per_hour, self._crash_engine)
        self._schedule_fault(faults.engine_hangs_per_hour, self._hang_engine)
        self._schedule_fault(faults.node_crashes_per_hour, self._crash_node)
        self._schedule_fault(faults.controller_crashes_per_hour, self._crash_controller)

    def _schedule_fault(self, per_hour: float, inject: Callable[[], None]) -> None:
        def due() -> None:
            if self._coming:
                self.env.active_at = self.clock.now
                inject()
                self._schedule_fault(per_hour, inject)

        if per_hour:
            self.clock.after(self.env.random.expovariate(per_hour / 3600), due)

    def _crash_engine(self) -> None:
        if processes := self.processes():
            node, process = self.env.random.choice(processes)
            node.kill(process)

    def _hang_engine(self) -> None:
        if processes := self.processes():
            self.env.random.choice(processes)[1].batch.frozen = True

    def _crash_node(self) -> None:
        node = self.env.random.choice(list(self.nodes.values()))
        if node.machine:
            node.crash()
            self._after_downtime(node.boot)

    def _crash_controller(self) -> None:
        if self.controller.scheduler:
            self.controller.crash()
            self._after_downtime(self.controller.start)

    def _after_downtime(self, restart: Callable[[], None]) -> None:
        self.clock.after(self.env.random.expovariate(1 / self.env.faults.downtime_s), restart)
