"""Moving a node's instances from phase to phase, as their requests and its memory allow."""

from collections import Counter, deque
from collections.abc import Iterable

from fit.plan import Victim
from fit.units import format_size
from placement.node import commands as do
from placement.node.instance import Instance, larger
from placement.node.memory import NodeMemory
from placement.protocol.failures import Cause, Failure
from placement.protocol.reports import (
    DRAINING,
    GOING,
    QUEUED,
    STOPPED,
    TO_PARK,
    Ending,
    Phase,
)

RELEASE_TIMEOUT_S = 5.0
"""After this, memory that has not come back counts as another program's."""
RELEASE_POLL_S = 0.02
FREEING = GOING | TO_PARK


class Lifecycle:
    def __init__(self, memory: NodeMemory, instances: dict[str, Instance]) -> None:
        self.memory = memory
        self.instances = instances
        self.endings: deque[Ending] = deque(maxlen=16)
        self.now = 0.0
        self.out: list[do.NodeCommand] = []
        """The commands of the present step."""

    def begin_step(self, now: float) -> None:
        self.now, self.out = now, []

    def ready(self, instance: Instance, measurable: bool) -> None:
        if gpu := instance.readied(self.now, self.memory.sample, measurable):
            held = format_size(self.memory.sample.held[instance.id][gpu])
            message = (
                f"it holds {held} of the {format_size(instance.planned[gpu])} planned on {gpu}"
            )
            advice = (
                "It would run on the CPU. Run `roost doctor` to check the driver and the build."
            )
            self.fail(instance, Failure(cause=Cause.MISPLACED, message=message, advice=advice))
        else:
            instance.enter(Phase.READY, self.now)
            instance.requests.idle_since = self.now

    def retire(self, instance: Instance, overwritten: bool) -> None:
        """Stop one whose files have changed. The next request is planned for the new ones."""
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
                else:  # Its deadline stands, and no one withdrawal may spare it.
                    instance.evicted_for, instance.phase = None, phase
            elif instance.phase is Phase.START_QUEUED:
                self.withdraw(instance, "it was unloaded")
            elif not victim.park:
                self.stop(instance, planned=instance.phase is Phase.PARKED)

    def withdraw(self, instance: Instance, reason: str) -> None:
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
        """Move on everything that was waiting for a drain, a release, a GPU or room."""
        for instance in self.in_phases({Phase.RELEASING}):
            if instance.released or self.age(instance) > RELEASE_TIMEOUT_S:
                del self.instances[instance.id]
            else:
                self.out.append(do.TickSoon(delay_s=RELEASE_POLL_S))
        # Stops come first, since one that parks may be waiting for their RAM.
        for instance in self.in_phases({Phase.DRAINING_TO_STOP}):
            # A follower cannot see the requests. It is halted once the first part has stopped.
            if not instance.in_use:
                self.stop(instance, planned=True)
        for instance in self.in_phases({Phase.DRAINING_TO_PARK}):
            if not instance.requests.running:
                self._park(instance)
        held: Counter[str] = Counter()
        for instance in sorted(
            self.in_phases(QUEUED), key=lambda queued: (queued.since, queued.id)
        ):
            self._load(instance, held)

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
        elif shortfall := self.memory.shortfall(instance.growth(claims)):
            if not self.in_phases(GOING):
                self.stop(instance, f"no room to park: {shortfall}", planned=True)
        elif not self.memory.gpu_taken(instance):
            instance.claims = larger(instance.claims, claims)
            instance.begin(Phase.PARKING, self.now, self.memory.unexplained_bytes())
            drops_weights = instance.placement.drops_weights
            self.out.append(do.ParkEngine(instance=instance.id, drops_weights=drops_weights))

    def _load(self, instance: Instance, held: Counter[str]) -> None:
        """Start or wake it if it leaves alone what is `held` for those ahead. If not, join them."""
        need = instance.growth(instance.part.claims)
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
