"""The imagined cluster: nodes, a controller and a gateway on one clock, fed from a trace."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, product
from math import inf
from random import Random
from typing import NamedTuple, Protocol

from fit.launch import Launch
from fit.plan import Part, Placement, Victim
from fit.planner import context_band
from fit.snapshot import RAM, NodeView
from placement.config.catalogue import Catalogue
from placement.models.store.records import Inspection
from placement.node.commands import NodeCommand
from placement.node.events import NodeEvent
from placement.protocol import orders
from placement.protocol.reports import DRAINING
from placement.scheduler import events
from placement.scheduler.commands import Decision, SchedulerCommand
from placement.scheduler.machine import TICK_S, Scheduler
from placement.scheduler.model import revision_of
from placement.scheduler.tuning import Tuning
from placement.simulator.cluster.clock import Clock
from placement.simulator.cluster.controller import SimulatedController
from placement.simulator.cluster.engine import GroundTruth, Process, ground_truth_of
from placement.simulator.cluster.faults import Faults, FaultyNetwork
from placement.simulator.cluster.gateway import SimulatedGateway
from placement.simulator.cluster.node import SimulatedNode
from placement.simulator.requests import Arrival, SimulatedRequest
from placement.simulator.traits import Traits

SETTLE_S = 0.5
"""Between the nodes' first reports and time zero."""
PRELOAD_S = 1e6
SETTLED = frozenset({"ready", "parked"})
DEFAULT_TRAITS = Traits()
NO_FAULTS = Faults()
EVENTS_BETWEEN_ASKING = 4000
CALM_TICK_S = 5.0
"""Ticks take most of a run's time, so the simulator spaces them out while they decide nothing."""


class Stay(NamedTuple):
    """A span of time that one part of an instance spent in one state."""

    model: str
    instance: str
    node: str
    gpus: tuple[int, ...]
    """Indices on the node; empty for the CPU."""
    state: str
    """starting, ready, parking, parked or waking."""
    start_s: float
    end_s: float
    gpu_bytes: int
    ram_bytes: int


class Witness(Protocol):
    """Sees every step of both machines, before their commands are carried out."""

    def attend(self, world: "World") -> None: ...

    def node_stepped(
        self, host: SimulatedNode, event: NodeEvent, commands: list[NodeCommand]
    ) -> None: ...

    def scheduler_stepped(
        self, scheduler: Scheduler, event: events.SchedulerEvent, commands: list[SchedulerCommand]
    ) -> None: ...

    def request_ended(self, request: SimulatedRequest) -> None: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Setting:
    """All that a run depends on, apart from its trace."""

    catalogue: Catalogue
    inspections: Mapping[str, Inspection | str]
    nodes: Sequence[NodeView]
    resident: Sequence[Placement] = ()
    """Loaded before time zero."""
    parked: Sequence[Placement] = ()
    """Loaded and parked before those."""
    demand: Mapping[str, float] = field(default_factory=dict)
    """Requests each second, as the scheduler has counted them by time zero."""
    tuning: Tuning = field(default_factory=Tuning)
    traits: Mapping[str, Traits] | None = None
    faults: Faults = field(default_factory=Faults)
    seed: int = 0
    can_grow: bool = False


