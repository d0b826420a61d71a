"""The node's state machine: `step(now, event) -> commands`.

It checks each plan again on a fresh sample, and may turn it down. Its shell must tick it every
`tick_s`, which is what drives every deadline.
"""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import replace

from fit.launch import Engine
from fit.plan import Victim
from fit.room import headroom_bytes, room_bytes
from fit.snapshot import Abilities, Pool
from fit.units import format_duration, format_size
from placement import orders
from placement.catalogue import Catalogue, Policy
from placement.failures import Cause, Failure
from placement.node import commands as do
from placement.node import events as on
from placement.node.admission import Ticket
from placement.node.instance import Instance, larger
from placement.node.memory import unexplained_bytes
from placement.probes.sample import Sample
from placement.reports import (
    AT_REST,
    DRAINING,
    GOING,
    LOADING,
    QUEUED,
    STOPPED,
    TO_PARK,
    Ending,
    NodeReport,
    Phase,
)

WATCH_S = 3.0
"""How long after a probe each instance that goes idle is reported at once."""
LEASE_S = 2.0
"""How long an instance is kept for waiters that were sent to it and have not arrived."""
ARRIVALS_S = 0.002
"""How long a node that is being watched gathers an instance's first arrivals into one report."""
PARK_TIMEOUT_S = 120.0
RELEASE_TIMEOUT_S = 5.0
"""After this, memory that has not come back counts as another program's."""
RELEASE_POLL_S = 0.02

CHANGING_GPU = LOADING | {Phase.PARKING}
FREEING = GOING | TO_PARK


