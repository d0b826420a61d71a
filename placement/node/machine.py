"""The node's state machine: `step(now, event) -> commands`.

It checks each of the scheduler's plans again on a fresh sample, and may reject it. Its shell must
tick it every `tick_s`, since ticks drive every deadline.
"""

from collections.abc import Mapping
from dataclasses import replace

from fit.launch import Engine
from fit.snapshot import Capabilities
from placement.config.catalogue import Catalogue, Policy
from placement.node import commands as do
from placement.node import events as on
from placement.node.admission import Ticket
from placement.node.instance import Instance
from placement.node.lifecycle import Lifecycle
from placement.node.memory import NodeMemory
from placement.probes.sample import Sample
from placement.protocol import orders
from placement.protocol.reports import DRAINING, LOADING, QUEUED, NodeReport, Phase

WATCH_S = 3.0
"""For this long after a probe, the node reports at once whenever an instance goes idle."""
LEASE_S = 2.0
"""How long an instance is kept for waiters that were sent to it and have not arrived."""
ARRIVALS_S = 0.002
"""While a probe is in effect, an instance's first arrivals are reported within this time."""


class Node:
    def __init__(
        self,
        name: str,
        boot: int,
        engines: Mapping[Engine, Capabilities],
        policy: Policy,
        sample: Sample,
    ) -> None:
        self.name = name
        self.boot = boot
        self.engines = engines
        self.policy = policy
        self.instances: dict[str, Instance] = {}
        self.memory = NodeMemory(sample, self.instances.values(), policy.fit)
        self._life = Lifecycle(self.memory, self.instances)
        self._epoch = 0
        self._acknowledged = 0
        self._reports = 0
        self._watched_until = 0.0
        self._reporting_at = 0.0

    @property
    def tick_s(self) -> float:
        return min(1.0, self.policy.stall_timeout / 8)

    def step(self, now: float, event: on.NodeEvent) -> list[do.NodeCommand]:
        self._life.now, self._life.out = now, []
        if self._take(event):
            self._life.advance()
            self._life.out.append(do.SendReport(report=self._report()))
        return self._life.out

    def _take(self, event: on.NodeEvent) -> bool:
        """Apply an event. True if the scheduler should hear of it."""
        match event:
            case on.RequestArrived():
                self._arrive(event)
                return False
            case on.ReportAsked():
                pass
            case on.CatalogueReceived():
                self._adopt(event.catalogue)
            case on.NodeTicked():
                self.memory.observe(event.sample)
                self._life.expire(self.policy, self.tick_s)
                self._life.shed()
            case on.OrderReceived():
                self.memory.observe(event.sample)
                self._receive(event.order, event.objection)
            case _:
                instance = self.instances.get(event.instance)
                return instance is not None and self._update(instance, event)
        return True

    def _adopt(self, catalogue: Catalogue) -> None:
        """Apply a catalogue. Pins and priorities, which decide what is shed, need no restart."""
        self.policy, self.memory.policy = catalogue.policy, catalogue.policy.fit
        for instance in self.instances.values():
            if spec := catalogue.models.get(instance.model):
                pinned = spec.floor > 0
                instance.order = replace(instance.order, priority=spec.priority, pinned=pinned)

    def _arrive(self, event: on.RequestArrived) -> None:
        instance = self.instances.get(event.instance)
        if instance is None or instance.phase is not Phase.READY:
            self._life.out.append(do.Redirect(request=event.request))
            return
        if len(instance.requests.waiting) >= self.policy.max_queue:
            dropped = instance.requests.request_to_drop(event.key)
            refused = event.request if dropped is None else dropped
            message = f"The queue of {instance.model} is full."
            self._life.out.append(do.Refuse(request=refused, code="queue_full", message=message))
            if dropped is None:
                return
            self._life.out += instance.requests.end(self._life.now, dropped, 0.0)
        ticket = Ticket(
            prompt_tokens=event.prompt_tokens,
            output_tokens=event.output_tokens,
            resumable=event.resumable,
            sequences=event.sequences,
            arrived_at=self._life.now,
            key=event.key,
        )
        self._life.out += instance.requests.arrive(self._life.now, event.request, ticket)
        # Report early: the lease blocks other models until the scheduler hears of this arrival.
        leased = self._life.now < instance.since + LEASE_S
        if leased and self._reporting_at <= self._life.now < self._watched_until:
            self._reporting_at = self._life.now + ARRIVALS_S
            self._life.out.append(do.TickSoon(delay_s=ARRIVALS_S))

    def _update(self, instance: Instance, event: on.NodeEvent) -> bool:
        """Apply an event about one instance. True if the scheduler should hear of it."""
        now, requests = self._life.now, instance.requests
        match event:
            case on.RequestEnded():
                self._life.out += requests.end(now, event.request, event.prefill_s)
                awaited = instance.phase in DRAINING or now < self._watched_until
                return awaited and not requests.running
            case on.PromptCounted():
                self._life.out += requests.recount(now, event.request, event.prompt_tokens)
            case on.RequestSetAside():
                self._life.out += requests.set_aside(now, event.request, event.overflowed)
            case on.EngineProgressed():
                requests.progressed_at = now
                if (counts := event.decoded_tokens) is not None:
                    requests.engine_is_short = event.pool_is_short
                    self._life.out += requests.decoded(now, counts, event.tokens_per_s)
                instance.activity = replace(
                    instance.activity,
                    stage=event.stage,
                    done_tokens=event.done_tokens,
                    total_tokens=event.total_tokens,
                )
            case on.EnginePauseChanged():
                instance.pause = event.pause
            case on.EngineSpawned():
                instance.pid, instance.address = event.pid, event.address
                instance.saves = event.saves
                instance.activity = replace(instance.activity, sha256=event.sha256)
                requests.concurrency, requests.shared_pool = event.concurrency, event.shared_pool
                return instance.is_later_part
            case on.EngineReadied() if instance.phase in LOADING:
                self.memory.observe(event.sample)
                self._life.ready(instance, event.measurable)
                return True
            case on.EngineParked() if instance.phase is Phase.PARKING:
                self.memory.observe(event.sample)
                if instance.parked(self._life.age(instance), event.sample):
                    instance.enter(Phase.PARKED, now)
                else:
                    self._life.stop(instance, "parking freed too little memory", planned=True)
                return True
            case on.FilesChanged():
                self._life.retire(instance, event.overwritten)
                return True
            case on.EngineFaulted():
                self._life.fail(instance, event.failure)
                return True
            case on.EngineExited() if instance.phase is not Phase.RELEASING:
                self._life.fail(instance, event.failure)
                instance.exited(now)
                self.memory.observe(event.sample)
                return True
        return False

    def _receive(self, order: orders.Order, objection: str | None) -> None:
        """Perform an order, unless it is old, repeated or out of sequence."""
        if order.boot != self.boot or order.epoch < self._epoch:
            return
        if order.epoch > self._epoch:
            self._epoch, self._acknowledged = order.epoch, 0
        if order.number != self._acknowledged + 1:
            return
        self._acknowledged = order.number
        match action := order.action:
            case orders.Probe():
                self._watched_until = self._life.now + WATCH_S
            case orders.Inspect() | orders.Prefetch():
                self._life.out.append(action)
            case orders.Start():
                instance = Instance(self.name, action, self._life.now)
                self.instances[instance.id] = instance
                if objection:
                    self._life.withdraw(instance, objection)
                    return
                self._life.evict(action.victims, instance.id)
                if action.victims:
                    self._life.out.append(orders.Prefetch(placement=action.placement))
            case orders.Wake():
                if (parked := self.instances.get(action.instance)) and parked.phase is Phase.PARKED:
                    parked.enter(Phase.WAKE_QUEUED, self._life.now)
                    self._life.evict(action.victims, parked.id)
                    busy = any(victim.in_use for victim in self._life.in_phases(DRAINING))
                    if busy and not parked.part.gpus:
                        self._life.out.append(orders.Prefetch(placement=parked.placement))
            case orders.Evict():
                self._life.evict(action.victims, None)
            case orders.Withdraw():
                if (queued := self.instances.get(action.instance)) and queued.phase in QUEUED:
                    self._life.withdraw(queued, "nobody waits for it any more")
            case orders.Proceed():
                if first := self.instances.get(action.instance):
                    first.peers = action.peers
            case orders.Halt():
                if part := self.instances.get(action.instance):
                    self._life.halt(part)

    def _report(self) -> NodeReport:
        self._reports += 1
        sample, now = self.memory.sample, self._life.now
        return NodeReport(
            node=self.name,
            boot=self.boot,
            number=self._reports,
            epoch=self._epoch,
            acknowledged=self._acknowledged,
            ram=sample.ram,
            gpus=sample.gpus,
            unified=sample.unified,
            cores=sample.cores,
            engines=self.engines,
            instances=tuple(instance.report(now) for instance in self.instances.values()),
            endings=tuple(self._life.endings),
        )