class World:
    def __init__(self, setting: Setting, witness: Witness | None = None) -> None:
        self.catalogue = setting.catalogue
        self.inspections = setting.inspections
        self.faults = setting.faults
        self.witness = witness
        self.next_number = count(1).__next__
        self.requests: list[SimulatedRequest] = []
        self.stays: list[Stay] = []
        self.decisions: list[Decision] = []
        self.traits = dict(setting.traits or {})
        self._random = Random(setting.seed)
        if error := self.faults.memory_error:
            for name in self.catalogue.models:
                factor = self._random.uniform(1 - error, 1 + error)
                self.traits[name] = replace(self.traits_of(name), memory_factor=factor)
        self._views = {node.name: node for node in setting.nodes}
        self._estimates: dict[tuple[str, Launch], Placement] = {}
        self._least_contexts: dict[str, int] = {}
        self._orders_given: Counter[str] = Counter()
        self._coming: list[SimulatedRequest] = []
        self._active_at, self._ticked_at = 0.0, -inf
        timeouts = [spec.idle_timeout for spec in self.catalogue.models.values()]
        self._longest_rest_s = min(filter(None, timeouts), default=inf) / 20

        self.clock = Clock(-PRELOAD_S)
        self.network = FaultyNetwork(self.clock, self.faults, self._random)
        self.gateway = SimulatedGateway(self)
        self.control = SimulatedController(self, setting.tuning, setting.can_grow)
        self.hosts: dict[str, SimulatedNode] = {}
        for node in setting.nodes:
            self.join(node)
        if witness:
            witness.attend(self)
        self._preload(setting.parked, park=True)
        self._preload(setting.resident, park=False)
        self.clock.at(-SETTLE_S, self.control.start, 0.0)
        self.clock.at(-SETTLE_S, self.control.recall, setting.demand)
        self.clock.at(-SETTLE_S, self._beat)

    def join(self, node: NodeView) -> None:
        self._views[node.name] = node
        self.hosts[node.name] = SimulatedNode(self, node)

    def play(
        self, trace: Iterable[Arrival], until: Callable[[], bool] | None = None
    ) -> list[SimulatedRequest]:
        """Run until every request of the trace has ended, or `until`, asked now and then, holds."""
        requests = [
            SimulatedRequest(arrival) for arrival in sorted(trace, key=lambda row: row.time_s)
        ]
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
            if until and events_run % EVENTS_BETWEEN_ASKING == 0 and until():
                break
        return requests

    def run_until(self, time_s: float) -> None:
        while self.clock.next_at <= time_s:
            self.clock.advance()
        self.clock.now = max(self.clock.now, time_s)

    def timeline(self) -> list[Stay]:
        living = [p for host in self.hosts.values() for p in host.processes.values()]
        stays = [*self.stays, *map(self._stay, living)]
        stays = [stay._replace(start_s=max(0.0, stay.start_s)) for stay in stays if stay.end_s > 0]
        return sorted(stays, key=lambda stay: stay.start_s)

    def record(self, process: Process) -> None:
        """A process is about to change state, or to end."""
        self._active_at = max(0.0, self.clock.now)
        if process.state:
            self.stays.append(self._stay(process))

    def traits_of(self, model: str) -> Traits:
        return self.traits.get(model, DEFAULT_TRAITS)

    def nature(self, placement: Placement, part: Part) -> GroundTruth:
        model, inspection = placement.model, self.inspections[placement.model]
        assert not isinstance(inspection, str), "nothing is planned for an unreadable model"
        estimated = self._estimates.setdefault((model, placement.launch), placement)
        if _outline(estimated) != _outline(placement):
            estimated = placement  # The same launch on another kind of node, or with other tiers.
        shape = inspection.shapes[placement.launch.engine]
        return ground_truth_of(
            shape, placement, estimated, part, self._views, self.traits_of(model)
        )

    def least_context(self, model: str) -> int:
        """A prompt shorter than this suits every instance that the model can have."""
        if model not in self._least_contexts:
            inspection, rules = self.inspections[model], self.catalogue.models[model].rules
            shapes = () if isinstance(inspection, str) else inspection.shapes.values()
            bands = (context_band(shape, rules)[0] for shape in shapes)
            self._least_contexts[model] = min(bands, default=0)
        return self._least_contexts[model]

    def _stay(self, process: Process) -> Stay:
        part, tier = process.part, process.tier
        sizes = tier.claims if tier and process.state == "parked" else process.nature.ready_bytes
        return Stay(
            process.placement.model,
            process.instance,
            part.node,
            tuple([g.index or 0 for g in self._views[part.node].gpus if g.key in part.gpus]),
            process.state,
            process.since,
            self.clock.now,
            sum([size for key, size in sizes.items() if key != RAM]),
            process.held.get(RAM, 0),
        )

    def _preload(self, placements: Iterable[Placement], park: bool) -> None:
        """Start them as an earlier scheduler would have. The real one takes them over."""
        for placement in placements:
            spec, id = self.catalogue.models[placement.model], f"{self.next_number():09x}"
            start = orders.Start(
                instance=id,
                placement=placement,
                revision=revision_of(spec),
                fingerprint=placement.model,
                priority=spec.priority,
                pinned=spec.floor > 0,
            )
            self._order(placement, start, orders.Proceed(instance=id))
            if park and self.catalogue.policy.parking:
                victim = Victim(id=id, model=placement.model, park=True)
                self._order(placement, orders.Evict(victims=(victim,)))
            elif park:
                self._order(placement, orders.Halt(instance=id))

    def _order(self, placement: Placement, *actions: orders.Action) -> None:
        """Give orders to each of its nodes, and let all that follows from them happen."""
        for part, action in product(placement.parts, actions):
            host = self.hosts[part.node]
            self._orders_given[part.node] += 1
            number, boot = self._orders_given[part.node], host.node.boot if host.node else 0
            host.obey(orders.Order(boot=boot, epoch=1, number=number, action=action))
        while self.clock.next_at < inf:
            self.clock.advance()

    def _arrive(self) -> None:
        self.gateway.arrive(self._coming.pop())
        if self._coming:
            self.clock.at(self._coming[-1].arrival.time_s, self._arrive)

    def _beat(self) -> None:
        now = self.clock.now
        tick_s = min([host.node.tick_s for host in self.hosts.values() if host.node] or [TICK_S])
        calm_s = min(CALM_TICK_S, self._longest_rest_s)
        if now - self._ticked_at >= calm_s - 1e-9 or not self._calm():
            for host in self.hosts.values():
                host.tick()
            if now - self._ticked_at >= TICK_S - 1e-9:
                self._ticked_at = now
                self.clock.after(tick_s / 100, self.control.step, events.Ticked())
                if self.faults.loss:
                    self.gateway.ask_again()
        self.clock.after(max(tick_s, self._rest_s()), self._beat)

    def _calm(self) -> bool:
        """Nothing queues, drains, scales or shares a KV pool, so a tick would only bring news."""
        scheduler = self.control.scheduler
        if not (self._coming and scheduler and self.faults == NO_FAULTS):
            return False
        cluster = scheduler.cluster
        if any(model.wait.until < inf for model in cluster.waiting.values()):
            return False
        if any(not m.spec.floor <= len(m.parts) <= 1 for m in cluster.models.values()):
            return False
        for host in self.hosts.values():
            if host.node is None:
                return False
            for instance in host.node.instances.values():
                requests = instance.requests
                if requests.waiting or len(requests.running) > 1 or instance.phase in DRAINING:
                    return False
        return True

    def _rest_s(self) -> float:
        """While nothing happens the beat slows down, so that a long gap in a trace costs little."""
        now = self.clock.now
        processes = [p for host in self.hosts.values() for p in host.processes.values()]
        if self.gateway.open_requests or any(p.state not in SETTLED for p in processes):
            self._active_at = now
        if not (self._coming and self.network.reliable):
            return 0.0
        gap_s = self._coming[-1].arrival.time_s - now
        return min((now - self._active_at) / 2, gap_s, self._longest_rest_s if processes else inf)

    def _schedule_faults(self) -> None:
        faults = self.faults
        for per_hour, strike in (
            (faults.engine_crashes_per_hour, self._crash_engine),
            (faults.engine_hangs_per_hour, self._hang_engine),
            (faults.node_crashes_per_hour, self._crash_node),
            (faults.controller_crashes_per_hour, self._crash_controller),
        ):
            if per_hour:
                self._strike_later(per_hour, strike)

    def _strike_later(self, per_hour: float, strike: Callable[[], None]) -> None:
        def now() -> None:
            if self._coming:
                self._active_at = self.clock.now
                strike()
                self._strike_later(per_hour, strike)

        self.clock.after(self._random.expovariate(per_hour / 3600), now)

    def _some_process(self) -> list[tuple[SimulatedNode, Process]]:
        living = [(h, p) for h in self.hosts.values() for p in h.processes.values()]
        return self._random.sample(living, min(1, len(living)))

    def _crash_engine(self) -> None:
        for host, process in self._some_process():
            host.kill(process)

    def _hang_engine(self) -> None:
        for _, process in self._some_process():
            process.batch.frozen = True

    def _crash_node(self) -> None:
        host = self._random.choice(list(self.hosts.values()))
        if host.node:
            host.crash()
            self.clock.after(self._random.expovariate(1 / self.faults.downtime_s), host.boot)

    def _crash_controller(self) -> None:
        if self.control.scheduler:
            self.control.crash()
            self.clock.after(
                self._random.expovariate(1 / self.faults.downtime_s), self.control.start
            )


def _outline(placement: Placement) -> object:
    tiers = {tier.drops_weights for tier in placement.tiers}
    return [(len(part.claims), len(part.gpus)) for part in placement.parts], tiers
