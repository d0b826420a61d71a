"""All of the scheduler's state, and the operations that change it while emitting commands."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping

from fit.plan import Victim
from fit.snapshot import NodeView, Snapshot
from placement.config.catalogue import Policy
from placement.node.machine import LEASE_S, WATCH_S
from placement.protocol import orders
from placement.protocol.reports import InstanceReport, Phase
from placement.scheduler import commands as do
from placement.scheduler.events import Drain, NodeDescribed, WaiterId
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import ModelState, Wait
from placement.scheduler.tuning import Tuning
from placement.storage.measurements import Measurements


class SchedulerState:
    def __init__(
        self,
        policy: Policy,
        measurements: Measurements,
        epoch: int,
        tuning: Tuning,
        can_grow: bool,
    ) -> None:
        self.policy = policy
        self.tuning = tuning
        self.can_grow = can_grow
        self.measurements = measurements
        self.models: dict[str, ModelState] = {}
        self.nodes: dict[str, Ledger] = {}
        self.unadopted: set[str] = set()
        """The nodes that may still take an earlier scheduler's orders."""
        self.descriptions: dict[str, NodeDescribed] = {}
        """By node. An entry is kept after its node has left."""
        self.drains: Mapping[str, Drain] = {}
        self.unmovable: dict[str, str] = {}
        """The models that stay on a drained node, each with why no other node can take it."""
        self.node_awaited = False
        self.kinds: dict[Hashable, dict[str, int]] = {}
        """By `Ledger.kind`, then by node: that node's `most_room_bytes`."""
        self._slack = (float("-inf"), 0)
        self.evicted: dict[str, int] = {}
        """The models that were evicted and have not come back, with the room that they need."""
        self.waiting: dict[str, ModelState] = {}
        """The models that have waiters."""
        self.waiter_count = 0
        self.ahead_at = float("-inf")
        """When starting a model ahead is next considered."""
        self.decisions: deque[do.Decision] = deque(maxlen=100)
        self.start_s = 0.0
        """The start time in the latest plan: a guess for models that have had no plan yet."""
        self.now = 0.0
        self.out: list[do.SchedulerCommand] = []
        """The commands of the present step."""
        self._epoch = epoch

    def unique_number(self) -> int:
        """A number higher than any that this scheduler or an earlier one has returned."""
        self._epoch += 1
        return self._epoch

    def view(self, ledger: Ledger) -> NodeView:
        return ledger.view(self.now, self.models, self.policy, self.tuning)

    def snapshot(self, ledgers: Iterable[Ledger] | None = None) -> Snapshot:
        ledgers = self.nodes.values() if ledgers is None else ledgers
        return Snapshot(nodes=tuple(self.view(ledger) for ledger in ledgers if ledger.adopted))

    def order(self, node: str, action: orders.Action) -> None:
        ledger = self.nodes[node]
        before = ledger.instances
        self.out.append(do.SendOrder(node=node, order=ledger.order(action, self.now)))
        if isinstance(action, orders.Probe):
            ledger.probed_at = self.now
        elif ledger.instances is not before:
            self.index(node, before, ledger.instances)
            self.update_room(ledger)

    def update_room(self, ledger: Ledger) -> None:
        self.kinds.setdefault(ledger.kind, {})[ledger.name] = ledger.most_room_bytes()

    def most_room_bytes(self) -> int:
        return max((max(rooms.values(), default=0) for rooms in self.kinds.values()), default=0)

    def slack_bytes(self) -> int:
        """Free bytes less claimed bytes. Only its rises matter: they show that room came back."""
        if self._slack[0] != self.now:
            reports = [ledger.report for ledger in self.nodes.values()]
            free = sum(pool.free_bytes or 0 for r in reports for pool in (r.ram, *r.gpus))
            claimed = sum(sum(i.claims.values()) for r in reports for i in r.instances)
            self._slack = self.now, free - claimed
        return self._slack[1]

    def watch(self, node: str) -> None:
        """Keep the node reporting at once whenever one of its instances goes idle."""
        if self.now - self.nodes[node].probed_at > WATCH_S / 2:
            self.order(node, orders.Probe())

    def leased(self, instance: InstanceReport) -> bool:
        return self.nodes[instance.placement.parts[0].node].leased_until(instance) > self.now

    def stop(self, instance: InstanceReport, reason: str) -> None:
        model = instance.placement.model
        victim = Victim(id=instance.id, model=model, park=False)
        for part in instance.placement.parts:
            if part.node in self.nodes and instance.id in self.nodes[part.node].instances:
                self.order(part.node, orders.Evict(victims=(victim,)))
        self.evicted.pop(model, None)
        self.note(model, f"Stopping {model}: {reason}.")

    def note(self, model: str, message: str) -> None:
        decision = do.Decision(at=self.now, model=model, message=message)
        self.decisions.append(decision)
        self.out.append(decision)

    def index(
        self, node: str, before: dict[str, InstanceReport], after: dict[str, InstanceReport]
    ) -> list[ModelState]:
        """Copy a node's instances into `ModelState.parts`. Returns the models with a new phase."""
        changed: dict[str, ModelState] = {}
        for id, old in before.items():
            if id not in after and (model := self.models.get(old.placement.model)):
                parts = model.parts.get(id, {})
                parts.pop(node, None)
                if not parts:
                    model.parts.pop(id, None)
                changed[model.name] = model
        for id, new in after.items():
            if model := self.models.get(new.placement.model):
                model.parts.setdefault(id, {})[node] = new
                if id not in before or before[id].phase is not new.phase:
                    changed[model.name] = model
        for model in changed.values():
            self.publish(model)
            if model.spec.floor:  # Which instances make up the floor may have changed.
                for name in {name for parts in model.parts.values() for name in parts}:
                    self.nodes[name].invalidate_view()
        return list(changed.values())

    def publish(self, model: ModelState) -> None:
        """Publish the model's routes, if its set of ready instances has changed."""
        ready = {i.id: i for i in model.instances() if i.phase is Phase.READY}
        known = {route.instance for route in model.routes}
        if ready.keys() == known:
            return
        if ready.keys() - known:
            model.attempts = model.failed_loads = 0
            model.denial = model.failure = model.refusal = None
            model.raised.clear()
        model.routes = tuple(
            do.Route(instance=id, placement=ready[id].placement) for id in sorted(ready)
        )
        self.out.append(do.PublishRoutes(model=model.name, routes=model.routes))

    def grant(self, model: ModelState) -> None:
        """Give routes to the waiters that a ready instance can serve, and lease it for them."""
        routes = [r for r in model.routes if r.instance not in self.nodes[r.node].doubted]
        for id, waiter in list(model.waiters.by_id.items()) if routes else ():
            if fit := tuple(r for r in routes if r.placement.launch.context >= waiter.min_context):
                self.forget(model, id)
                self.out.append(do.Grant(waiter=id, routes=fit))
                if waiter.will_call:
                    model.demand.expect()
                    for route in fit:
                        self.nodes[route.node].lease(route.instance, self.now + LEASE_S)

    def deny(self, model: ModelState, waiters: Iterable[WaiterId], denial: do.Denial) -> None:
        for id in list(waiters):
            self.forget(model, id)
            self.out.append(do.Deny(waiter=id, denial=denial))

    def waiter_to_drop(self, key: str) -> tuple[ModelState, WaiterId] | None:
        """Which waiter to drop from a full queue to admit a request of `key`, if any.

        It is the newest waiter of the key that has the most, if that key has two more than `key`.
        """
        waiters = [(m, *each) for m in self.waiting.values() for each in m.waiters.by_id.items()]
        counts = Counter(waiter.key for *_, waiter in waiters)
        [(greediest, count)] = counts.most_common(1)
        if count <= counts[key] + 1:
            return None
        its_own = (each for each in waiters if each[2].key == greediest)
        model, id, _ = max(its_own, key=lambda each: (each[2].since, each[1]))
        return model, id

    def forget(self, model: ModelState, waiter: WaiterId) -> None:
        if model.waiters.remove(waiter):
            self.waiter_count -= 1
        if not model.waiters:
            self.waiting.pop(model.name, None)
            model.wait = Wait()
