"""Checks the design's invariants after every step of either machine in a simulated world."""

from collections import Counter, defaultdict
from dataclasses import replace

from fit import plan_fit
from fit.plan import Plan
from fit.room import headroom_bytes
from fit.units import GiB
from placement.node import commands as node_do
from placement.node import events as node_on
from placement.node.lifecycle import PARK_TIMEOUT_FACTOR, PARK_TIMEOUT_S, RELEASE_TIMEOUT_S
from placement.protocol import orders
from placement.protocol.failures import Cause
from placement.protocol.reports import GOING, LOADING, QUEUED, TO_PARK, Phase
from placement.scheduler import commands as do
from placement.scheduler import events as on

SLACK_S = 2.5
"""Deadlines are acted on at the next tick."""


def room(pool, holdings, policy):
    """The memory formula, written again so that a slip in it shows."""
    headroom = headroom_bytes(pool, policy)
    free = pool.free_bytes - headroom - sum(max(0, claim - seen) for claim, seen in holdings)
    if pool.limit_bytes is None:
        return free
    return min(free, pool.limit_bytes - sum(claim for claim, _ in holdings))


def view_rooms(view, policy):
    return {
        pool.key: room(
            pool,
            [(r.claims.get(pool.key, 0), r.seen.get(pool.key, 0)) for r in view.residents],
            policy,
        )
        for pool in (view.ram, *view.gpus)
        if pool.free_bytes is not None
    }


