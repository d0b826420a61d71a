"""The scheduler's picture of one node: its last report, plus the orders not yet acknowledged."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from heapq import nlargest
from math import inf
from typing import NamedTuple

from fit.plan import Part
from fit.request import FitPolicy
from fit.room import room_bytes
from fit.snapshot import RAM, NodeView, Pool, Resident
from fit.units import GiB, MiB
from placement.config.catalogue import Policy
from placement.node.instance import larger
from placement.protocol import orders
from placement.protocol.reports import (
    AT_REST,
    COMING,
    DRAINING,
    GOING,
    QUEUED,
    STOPPED,
    TO_PARK,
    InstanceReport,
    NodeReport,
    Phase,
)
from placement.scheduler.model import ModelState
from placement.scheduler.tuning import Tuning

ARRIVAL_S = 0.005
"""How long a waiter is expected to take to reach the instance that it was sent to."""
NO_PRIORITY = -(2**63)
"""The priority of a parked instance that has never had a request, so any model may evict it."""
TIERS_REVIEW_S = 10.0
NOTABLE_BYTES = 64 * MiB
"""The smallest rise in free memory that is worth planning again for."""


class PoolChanges(NamedTuple):
    """The keys of the pools in which a report shows a change that may help a waiting model."""

    settled: set[str]
    """An instance has become ready or parked, or is gone."""
    eased: set[str]
    """An instance has gone idle or its lease has ended, or memory has come free."""


@dataclass(frozen=True, slots=True)
class Lease:
    """Protects an instance from eviction until the waiters that were sent to it have arrived."""

    until: float
    arrivals: int
    """The lease ends early once the instance's `arrived` count reaches this."""


