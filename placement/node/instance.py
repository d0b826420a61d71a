"""One instance on one node: its phase, its claims, and what was measured of it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from fit.launch import Measured
from fit.snapshot import RAM
from fit.units import MiB
from placement.node.admission import Admission
from placement.probes.sample import Sample
from placement.protocol.orders import Start
from placement.protocol.reports import Activity, InstanceReport, Pause, Phase

BLOAT_FACTOR = 1.25
BLOAT_SLACK_BYTES = 64 * MiB
PARKED_SLACK_BYTES = 1 * MiB
"""Added to a parked instance's claims, since its process still touches a few pages."""
SAVED_SHARE = 0.05
"""The cost of saving and restoring a conversation, as a share of prefilling it again."""
_PARKED = frozenset({Phase.PARKING, Phase.PARKED, Phase.WAKE_QUEUED})


@cache
def _idle(sha256: str | None) -> Activity:
    return Activity(sha256=sha256)


def larger(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    """The larger of two claims in each pool."""
    return {key: max(first.get(key, 0), second.get(key, 0)) for key in {**first, **second}}


class Instance:
    def __init__(self, node: str, order: Start, now: float) -> None:
        self.id = order.instance
        self.order = order
        self.placement = order.placement
        self.model = order.placement.model
        self.part = next(part for part in order.placement.parts if part.node == node)
        self.planned = self.part.claims
        self.phase = Phase.START_QUEUED
        self.since = now
        self.pid: int | None = None
        self.claims: dict[str, int] = {}
        self.seen: dict[str, int] = {}
        self.measured = Measured()
        self.bloated = False
        self.saves = False
        self.activity = Activity()
        self.pause: Pause | None = None
        self.requests = Admission(self.id, order.placement.launch, now)
        self.evicted_for: str | None = None
        self.is_later_part = order.placement.parts[0].node != node
        """True for a later part of a split instance, whose requests run on another node."""
        leads_a_split = len(order.placement.parts) > 1 and not self.is_later_part
        self.peers: tuple[str, ...] | None = None if leads_a_split else ()
        """The later parts' addresses. It cannot start while this is None, before `Proceed`."""
        self.address = ""
        self._foreign_bytes: Mapping[str, int] = {}
        self._last_reading: object = None
        self._credited: dict[str, int] = {}
        self._last_held: dict[str, int] = {}

    @property
    def in_use(self) -> bool:
        return self.is_later_part or bool(self.requests.running)

    def enter(self, phase: Phase, now: float) -> None:
        self.phase, self.since = phase, now

    def begin(self, phase: Phase, now: float, foreign_bytes: Mapping[str, int]) -> None:
        """Enter a phase that changes its GPU memory, noting what other programs held before."""
        self.enter(phase, now)
        self._foreign_bytes = foreign_bytes
        self._last_held = {key: size for key, size in self.seen.items() if key != RAM}

    def choose_tier(self, drops_weights: bool) -> None:
        """Set the tier in which it is about to park."""
        self.placement = self.placement.parked_as(drops_weights)
        self.part = replace(self.part, parked_claims=self.placement.parts[0].parked_claims)

    def extra_bytes(self, claims: Mapping[str, int]) -> dict[str, int]:
        """The bytes that `claims` would add to its present claims, by pool."""
        return {k: v - have for k, v in claims.items() if v > (have := self.claims.get(k, 0))}

    def observe(self, sample: Sample) -> None:
        """Update `seen` from a sample, and raise any claim that is below what is really held."""
        reading = self.phase, sample.held.get(self.id), sample.seen.get(self.id)
        if self.phase is Phase.RELEASING or reading == self._last_reading:
            return
        self._last_reading = reading
        self.seen = {**self._credited, **sample.seen.get(self.id, {})}
        for key, held in self._charged(sample).items():
            if held > self.claims.get(key, 0):
                self.claims[key] = held
                if self.phase is not Phase.PARKING and held > self.part.claims.get(key, 0):
                    self._outgrow(key, held)

    def unattributed(self, sample: Sample) -> list[str]:
        """Those of its GPUs on which the driver reports no per-process figure for it."""
        held = sample.held.get(self.id, {})
        return [key for key in self.part.gpus if key in self.planned and key not in held]

    def credit(self, sample: Sample, unexplained: Mapping[str, int]) -> None:
        """With no per-process figure, attribute a GPU's rise since this phase began to it.

        The credit is capped at its claim. After its exit, it is the memory that is not back yet.
        """
        releasing = self.phase is Phase.RELEASING
        for key in self._last_held if releasing else self.unattributed(sample):
            if key in unexplained and key in self._foreign_bytes:
                most = self._last_held[key] if releasing else self.claims[key]
                risen = self.seen.get(key, 0) + unexplained[key] - self._foreign_bytes[key]
                self.seen[key] = self._credited[key] = min(max(risen, 0), most)
                if releasing:
                    self.claims[key] = self.seen[key]

    def exited(self, now: float) -> None:
        self.enter(Phase.RELEASING, now)
        self.claims, self.seen = dict(self._last_held), dict(self._last_held)

    @property
    def released(self) -> bool:
        """Whether nine tenths of its GPU memory is back, after its process group has gone."""
        return all(self.seen[key] <= held / 10 for key, held in self._last_held.items())

    def readied(self, now: float, sample: Sample, measurable: bool) -> str | None:
        """Record a finished load or wake. Returns a GPU that it should be on and is not."""
        took_s = now - self.since
        held = sample.held.get(self.id, {})
        gpus = [key for key in self.part.gpus if key in self.planned]
        whole = len(self.placement.parts) == 1
        placement = self.placement
        if self.phase is Phase.WAKING and placement.drops_weights:
            self._learn(replace(self.measured, reload_s=took_s), wake_s=took_s)
        elif self.phase is Phase.WAKING:
            # It keeps its pinned RAM, so its next park should take no longer than this wake.
            park_s = min(placement.park_s, took_s)
            self._learn(replace(self.measured, wake_s=took_s), wake_s=took_s, park_s=park_s)
        elif measurable and gpus and whole and all(key in held for key in gpus):
            taken = tuple(held[key] for key in gpus)
            self._learn(replace(self.measured, start_s=took_s, gpu_bytes=taken), start_s=took_s)
        else:
            self._learn(replace(self.measured, start_s=took_s), start_s=took_s)
        if self.is_later_part:  # A later part takes its memory only once the first part loads.
            return None
        return next((k for k in gpus if k in held and held[k] < self.planned[k] / 3), None)

    def parked(self, took_s: float, sample: Sample) -> bool:
        """Lower its claims after a park. False if it freed less than half of what was planned."""
        expected = self.part.parked_claims or {}
        held = self._credited | self._charged(sample)
        left = {k: held[k] + PARKED_SLACK_BYTES if k in held else v for k, v in self.claims.items()}
        for key, before in self.part.claims.items():
            to_free = before - expected.get(key, 0)
            if to_free > 0 and left[key] > before - to_free / 2:
                return False
        self.claims = left
        self.part = replace(self.part, parked_claims=dict(left))
        on_gpus = tuple(left[key] for key in self.part.gpus if key in left)
        measured = replace(self.measured, parked_gpu_bytes=on_gpus)
        if self.placement.drops_weights:
            measured = replace(measured, drop_s=took_s, dropped_host_bytes=left.get(RAM))
            if self.placement.other_tier:  # It gave back any RAM that an earlier park took.
                ram = max(self.planned.get(RAM, 0), left.get(RAM, 0))
                self.part = replace(self.part, claims={**self.part.claims, RAM: ram})
        else:
            first_s = measured.park_s or took_s
            measured = replace(measured, park_s=first_s, parked_host_bytes=left.get(RAM))
        self._learn(measured, park_s=took_s)
        return True

    def report(self, now: float) -> InstanceReport:
        requests = self.requests
        return InstanceReport(
            id=self.id,
            placement=self.placement,
            phase=self.phase,
            revision=self.order.revision,
            fingerprint=self.order.fingerprint,
            claims=dict(self.claims),
            seen=dict(self.seen),
            measured=self.measured,
            bloated=self.bloated,
            pid=self.pid,
            address=self.address,
            phase_s=now - self.since,
            arrived=requests.arrived,
            running=len(requests.running),
            waiting=len(requests.waiting),
            idle_s=0.0 if requests.running else now - requests.idle_since,
            drain_s=requests.drain_s(now) if requests.running else 0.0,
            service_s=requests.service_s,
            cache_s=requests.cache_s * (SAVED_SHARE if self.saves else 1),
            waiting_for=requests.waiting_for,
            waited_s=requests.longest_wait_s(now),
            pause=self.pause,
            pool_wait_s=requests.pool_wait_s,
            activity=self.activity if requests.running else _idle(self.activity.sha256),
        )

    def _charged(self, sample: Sample) -> dict[str, int]:
        """The bytes that it holds, less mapped files that the kernel can reclaim at no cost.

        A parked engine's mapped files are reclaimable. So are a GPU engine's: it maps its whole
        file only to copy from it, and the weights that stay in RAM are already in its planned
        claim.
        """
        held = dict(sample.held.get(self.id, {}))
        if sample.unified:  # Its figure for RAM includes what it holds on the GPU.
            held = {key: size for key, size in held.items() if key == RAM}
        on_a_card = self.part.gpus and not sample.unified
        if (self.phase in _PARKED or on_a_card) and RAM in held:
            held[RAM] = sample.seen[self.id][RAM]
        return held

    def _outgrow(self, key: str, held: int) -> None:
        """Record that it holds more in a pool than was planned."""
        self.part = replace(self.part, claims={**self.part.claims, key: held})
        measured = self.measured
        if key == RAM:
            # An engine that parks into RAM keeps that copy, which a fresh one does not have.
            if any(held <= tier.claims.get(RAM, 0) * BLOAT_FACTOR for tier in self.placement.tiers):
                self._learn(measured)
                return
            measured = replace(measured, host_bytes=held)
        elif measured.gpu_bytes:
            pairs = zip(self.part.gpus, measured.gpu_bytes, strict=True)
            measured = replace(measured, gpu_bytes=tuple(held if k == key else b for k, b in pairs))
        self.bloated |= held > self.planned.get(key, 0) * BLOAT_FACTOR + BLOAT_SLACK_BYTES
        self._learn(measured)

    def _learn(
        self, measured: Measured, start_s: float = 0.0, wake_s: float = 0.0, park_s: float = 0.0
    ) -> None:
        self.measured = measured
        old = self.placement
        self.placement = replace(
            old,
            parts=tuple(self.part if p.node == self.part.node else p for p in old.parts),
            start_s=start_s or old.start_s,
            wake_s=wake_s or old.wake_s,
            park_s=park_s or old.park_s,
        )
