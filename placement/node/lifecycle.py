"""Moves a node's instances through their phases, and enforces the deadline of each phase."""

from collections import Counter, deque
from collections.abc import Iterable

from fit.plan import Victim
from fit.units import format_duration, format_size
from placement.config.catalogue import Policy
from placement.node import commands as do
from placement.node.instance import Instance, larger
from placement.node.memory import CHANGING_GPU, NodeMemory
from placement.protocol.failures import Cause, Failure
from placement.protocol.reports import DRAINING, GOING, QUEUED, STOPPED, TO_PARK, Ending, Phase

RELEASE_TIMEOUT_S = 5.0
"""After this, memory that has not come back counts as another program's."""
RELEASE_POLL_S = 0.02
PARK_TIMEOUT_S = 120.0
"""A park may take this long, plus `PARK_TIMEOUT_FACTOR` times its expected duration."""
PARK_TIMEOUT_FACTOR = 4
FREEING = GOING | TO_PARK


class Lifecycle:
    def __init__(self, memory: NodeMemory, instances: dict[str, Instance]) -> None:
        self.memory = memory
        self.instances = instances
        self.endings: deque[Ending] = deque(maxlen=16)
        self.now = 0.0
        self.out: list[do.NodeCommand] = []
        """The commands of the present step."""

    def ready(self, instance: Instance, measurable: bool) -> None:
        if gpu := instance.readied(self.now, self.memory.sample, measurable):
            held = format_size(self.memory.sample.held[instance.id][gpu])
            planned = format_size(instance.planned[gpu])
            message = f"it holds {held} of the {planned} planned on {gpu}"
            advice = (
                "It would run on the CPU. Run `roost doctor` to check the driver and the build."
            )
            self.fail(instance, Failure(cause=Cause.MISPLACED, message=message, advice=advice))
        else:
            instance.enter(Phase.READY, self.now)
            instance.requests.idle_since = self.now

    def retire(self, instance: Instance, overwritten: bool) -> None:
        """Stop an instance whose files have changed, so that the next one uses the new files."""
        if instance.phase in STOPPED:
            return
        instance.saves = False
        if overwritten:
            self.abort(instance, "engine_failed", "its file was overwritten while it answered")
            self.stop(instance, "its file was overwritten")
        elif instance.phase is not Phase.DRAINING_TO_STOP:
            self._record(instance, "its files changed")
            self.evict([Victim(id=instance.id, model=instance.model, park=False)], None)
        instance.evicted_for = None

    def halt(self, part: Instance) -> None:
        if part.phase is Phase.START_QUEUED:
            self.withdraw(part, "another of its parts is gone")
        elif part.phase not in STOPPED:
            self.abort(part, "engine_failed", "one of the nodes that it is split over was lost")
            self.stop(part)

    def evict(self, victims: Iterable[Victim], beneficiary: str | None) -> None:
        for victim in victims:
            instance = self.instances.get(victim.id)
            if instance is None or instance.phase in GOING:
                continue
            if instance.phase in (Phase.READY, Phase.DRAINING_TO_PARK):
                phase = Phase.DRAINING_TO_PARK if victim.park else Phase.DRAINING_TO_STOP
                if instance.phase is Phase.READY:
                    instance.evicted_for = beneficiary
                    if victim.park:
                        instance.choose_tier(victim.drops_weights)
                    instance.enter(phase, self.now)
                else:  # It keeps its deadline. Two plans now need it gone, so neither may undo it.
                    instance.evicted_for, instance.phase = None, phase
            elif instance.phase is Phase.START_QUEUED:
                self.withdraw(instance, "it was unloaded")
            elif not victim.park:
                self.stop(instance, planned=instance.phase is Phase.PARKED)

    def withdraw(self, instance: Instance, reason: str) -> None:
        """Cancel a queued start or wake, and let the victims still draining for it serve again."""
        for victim in self.instances.values():
            whole = len(victim.placement.parts) == 1
            if victim.evicted_for == instance.id and victim.phase in DRAINING and whole:
                victim.enter(Phase.READY, self.now)
        if instance.phase is Phase.WAKE_QUEUED:
            instance.enter(Phase.PARKED, self.now)
        else:
            self._record(instance, reason)
            del self.instances[instance.id]

    def advance(self) -> None:
        """Advance every instance that was waiting for a drain, a release, a GPU or room."""
        for instance in self.in_phases({Phase.RELEASING}):
            if instance.released or self.age(instance) > RELEASE_TIMEOUT_S:
                del self.instances[instance.id]
            else:
                self.out.append(do.TickSoon(delay_s=RELEASE_POLL_S))
        # Stops come first, since an instance that is to park may be waiting for their RAM.
        for instance in self.in_phases({Phase.DRAINING_TO_STOP}):
            # A later part of a split always counts as in use. It is halted after the first part.
            if not instance.in_use:
                self.stop(instance, planned=True)
        for instance in self.in_phases({Phase.DRAINING_TO_PARK}):
            if not instance.requests.running:
                self._park(instance)
        held: Counter[str] = Counter()
        for instance in sorted(self.in_phases(QUEUED), key=lambda i: (i.since, i.id)):
            self._load(instance, held)

    def expire(self, policy: Policy, tick_s: float) -> None:
        """Called on each tick: act on every instance and request that has passed its deadline."""
        # Seeing progress and acting on its absence can each be a tick late.
        stall_s = policy.stall_timeout - 2 * tick_s
        for instance in list(self.instances.values()):
            phase, requests = instance.phase, instance.requests
            limit_s = policy.load_timeout
            if phase is Phase.PARKING:
                limit_s = PARK_TIMEOUT_S + PARK_TIMEOUT_FACTOR * instance.placement.park_s
            silent_s = self.now - requests.progressed_at if requests.running else 0.0
            if silent_s >= stall_s:
                message = f"the engine made no progress for {format_duration(policy.stall_timeout)}"
                self.fail(instance, Failure(cause=Cause.STALLED, message=message))
            elif phase is Phase.DRAINING_TO_PARK and not requests.running:
                # It has drained, and waits for a start on its GPU, which has its own deadline.
                if self.age(instance) > policy.drain_timeout + limit_s:
                    self.stop(instance, "it waited too long to park", planned=True)
            elif phase in DRAINING and self.age(instance) > policy.drain_timeout:
                message = "it had to give way, and its requests outlasted policy.drain_timeout"
                self.abort(instance, "drain_timeout", message)
                self.stop(instance, message)
            elif phase in CHANGING_GPU and self.age(instance) > limit_s:
                message = f"it was still {phase} after {format_duration(limit_s)}"
                self.fail(instance, Failure(cause=Cause.STALLED, message=message))
            elif phase in QUEUED and self.age(instance) > policy.drain_timeout + limit_s:
                self.withdraw(instance, "its room never came")
            for request in requests.overdue(self.now, policy.queue_timeout, policy.drain_timeout):
                if request in requests.waiting:  # Refusing an earlier one may have admitted it.
                    cause = requests.waiting_for
                    text = f"A request to {instance.model} waited too long for {cause}."
                    self.out.append(do.Refuse(request=request, code="queue_timeout", message=text))
                    self.out += requests.end(self.now, request, 0.0)

    def shed(self) -> None:
        """When a pool is running out, stop the idle instance that matters least."""
        for pool in (self.memory.sample.ram, *self.memory.sample.gpus):
            if self.memory.running_out(pool) and not self.in_phases(STOPPED | {Phase.PARKING}):
                for instance in self.memory.shedding_order(pool.key):
                    if not instance.in_use:
                        self.stop(instance, f"{pool.key} was running out", planned=True)
                        self.out.append(do.TickSoon(delay_s=RELEASE_POLL_S))
                        return

    def fail(self, instance: Instance, failure: Failure) -> None:
        if instance.phase in STOPPED:
            return
        code = "engine_stalled" if failure.cause is Cause.STALLED else "engine_failed"
        self.abort(instance, code, failure.message)
        self._record(instance, failure.message, failure)
        self.stop(instance)

    def abort(self, instance: Instance, code: str, message: str) -> None:
        (sent, unsent), message = instance.requests.clear(), f"{instance.model}: {message}"
        self.out += [do.Abort(request=request, code=code, message=message) for request in sent]
        self.out += [do.Redirect(request=request) for request in unsent]

    def stop(self, instance: Instance, reason: str | None = None, *, planned: bool = False) -> None:
        if reason:
            self._record(instance, reason)
        instance.begin(Phase.STOPPING, self.now, self.memory.unexplained_bytes())
        self.out.append(do.KillEngine(instance=instance.id, save=planned and instance.saves))

    def in_phases(self, phases: frozenset[Phase] | set[Phase]) -> list[Instance]:
        return [instance for instance in self.instances.values() if instance.phase in phases]

    def age(self, instance: Instance) -> float:
        return self.now - instance.since

    def _park(self, instance: Instance) -> None:
        claims = instance.part.parked_claims
        if claims is None:
            self.stop(instance, planned=True)
        elif shortfall := self.memory.shortfall(instance.extra_bytes(claims)):
            if not self.in_phases(GOING):
                self.stop(instance, f"no room to park: {shortfall}", planned=True)
        elif not self.memory.gpu_taken(instance):
            instance.claims = larger(instance.claims, claims)
            instance.begin(Phase.PARKING, self.now, self.memory.unexplained_bytes())
            drops_weights = instance.placement.drops_weights
            self.out.append(do.ParkEngine(instance=instance.id, drops_weights=drops_weights))

    def _load(self, instance: Instance, held: Counter[str]) -> None:
        """Start or wake a queued instance, if it fits beside the room `held` for earlier ones.

        If it has to wait, add what it needs to `held`, so that later instances cannot take it.
        """
        need = instance.extra_bytes(instance.part.claims)
        if shortfall := self.memory.shortfall({key: need[key] + held[key] for key in need}):
            if not self.in_phases(FREEING):
                self.withdraw(instance, shortfall)
                return
        elif instance.peers is not None and not self.memory.gpu_taken(instance):
            instance.claims = larger(instance.claims, instance.part.claims)
            waking = instance.phase is Phase.WAKE_QUEUED
            phase = Phase.WAKING if waking else Phase.STARTING
            instance.begin(phase, self.now, self.memory.unexplained_bytes())
            self.out.append(
                do.WakeEngine(instance=instance.id)
                if waking
                else do.StartEngine(
                    instance=instance.id, placement=instance.placement, peers=instance.peers
                )
            )
            return
        coming_back: Counter[str] = Counter()
        for victim in self.in_phases(FREEING):
            if victim.evicted_for == instance.id:
                parked = victim.part.parked_claims if victim.phase in TO_PARK else None
                coming_back += Counter(victim.claims) - Counter(parked)
        held += Counter(need) - coming_back

    def _record(self, instance: Instance, reason: str, failure: Failure | None = None) -> None:
        self.endings.append(
            Ending(
                instance=instance.id,
                model=instance.model,
                phase=instance.phase,
                reason=reason,
                failure=failure,
            )
        )