class Ledger:
    def __init__(self, report: NodeReport, epoch: int, now: float) -> None:
        self.name = report.node
        self.epoch = epoch
        self.report = report
        self.reported_at = now
        self.silent_ticks = 0
        self.ordered_at = now
        self.probed_at = -inf
        self.pending: list[orders.Order] = []
        self.instances: dict[str, InstanceReport] = {}
        self.leases: dict[str, Lease] = {}
        self.doubted: dict[str, int] = {}
        """Instances that rejected a request. No waiter is sent to one until the node has
        acknowledged the order number stored here."""
        self.orders_given = 0
        self.inspected: set[str] = set()
        """The models whose files this node has been asked about, or has reported on."""
        self.used_at = now
        self.ahead: str | None = None
        """The instance that is being started ahead, until it is parked or asked for."""
        self._keeping_weights: set[str] = set()
        self._tiers_expire_at = -inf
        self.classify()
        self._view: NodeView | None = None
        self.view_expires_at = inf

    def classify(self) -> None:
        """Set `kind`. Nodes of one kind share measurements, and are planned for as a group."""
        report = self.report
        pools = (f"{p.name} {p.total_bytes // GiB} GiB".strip() for p in (report.ram, *report.gpus))
        self.hardware = ", ".join([f"{report.cores} cores", *pools])
        builds = frozenset((engine, each.build) for engine, each in report.engines.items())
        self.kind = (self.hardware, report.unified, builds)

    @property
    def adopted(self) -> bool:
        """Whether the node has stopped taking an earlier scheduler's orders."""
        return self.report.epoch == self.epoch

    def update(self, report: NodeReport, now: float) -> PoolChanges:
        before, roomier = self.instances, self._roomier(report)
        self.report, self.reported_at, self.silent_ticks = report, now, 0
        taken = report.acknowledged if self.adopted else 0
        self.pending = [order for order in self.pending if order.number > taken]
        self.instances = {instance.id: instance for instance in report.instances}
        for order in self.pending:
            self._apply(order.action)
        if self.doubted:
            self.doubted = {id: number for id, number in self.doubted.items() if number > taken}
        self.invalidate_view()
        changes = PoolChanges(settled=set(), eased=roomier)
        for id, last in before.items():
            instance = self.instances.get(id)
            unleased = id in self.leases and (not instance or self.leased_until(instance) <= now)
            if unleased:
                del self.leases[id]
            # Any other change of phase was applied with its order, or only takes room away.
            if not instance or (instance.phase is not last.phase and instance.phase in AT_REST):
                changes.settled.update(self._part(last).gpus or (RAM,))
            elif unleased or (last.running and not instance.running):
                changes.eased.update(self._part(last).gpus or (RAM,))
        return changes

    def _roomier(self, report: NodeReport) -> set[str]:
        before = {pool.key: pool.free_bytes or 0 for pool in (self.report.ram, *self.report.gpus)}
        pools = (report.ram, *report.gpus)
        keys = {p.key for p in pools if (p.free_bytes or 0) - before.get(p.key, 0) > NOTABLE_BYTES}
        # Plans already count on the memory that stopping and parking instances give back.
        leaving = (i.phase in GOING or i.phase in TO_PARK for i in self.instances.values())
        return set() if keys and any(leaving) else keys

    def most_room_bytes(self) -> int:
        """A rough figure for the room on its emptiest GPU, or in RAM if it has no GPU."""
        pools = self.report.gpus or (self.report.ram,)
        rooms = {pool.key: pool.limit_bytes or pool.total_bytes for pool in pools}
        for instance in self.instances.values():
            queued = instance.phase in QUEUED
            for key, size in (self._part(instance).claims if queued else instance.claims).items():
                if key in rooms:
                    rooms[key] -= size
        return max(rooms.values())

    def order(self, action: orders.Action, now: float) -> orders.Order:
        """Number an order and apply its effects here at once, so that no later plan reuses them."""
        self.orders_given += 1
        order = orders.Order(
            boot=self.report.boot, epoch=self.epoch, number=self.orders_given, action=action
        )
        if not self.pending:
            self.ordered_at = now
        self.pending.append(order)
        if not isinstance(action, orders.Probe | orders.Inspect | orders.Prefetch):
            self.instances = dict(self.instances)
            self._apply(action)
            self.invalidate_view()
        return order

    def lease(self, instance: str, until: float) -> None:
        expected = self.instances[instance].arrived
        if earlier := self.leases.get(instance):
            expected = max(expected, earlier.arrivals)
        self.leases[instance] = Lease(until, expected + 1)
        self.invalidate_view()

    def leased_until(self, instance: InstanceReport) -> float:
        lease = self.leases.get(instance.id)
        return lease.until if lease and instance.arrived < lease.arrivals else -inf

    def invalidate_view(self) -> None:
        self._view = None

    def view(
        self, now: float, models: Mapping[str, ModelState], policy: Policy, tuning: Tuning
    ) -> NodeView:
        """The node for the planner, as it will be once every order and eviction has finished.

        So no byte is promised twice. A plan may count on room that is still being freed; the node
        delays the start until that room is there.
        """
        if self._view is not None and now < self.view_expires_at:
            return self._view
        self.view_expires_at = inf
        if tuning.shares_ram and now >= self._tiers_expire_at:
            self._keeping_weights = keeping_weights(self.report, models, policy.fit, now)
            self._tiers_expire_at = now + TIERS_REVIEW_S
        freed: dict[str, int] = {}
        residents = []
        starting_s: dict[str, float] = {}
        for instance in self.instances.values():
            model = models.get(instance.placement.model)
            gone = instance.phase in GOING or instance.id == self.ahead
            resident = None if gone else self._resident(instance, model, now, policy, tuning)
            if resident and instance.phase in (Phase.START_QUEUED, Phase.STARTING):
                for gpu in self._part(instance).gpus:
                    starting_s[gpu] = starting_s.get(gpu, 0.0) + self._left_s(instance, now)
            for key, seen in instance.seen.items():
                freed[key] = freed.get(key, 0) + seen - (resident.seen[key] if resident else 0)
            if resident:
                residents.append(resident)

        def settled(pool: Pool) -> Pool:
            if pool.free_bytes is None or not freed.get(pool.key):
                return pool
            return replace(pool, free_bytes=pool.free_bytes + freed[pool.key])

        report = self.report
        self._view = NodeView(
            name=self.name,
            ram=settled(report.ram),
            gpus=tuple(map(settled, report.gpus)),
            unified=report.unified,
            cores=report.cores,
            engines=report.engines,
            residents=tuple(residents),
            starting_s=starting_s,
        )
        return self._view

    def waking_s(self, gpus: Collection[str], now: float) -> float:
        """The time until all wakes ordered on these GPUs have ended. They run one at a time."""
        return sum(
            self._left_s(instance, now)
            for instance in self.instances.values()
            if instance.phase in (Phase.WAKE_QUEUED, Phase.WAKING)
            and any(gpu in gpus for gpu in self._part(instance).gpus)
        )

    def _resident(
        self,
        instance: InstanceReport,
        model: ModelState | None,
        now: float,
        policy: Policy,
        tuning: Tuning,
    ) -> Resident:
        phase, claims, placement = instance.phase, instance.claims, instance.placement
        protected_s, drain_s = 0.0, instance.drain_s
        parked = phase is Phase.PARKED or phase in TO_PARK
        choosing = tuning.shares_ram and placement.other_tier and not parked
        if choosing and instance.id not in self._keeping_weights:
            placement = replace(placement.parked_as(drops_weights=True), other_tier=None)
        priority, service_s = (model.spec.priority, model.service_s) if model else (0, 0.0)
        per_s = model.demand.per_s(now) / max(len(model.routes), 1) if model else 0.0
        if phase in COMING:
            claims = larger(claims, self._part(instance).claims)
            protected_s = self._left_s(instance, now)
            drain_s = service_s
        elif phase in TO_PARK:
            claims = self._part(instance).parked_claims or {}
            protected_s, drain_s = self._left_s(instance, now), 0.0
        elif phase is Phase.READY:
            until = self.leased_until(instance)
            if until > now:
                protected_s, drain_s = ARRIVAL_S, max(drain_s, service_s)
            if instance.running:
                parks = policy.parking and placement.parts[0].parked_claims is not None
                swap_s = placement.park_s + placement.wake_s if parks else placement.start_s
                slice_s = min(tuning.slice_per_swap * swap_s, policy.queue_timeout / 4)
                slice_ends = self.reported_at - instance.phase_s + slice_s
                until = max(until, slice_ends)
                protected_s = max(protected_s, min(slice_ends - now, drain_s))
            if until > now:
                self.view_expires_at = min(self.view_expires_at, until)
        return Resident(
            id=instance.id,
            placement=placement,
            claims=claims,
            seen={key: min(seen, claims.get(key, 0)) for key, seen in instance.seen.items()},
            parked=parked,
            priority=NO_PRIORITY if parked and not instance.arrived else priority,
            pinned=bool(model and model.is_pinned(instance.id)),
            protected=protected_s > 0,
            protected_s=protected_s,
            drain_s=drain_s,
            idle_s=instance.idle_s,
            requests_per_s=per_s,
            cache_s=instance.cache_s,
        )

    def _part(self, instance: InstanceReport) -> Part:
        return next(part for part in instance.placement.parts if part.node == self.name)

    def _left_s(self, instance: InstanceReport, now: float) -> float:
        """Expected time until it has loaded or parked. If it is late, a tenth of the overrun."""
        phase, placement = instance.phase, instance.placement
        if phase in TO_PARK:
            whole_s = placement.park_s
        else:
            waking = phase in (Phase.WAKE_QUEUED, Phase.WAKING)
            whole_s = placement.wake_s if waking else placement.start_s
        if phase in QUEUED:
            drains = (i.drain_s for i in self.instances.values() if i.phase in DRAINING)
            return ARRIVAL_S + whole_s + max(drains, default=0.0)
        if phase in DRAINING:
            return ARRIVAL_S + whole_s + instance.drain_s
        spent_s = instance.phase_s + now - self.reported_at
        return ARRIVAL_S + max(whole_s - spent_s, (spent_s - whole_s) / 10)

    def _apply(self, action: orders.Action) -> None:
        """Change `instances` as the node will when it performs this action."""
        instances = self.instances
        if isinstance(action, orders.Start):
            instances[action.instance] = InstanceReport(
                id=action.instance,
                placement=action.placement,
                phase=Phase.START_QUEUED,
                revision=action.revision,
                fingerprint=action.fingerprint,
            )
        elif isinstance(action, orders.Wake):
            if (parked := instances.get(action.instance)) and parked.phase is Phase.PARKED:
                instances[parked.id] = replace(parked, phase=Phase.WAKE_QUEUED, phase_s=0.0)
        elif isinstance(action, orders.Halt):
            if (part := instances.get(action.instance)) and part.phase not in STOPPED:
                instances[part.id] = replace(part, phase=Phase.STOPPING)
            return
        elif not isinstance(action, orders.Evict):
            return
        for victim in action.victims:
            if (instance := instances.get(victim.id)) and instance.phase not in GOING:
                if not victim.park:
                    instances[victim.id] = replace(instance, phase=Phase.DRAINING_TO_STOP)
                elif instance.phase is Phase.READY:
                    placement = instance.placement.parked_as(victim.drops_weights)
                    phase = Phase.DRAINING_TO_PARK
                    instances[victim.id] = replace(instance, placement=placement, phase=phase)


