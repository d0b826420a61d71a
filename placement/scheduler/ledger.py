"""The scheduler's account of one node: its last report, and the orders that it has yet to take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fit.snapshot import NodeView, Pool, Resident
from placement import orders
from placement.catalogue import Policy
from placement.node.instance import larger
from placement.reports import COMING, GOING, TO_PARK, InstanceReport, NodeReport, Phase
from placement.scheduler.model import Model

TURN_PER_SWAP = 4.0
"""A busy model keeps its place for this many times what its return would cost."""


@dataclass(frozen=True, slots=True)
class Lease:
    """Keeps an instance until the waiters that were sent to it have arrived."""

    until: float
    arrivals: int


class Ledger:
    def __init__(self, report: NodeReport, epoch: int, now: float) -> None:
        self.name = report.node
        self.epoch = epoch
        self.report = report
        self.reported_at = now
        self.silent_ticks = 0
        self.ordered_at = now
        self.probed_at = float("-inf")
        self.pending: list[orders.Order] = []
        self.instances: dict[str, InstanceReport] = {}
        self.leases: dict[str, Lease] = {}
        self.doubted: dict[str, int] = {}
        """Instances that turned a request away, until this order number is acknowledged."""
        self.orders_given = 0
        self._view: NodeView | None = None
        self.view_expires_at = float("inf")

    @property
    def adopted(self) -> bool:
        """Whether the node has stopped taking an earlier scheduler's orders."""
        return self.report.epoch == self.epoch

    def update(self, report: NodeReport, now: float) -> None:
        self.report, self.reported_at, self.silent_ticks = report, now, 0
        taken = report.acknowledged if self.adopted else 0
        self.pending = [order for order in self.pending if order.number > taken]
        self.instances = {instance.id: instance for instance in report.instances}
        for order in self.pending:
            self._foresee(order.action)
        if self.doubted:
            self.doubted = {id: number for id, number in self.doubted.items() if number > taken}
        if self.leases:
            self.leases = {id: lease for id, lease in self.leases.items() if lease.until > now}
        self.touch()

    def order(self, action: orders.Action, now: float) -> orders.Order:
        """Record an order's claims in the step that gives it."""
        self.orders_given += 1
        order = orders.Order(
            boot=self.report.boot, epoch=self.epoch, number=self.orders_given, action=action
        )
        if not self.pending:
            self.ordered_at = now
        self.pending.append(order)
        self.instances = dict(self.instances)
        self._foresee(action)
        self.touch()
        return order

    def lease(self, instance: str, arrivals: int, until: float) -> None:
        expected = self.instances[instance].arrived
        if earlier := self.leases.get(instance):
            expected = max(expected, earlier.arrivals)
        self.leases[instance] = Lease(until, expected + arrivals)
        self.touch()

    def touch(self) -> None:
        self._view = None

    def view(self, now: float, models: Mapping[str, Model], policy: Policy) -> NodeView:
        """The node as it will be once all that is under way has ended, so no byte is spent twice.

        A plan may thus count on room that is still being freed. The node holds it until then.
        """
        if self._view is not None and now < self.view_expires_at:
            return self._view
        self.view_expires_at = float("inf")
        freed: dict[str, int] = {}
        residents = []
        for instance in self.instances.values():
            model = models.get(instance.placement.model)
            resident = (
                None if instance.phase in GOING else self._resident(instance, model, now, policy)
            )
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
        )
        return self._view

    def _resident(
        self, instance: InstanceReport, model: Model | None, now: float, policy: Policy
    ) -> Resident:
        phase, claims = instance.phase, instance.claims
        part = next(part for part in instance.placement.parts if part.node == self.name)
        if phase in COMING:
            claims = larger(claims, part.claims)
        elif phase in TO_PARK:
            claims = part.parked_claims or {}
        protected = phase in COMING or phase in TO_PARK
        if phase is Phase.READY and (until := self._held_until(instance, policy)) > now:
            protected = True
            self.view_expires_at = min(self.view_expires_at, until)
        floor = model.floor if model else 0
        return Resident(
            id=instance.id,
            placement=instance.placement,
            claims=claims,
            seen={key: min(seen, claims.get(key, 0)) for key, seen in instance.seen.items()},
            parked=phase is Phase.PARKED or phase in TO_PARK,
            priority=model.spec.priority if model else 0,
            pinned=bool(
                model and floor and phase is not Phase.PARKED and len(model.routes) <= floor
            ),
            protected=protected,
            drain_s=instance.drain_s,
            idle_s=instance.idle_s,
            requests_per_s=model.demand.per_s(now) / max(len(model.routes), 1) if model else 0.0,
            cache_s=instance.cache_s,
        )

    def _held_until(self, instance: InstanceReport, policy: Policy) -> float:
        """The end of its lease, or of its turn if it is busy."""
        lease = self.leases.get(instance.id)
        until = lease.until if lease and instance.arrived < lease.arrivals else 0.0
        if instance.running:
            placement = instance.placement
            parks = policy.parking and placement.parts[0].parked_claims is not None
            swap_s = placement.park_s + placement.wake_s if parks else placement.start_s
            turn_s = min(TURN_PER_SWAP * swap_s, policy.queue_timeout / 4)
            until = max(until, self.reported_at - instance.phase_s + turn_s)
        return until

    def _foresee(self, action: orders.Action) -> None:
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
        elif not isinstance(action, orders.Evict):
            return
        for victim in action.victims:
            if (instance := instances.get(victim.id)) and instance.phase not in GOING:
                if not victim.park:
                    instances[victim.id] = replace(instance, phase=Phase.DRAINING_TO_STOP)
                elif instance.phase is Phase.READY:
                    instances[victim.id] = replace(instance, phase=Phase.DRAINING_TO_PARK)