class Invariants:
    """The checks for a `CheckedWorld`. Give its `plan` to the scheduler's `Tuning`."""

    def __init__(self, estimates_hold=True):
        self.world = None
        self.seen = Counter()
        """How often each kind of command and failure came up."""
        self.commands = []
        """The scheduler's, each with its time."""
        self._estimates_hold = estimates_hold
        self._taken = set()
        self._running = defaultdict(set)
        self._plans = {}
        self._given = set()
        self._ended = set()

    def plan(self, snapshot, request, policy):
        outcome = plan_fit(snapshot, request, policy)
        if isinstance(outcome, Plan):
            # Unlike nodes are planned for apart, so the plan that is ordered may not be the last.
            self._plans[outcome.wakes or id(outcome.placement)] = snapshot, request, policy, outcome
        return outcome

    def request_ended(self, request):
        assert request not in self._ended, "a request ended twice"
        self._ended.add(request)

    def node_stepped(self, host, event, commands):
        node, now = host.machine, self.world.clock.now
        key = (host.name, node.boot)
        if isinstance(event, node_on.RequestArrived):
            instance = node.instances.get(event.instance)
            if instance and instance.phase is Phase.READY:
                self._taken.add(event.request)
        elif isinstance(event, node_on.RequestEnded):
            self._running[key, event.instance].discard(event.request)
        elif isinstance(event, node_on.EngineExited):
            self.seen[event.failure.cause] += 1
            assert not (self._estimates_hold and event.failure.cause is Cause.OUT_OF_MEMORY)
        for command in commands:
            self.seen[type(command).__name__] += 1
            self._check_command(host, key, command)
        for id, process in host.processes.items():
            assert id in node.instances, "a live engine has no claim"
            if getattr(event, "sample", None) and self.world.env.faults.attributes_gpu_memory:
                claims = node.instances[id].claims
                assert all(claims.get(pool, 0) >= held for pool, held in process.held.items())
        self._check_deadlines(node, now)
        if isinstance(event, node_on.OrderReceived):
            phases = {id: instance.phase for id, instance in node.instances.items()}
            again = node.step(now, event)
            assert all(isinstance(c, node_do.SendReport | node_do.TickSoon) for c in again)
            assert phases == {id: instance.phase for id, instance in node.instances.items()}

    def _check_command(self, host, key, command):
        node = host.machine
        match command:
            case node_do.Admit():
                assert command.request in self._taken, "an instance that was not ready took it"
                id = host.traffic.attempts[command.request].instance
                self._running[key, id].add(command.request)
                assert len(self._running[key, id]) <= node.instances[id].placement.launch.slots
            case node_do.Abort():
                self.seen[command.code] += 1
                self._running[key, host.traffic.attempts[command.request].instance].remove(
                    command.request
                )
            case node_do.KillEngine() | node_do.ParkEngine():
                assert not self._running[key, command.instance], "it stops with requests in flight"
            case node_do.StartEngine() | node_do.WakeEngine():
                started = node.instances[command.instance]
                others = [i for i in node.instances.values() if i is not started]
                waking = isinstance(command, node_do.WakeEngine)
                for pool in (node.memory.sample.ram, *node.memory.sample.gpus):
                    if pool.key in started.claims and not (waking and pool.key == "ram"):
                        held = [
                            (i.claims.get(pool.key, 0), i.seen.get(pool.key, 0))
                            for i in node.instances.values()
                        ]
                        assert room(pool, held, node.policy.fit) >= 0, "a start does not fit"
                for other in others if not waking else ():
                    shared = set(other.part.gpus) & set(started.part.gpus)
                    assert not (shared and other.phase is Phase.STARTING), "two starts on a GPU"

    def _check_deadlines(self, node, now):
        policy = node.policy
        for instance in node.instances.values():
            assert len(instance.requests.waiting) <= policy.max_queue
            if instance.phase in (Phase.READY, Phase.PARKED):
                continue
            limit_s = {
                **dict.fromkeys(LOADING, policy.load_timeout),
                **dict.fromkeys(QUEUED, policy.drain_timeout + policy.load_timeout),
                Phase.DRAINING_TO_PARK: policy.drain_timeout + policy.load_timeout,
                Phase.PARKING: PARK_TIMEOUT_S + PARK_TIMEOUT_FACTOR * instance.placement.park_s,
                Phase.STOPPING: 0.0,
                Phase.RELEASING: RELEASE_TIMEOUT_S,
            }.get(instance.phase, policy.drain_timeout)
            assert now - instance.since <= limit_s + SLACK_S, f"stuck while {instance.phase}"

    def scheduler_stepped(self, scheduler, event, commands):
        cluster, now = scheduler.cluster, self.world.clock.now
        for command in commands:
            self.seen[type(command).__name__] += 1
            self.commands.append((now, command))
            if isinstance(command, do.SendOrder):
                order = command.order
                if (given := (command.node, order.epoch, order.number)) not in self._given:
                    self._given.add(given)
                    self._check_order(cluster, command.node, order.action)
        waiters = [(m, w) for m in cluster.waiting.values() for w in m.waiters.by_id.values()]
        assert len(waiters) == cluster.waiter_count <= cluster.policy.max_queue
        if isinstance(event, on.Ticked):
            for model, waiter in waiters:
                loading = any(instance.phase in LOADING for instance in model.instances())
                assert loading or now - waiter.since <= cluster.policy.queue_timeout
        if isinstance(event, on.NodeReported):
            assert scheduler.step(now, event) == [], "a repeated report changed something"

    def _check_order(self, cluster, node, action):
        self.seen[type(action).__name__] += 1
        if not isinstance(action, orders.Start | orders.Wake):
            return
        model = cluster.nodes[node].instances[action.instance].placement.model
        planned = id(action.placement) if isinstance(action, orders.Start) else action.instance
        snapshot, request, policy, plan = self._plans[planned]
        view = next(view for view in snapshot.nodes if view.name == node)
        residents = {resident.id: resident for resident in view.residents}
        part = next(part for part in plan.placement.parts if part.node == node)
        had = residents[plan.wakes].claims if plan.wakes else {}
        need = {key: size - had.get(key, 0) for key, size in part.claims.items()}
        rooms, frees = view_rooms(view, policy), {}
        for victim in action.victims:
            resident = residents[victim.id]  # One that is already on its way out is not here.
            placement = resident.placement.parked_as(victim.drops_weights)
            kept = placement.parts[0].parked_claims if victim.park else {}
            frees[victim] = Counter(resident.claims)
            frees[victim].subtract(kept)
            for key, size in frees[victim].items():
                rooms[key] += size
            assert cluster.nodes[node].instances[victim.id].phase in GOING | TO_PARK
            if victim.model != model:
                assert not (resident.pinned or resident.protected)
                assert resident.priority <= request.rules.priority and request.may_evict
        need = {key: size for key, size in need.items() if size > 0}
        assert all(rooms[key] >= size for key, size in need.items()), "a byte is promised twice"
        for victim, freed in frees.items():
            needed = any(rooms[key] - size < need.get(key, 0) for key, size in freed.items())
            assert needed or victim.model == model or plan.placement.parts[1:], "a spare victim"
        roomier = replace(snapshot, nodes=tuple(map(_roomier, snapshot.nodes)))
        outcome = plan_fit(roomier, request, policy)
        assert isinstance(outcome, Plan) or outcome.transient, "more memory brought a refusal"


def _roomier(view):
    def more(pool):
        if pool.free_bytes is None:
            return pool
        return replace(pool, free_bytes=min(pool.total_bytes, pool.free_bytes + GiB))

    return replace(view, ram=more(view.ram), gpus=tuple(map(more, view.gpus)))