PINNED_BONUS = 2.0
"""Pinning RAM is slow, so weights that already have pinned RAM count this many times over."""
LEAST_PER_S = 1 / 3600
"""Added to each model's request rate, since even an unused model may be asked for."""


def keeping_weights(
    report: NodeReport, models: Mapping[str, ModelState], policy: FitPolicy, now: float
) -> set[str]:
    """The instances that may keep their weights in RAM when parked, of those that have the choice.

    A parked process turns a start into a reload, and weights in RAM turn the reload into a much
    shorter wake. Both need RAM, and a parked engine cannot drop its weights without waking. If each
    eviction did what was best for its own victim, the first few would fill the RAM and the other
    models would have to be stopped. So the RAM is shared out in advance, by the waiting that each
    byte saves.
    """
    choosing = [
        i for i in report.instances if i.placement.other_tier and i.placement.model in models
    ]
    if not choosing:
        return set()
    holdings = [(i.claims.get(RAM, 0), i.seen.get(RAM, 0)) for i in report.instances]
    room = room_bytes(report.ram, holdings, policy) or 0
    bids: list[tuple[float, int, str]] = []
    """(waiting saved per byte, bytes, the instance's id for its weights or "" for a process)"""
    for instance in choosing:
        placement, demand = instance.placement, models[instance.placement.model].demand
        kept, dropped = placement.tiers[:: -1 if placement.drops_weights else 1]
        process_bytes, held_bytes = dropped.claims[RAM], instance.claims.get(RAM, 0)
        weight_bytes = max(1, kept.claims[RAM] - process_bytes)
        room += held_bytes
        process_gain = (placement.start_s - dropped.wake_s) / process_bytes
        weights_gain = (dropped.wake_s - kept.wake_s) / weight_bytes
        if held_bytes > process_bytes + weight_bytes // 2:
            weights_gain *= PINNED_BONUS
        bids.append(((demand.lasting_per_s(now) + LEAST_PER_S) * process_gain, process_bytes, ""))
        # Only cold requests count: a model that is never evicted gains nothing from this RAM.
        bids.append((demand.cold_per_s(now) * weights_gain, weight_bytes, instance.id))
    # Models with no instance yet also need RAM for a process. Assume the last instance's figures.
    absent = (model.demand.lasting_per_s(now) for model in models.values() if not model.parts)
    for per_s in nlargest(_most_instances(report, choosing) - len(choosing), absent):
        bids.append(((per_s + LEAST_PER_S) * process_gain, process_bytes, ""))
    winners = set()
    for _, size_bytes, instance_id in sorted(bids, reverse=True):
        if size_bytes <= room:
            room -= size_bytes
            winners.add(instance_id)
    return winners - {""}


def _most_instances(report: NodeReport, instances: Collection[InstanceReport]) -> int:
    """About how many instances the GPUs hold, with one on each awake and the others parked."""
    parts = [instance.placement.parts[0] for instance in instances]
    awake_bytes = max(part.claims[part.gpus[0]] for part in parts)
    parked_bytes = max((part.parked_claims or {}).get(part.gpus[0], 0) for part in parts)
    spare = (max(0, gpu.total_bytes - awake_bytes) for gpu in report.gpus)
    return sum(1 + size // max(1, parked_bytes) for size in spare)