class Node:
    def __init__(
        self,
        name: str,
        boot: int,
        engines: Mapping[Engine, Abilities],
        policy: Policy,
        sample: Sample,
    ) -> None:
        self.name = name
        self.boot = boot
        self.engines = engines
        self.policy = policy
        self.sample = sample
        self.instances: dict[str, Instance] = {}
        self._epoch = 0
        self._acknowledged = 0
        self._reports = 0
        self._endings: deque[Ending] = deque(maxlen=16)
        self._watched_until = 0.0
        self._reporting_at = 0.0
        self._now = 0.0
        self._out: list[do.NodeCommand] = []

    @property
    def tick_s(self) -> float:
        return min(1.0, self.policy.stall_timeout / 8)

    def room(self, pool: Pool) -> int | None:
        holdings = (
            (instance.claims.get(pool.key, 0), instance.seen.get(pool.key, 0))
            for instance in self.instances.values()
        )
        return room_bytes(pool, holdings, self.policy.fit)

    def step(self, now: float, event: on.NodeEvent) -> list[do.NodeCommand]:
        self._now, self._out = now, []
        match event:
            case on.RequestArrived():
                return self._arrive(event)
            case on.CatalogueChanged():
                self._adopt(event.catalogue)
            case on.Ticked():
                self._observe(event.sample)
                self._expire()
                self._shed()
            case on.OrderReceived():
                self._observe(event.sample)
                self._receive(event.order, event.objection)
            case _:
                instance = self.instances.get(event.instance)
                if instance is None or not self._update(instance, event):
                    return self._out
        self._advance()
        self._out.append(do.SendReport(report=self._report()))
        return self._out

    def _adopt(self, catalogue: Catalogue) -> None:
        """Pins and priorities change without a restart, and decide what is shed."""
        self.policy = catalogue.policy
        for instance in self.instances.values():
            if spec := catalogue.models.get(instance.model):
                pinned = spec.floor > 0
                instance.order = replace(instance.order, priority=spec.priority, pinned=pinned)

    def _arrive(self, event: on.RequestArrived) -> list[do.NodeCommand]:
        instance = self.instances.get(event.instance)
        if instance is None or instance.phase is not Phase.READY:
            return [do.Redirect(request=event.request)]
        if len(instance.requests.waiting) >= self.policy.max_queue:
            return [do.Overflow(request=event.request)]
        ticket = Ticket(event.prompt_tokens, event.output_tokens)
        commands = instance.requests.arrive(self._now, event.request, ticket)
        # Its lease holds others back until the scheduler hears that its waiters are here.
        if self._reporting_at <= self._now < min(self._watched_until, instance.since + LEASE_S):
            self._reporting_at = self._now + ARRIVALS_S
            commands.append(do.TickSoon(delay_s=ARRIVALS_S))
        return commands

    def _update(self, instance: Instance, event: on.NodeEvent) -> bool:
        """Apply an event of one instance. True if the scheduler should hear of it."""
        now, requests = self._now, instance.requests
        match event:
            case on.RequestEnded():
                self._out += requests.end(now, event.request, event.prefill_s)
                awaited = instance.phase in DRAINING or now < self._watched_until
                return awaited and not requests.running
            case on.PromptCounted():
                self._out += requests.recount(now, event.request, event.prompt_tokens)
            case on.EngineProgressed():
                requests.progressed_at = now
                instance.activity = replace(
                    instance.activity,
                    stage=event.stage,
                    done_tokens=event.done_tokens,
                    total_tokens=event.total_tokens,
                )
            case on.EngineSpawned():
                instance.pid, instance.address = event.pid, event.address
                instance.activity = replace(instance.activity, sha256=event.sha256)
                requests.concurrency, requests.shared_pool = event.concurrency, event.shared_pool
                return instance.follows
            case on.EngineReadied() if instance.phase in LOADING:
                self._observe(event.sample)
                self._ready(instance)
                return True
            case on.EngineParked() if instance.phase is Phase.PARKING:
                self._observe(event.sample)
                if instance.parked(now, event.sample):
                    instance.enter(Phase.PARKED, now)
                else:
                    self._stop(instance, "parking freed too little memory")
                return True
            case on.EngineFaulted():
                self._fail(instance, event.failure)
                return True
            case on.EngineExited() if instance.phase is not Phase.RELEASING:
                self._fail(instance, event.failure)
                instance.exited(now)
                self._observe(event.sample)
                return True
        return False

    def _observe(self, sample: Sample) -> None:
        self.sample = sample
        for instance in self.instances.values():
            instance.observe(sample)
        if sample.gpus:
            for instance in self._in(CHANGING_GPU | {Phase.RELEASING}):
                instance.credit(sample, self._unexplained())

    def _unexplained(self) -> dict[str, int]:
        return unexplained_bytes(self.sample, (i.seen for i in self.instances.values()))

    def _ready(self, instance: Instance) -> None:
        if gpu := instance.readied(self._now, self.sample):
            held = format_size(self.sample.held[instance.id][gpu])
            message = (
                f"it holds {held} of the {format_size(instance.planned[gpu])} planned on {gpu}"
            )
            advice = (
                "It would run on the CPU. Run `roost doctor` to check the driver and the build."
            )
            self._fail(instance, Failure(cause=Cause.MISPLACED, message=message, advice=advice))
        else:
            instance.enter(Phase.READY, self._now)
            instance.requests.idle_since = self._now

    def _receive(self, order: orders.Order, objection: str | None) -> None:
        if order.boot != self.boot or order.epoch < self._epoch:
            return
        if order.epoch > self._epoch:
            self._epoch, self._acknowledged = order.epoch, 0
        if order.number != self._acknowledged + 1:
            return
        self._acknowledged = order.number
        match action := order.action:
            case orders.Probe():
                self._watched_until = self._now + WATCH_S
            case orders.Inspect():
                self._out.append(action)
            case orders.Start():
                instance = self.instances[action.instance] = Instance(self.name, action, self._now)
                if objection:
                    self._withdraw(instance, objection)
                    return
                self._evict(action.victims, instance.id)
                if action.victims:
                    self._out.append(do.Prefetch(placement=action.placement))
            case orders.Wake():
                if (parked := self.instances.get(action.instance)) and parked.phase is Phase.PARKED:
                    parked.enter(Phase.WAKE_QUEUED, self._now)
                    self._evict(action.victims, parked.id)
            case orders.Evict():
                self._evict(action.victims, None)
            case orders.Withdraw():
                if (queued := self.instances.get(action.instance)) and queued.phase in QUEUED:
                    self._withdraw(queued, "nobody waits for it any more")
            case orders.Proceed():
                if first := self.instances.get(action.instance):
                    first.peers = action.peers
            case orders.Halt():
                if part := self.instances.get(action.instance):
                    self._halt(part)

    def _halt(self, part: Instance) -> None:
        if part.phase is Phase.START_QUEUED:
            self._withdraw(part, "another of its parts is gone")
        elif part.phase not in STOPPED:
            self._abort(part, "engine_failed", "one of the nodes that it is split over was lost")
            self._stop(part)

    def _evict(self, victims: Iterable[Victim], beneficiary: str | None) -> None:
        for victim in victims:
            instance = self.instances.get(victim.id)
            if instance is None or instance.phase in GOING:
                continue
            if instance.phase in (Phase.READY, Phase.DRAINING_TO_PARK):
                phase = Phase.DRAINING_TO_PARK if victim.park else Phase.DRAINING_TO_STOP
                if instance.phase is Phase.READY:
                    instance.evicted_for = beneficiary
                    instance.enter(phase, self._now)
                else:  # Its deadline stands, and no one withdrawal may spare it.
                    instance.evicted_for, instance.phase = None, phase
            elif instance.phase is Phase.START_QUEUED:
                self._withdraw(instance, "it was unloaded")
            elif not victim.park:
                self._stop(instance)

    def _withdraw(self, instance: Instance, reason: str) -> None:
        for victim in self.instances.values():
            whole = len(victim.placement.parts) == 1
            if victim.evicted_for == instance.id and victim.phase in DRAINING and whole:
                victim.enter(Phase.READY, self._now)
        if instance.phase is Phase.WAKE_QUEUED:
            instance.enter(Phase.PARKED, self._now)
        else:
            self._record(instance, reason)
            del self.instances[instance.id]

    def _advance(self) -> None:
        """Move on everything that was waiting for a drain, a release, a GPU or room."""
        if all(instance.phase in AT_REST for instance in self.instances.values()):
            return
        for instance in list(self.instances.values()):
            if instance.phase is Phase.RELEASING:
                if instance.released or self._age(instance) > RELEASE_TIMEOUT_S:
                    del self.instances[instance.id]
                else:
                    self._out.append(do.TickSoon(delay_s=RELEASE_POLL_S))
            # A follower cannot see the requests. It is halted once the first part has stopped.
            elif instance.phase is Phase.DRAINING_TO_STOP and not instance.in_use:
                self._stop(instance)
        for instance in self._in({Phase.DRAINING_TO_PARK}):
            if not instance.requests.running:
                self._park(instance)
        held: Counter[str] = Counter()
        for instance in sorted(self._in(QUEUED), key=lambda queued: (queued.since, queued.id)):
            self._load(instance, held)

    def _park(self, instance: Instance) -> None:
        claims = instance.part.parked_claims
        if claims is None:
            self._stop(instance)
        elif shortfall := self._shortfall(instance.growth(claims)):
            if not self._in(GOING):
                self._stop(instance, f"no room to park: {shortfall}")
        elif not self._gpu_taken(instance):
            instance.claims = larger(instance.claims, claims)
            instance.begin(Phase.PARKING, self._now, self._unexplained())
            self._out.append(do.ParkEngine(instance=instance.id))

    def _load(self, instance: Instance, held: Counter[str]) -> None:
        """Start or wake it if it leaves alone what is `held` for those ahead. If not, join them."""
        need = instance.growth(instance.part.claims)
        if shortfall := self._shortfall({key: size + held[key] for key, size in need.items()}):
            if not self._in(FREEING):
                self._withdraw(instance, shortfall)
                return
        elif instance.peers is not None and not self._gpu_taken(instance):
            instance.claims = larger(instance.claims, instance.part.claims)
            waking = instance.phase is Phase.WAKE_QUEUED
            phase = Phase.WAKING if waking else Phase.STARTING
            instance.begin(phase, self._now, self._unexplained())
            self._out.append(
                do.WakeEngine(instance=instance.id)
                if waking
                else do.StartEngine(
                    instance=instance.id, placement=instance.placement, peers=instance.peers
                )
            )
            return
        coming_back: Counter[str] = Counter()
        for victim in self._in(FREEING):
            if victim.evicted_for == instance.id:
                kept = victim.part.parked_claims if victim.phase in TO_PARK else None
                coming_back += Counter(victim.claims) - Counter(kept)
        held += Counter(need) - coming_back

    def _shortfall(self, need: Mapping[str, int]) -> str | None:
        pools = {pool.key: pool for pool in (self.sample.ram, *self.sample.gpus)}
        for key, size in need.items():
            room = self.room(pools[key]) if key in pools else None
            if room is None:
                return f"the free memory of {key} is unknown"
            if room < size:
                return f"{key} has room for {format_size(max(room, 0))} of {format_size(size)}"
        return None

    def _gpu_taken(self, instance: Instance) -> bool:
        """Whether it must wait for another engine that is changing one of its GPUs' memory.

        A start may overlap only a park or a wake, and only where the driver says whose each byte
        is. A wake then need not sit out a neighbour's long start.
        """
        gpus, starts = set(instance.part.gpus), instance.phase is Phase.START_QUEUED
        for other in self._in(CHANGING_GPU):
            if not gpus.isdisjoint(other.part.gpus):
                running = other if starts else instance
                if starts == (other.phase is Phase.STARTING) or running.unattributed(self.sample):
                    return True
        return False

    def _expire(self) -> None:
        policy = self.policy
        # Progress is noticed, and its lack acted on, up to a tick late.
        stall_s = policy.stall_timeout - 2 * self.tick_s
        for instance in list(self.instances.values()):
            phase, requests = instance.phase, instance.requests
            limit_s = PARK_TIMEOUT_S if phase is Phase.PARKING else policy.load_timeout
            if requests.running and self._now - requests.progressed_at >= stall_s:
                message = f"the engine made no progress for {format_duration(policy.stall_timeout)}"
                self._fail(instance, Failure(cause=Cause.STALLED, message=message))
            elif phase in DRAINING and self._age(instance) > policy.drain_timeout:
                message = "it had to give way, and its requests outlasted policy.drain_timeout"
                self._abort(instance, "drain_timeout", message)
                self._stop(instance, message)
            elif phase in CHANGING_GPU and self._age(instance) > limit_s:
                message = f"it was still {phase} after {format_duration(limit_s)}"
                self._fail(instance, Failure(cause=Cause.STALLED, message=message))
            elif phase in QUEUED and self._age(instance) > policy.drain_timeout + limit_s:
                self._withdraw(instance, "its room never came")

    def _shed(self) -> None:
        """When other programs eat half of the headroom, stop the idle instance missed least."""
        for pool in (self.sample.ram, *self.sample.gpus):
            room = self.room(pool)
            if room is None or room >= 0 or self._in(STOPPED | {Phase.PARKING}):
                continue
            claimed = sum(i.claims.get(pool.key, 0) for i in self.instances.values())
            over_limit = pool.limit_bytes is not None and claimed > pool.limit_bytes
            if not over_limit and -room <= headroom_bytes(pool, self.policy.fit) // 2:
                continue
            idle = [
                (i.order.priority, i.phase is Phase.READY, i.requests.idle_since, i.id)
                for i in self._in({Phase.READY, Phase.PARKED})
                if i.claims.get(pool.key) and not (i.order.pinned or i.in_use)
            ]
            if idle:
                self._stop(self.instances[min(idle)[-1]], f"{pool.key} was running out")
                self._out.append(do.TickSoon(delay_s=RELEASE_POLL_S))
                return

    def _fail(self, instance: Instance, failure: Failure) -> None:
        if instance.phase in STOPPED:
            return
        code = "engine_stalled" if failure.cause is Cause.STALLED else "engine_failed"
        self._abort(instance, code, failure.message)
        self._record(instance, failure.message, failure)
        self._stop(instance)

    def _abort(self, instance: Instance, code: str, message: str) -> None:
        requests, message = instance.requests, f"{instance.model}: {message}"
        self._out += [do.Abort(request=r, code=code, message=message) for r in requests.running]
        self._out += [do.Redirect(request=r) for r in requests.waiting]
        requests.running.clear()
        requests.waiting.clear()

    def _stop(self, instance: Instance, reason: str | None = None) -> None:
        if reason:
            self._record(instance, reason)
        instance.begin(Phase.STOPPING, self._now, self._unexplained())
        self._out.append(do.KillEngine(instance=instance.id))

    def _record(self, instance: Instance, reason: str, failure: Failure | None = None) -> None:
        self._endings.append(
            Ending(
                instance=instance.id,
                model=instance.model,
                phase=instance.phase,
                reason=reason,
                failure=failure,
            )
        )

    def _in(self, phases: frozenset[Phase] | set[Phase]) -> list[Instance]:
        return [instance for instance in self.instances.values() if instance.phase in phases]

    def _age(self, instance: Instance) -> float:
        return self._now - instance.since

    def _report(self) -> NodeReport:
        self._reports += 1
        return NodeReport(
            node=self.name,
            boot=self.boot,
            number=self._reports,
            epoch=self._epoch,
            acknowledged=self._acknowledged,
            ram=self.sample.ram,
            gpus=self.sample.gpus,
            unified=self.sample.unified,
            cores=self.sample.cores,
            engines=self.engines,
            instances=tuple(instance.report(self._now) for instance in self.instances.values()),
            endings=tuple(self._endings),
        )
