"""One instance on one node: its phase, its claims, and what was measured of it."""

from collections.abc import Mapping
from dataclasses import replace

from fit.launch import Measured
from fit.snapshot import RAM
from fit.units import MiB
from placement.node.admission import Admission
from placement.orders import Start
from placement.probes.sample import Sample
from placement.reports import Activity, InstanceReport, Phase

BLOAT_FACTOR = 1.25
BLOAT_SLACK_BYTES = 64 * MiB
PARKED_SLACK_BYTES = 1 * MiB
"""A parked process still touches a few pages."""


def larger(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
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
        self.activity = Activity()
        self.requests = Admission(self.id, order.placement.launch.context, now)
        self.evicted_for: str | None = None
        self._free_before: dict[str, int | None] = {}
        self._credited: dict[str, int] = {}

    def enter(self, phase: Phase, now: float) -> None:
        self.phase, self.since = phase, now

    def begin(self, phase: Phase, now: float, sample: Sample) -> None:
        """Enter a phase that changes its GPU memory, noting what was free before."""
        self.enter(phase, now)
        self._free_before = {g.key: g.free_bytes for g in sample.gpus if g.key in self.planned}

    def growth(self, claims: Mapping[str, int]) -> dict[str, int]:
        return {k: v - have for k, v in claims.items() if v > (have := self.claims.get(k, 0))}

    def observe(self, sample: Sample) -> None:
        """Take in a sample. A claim never stays below what is really held."""
        if self.phase is Phase.RELEASING:
            return
        self.seen = self._credited | dict(sample.seen.get(self.id, {}))
        for key, held in sample.held.get(self.id, {}).items():
            if held > self.claims.get(key, 0):
                self.claims[key] = held
                if self.phase is not Phase.PARKING and held > self.part.claims.get(key, 0):
                    self._outgrow(key, held)

    def readied(self, now: float, sample: Sample) -> str | None:
        """Record a finished load or wake. Returns a GPU that it should be on and is not."""
        took_s = now - self.since
        self._credit(sample)
        held = sample.held.get(self.id, {})
        gpus = [key for key in self.part.gpus if key in self.planned]
        if self.phase is Phase.WAKING:
            self._learn(replace(self.measured, wake_s=took_s))
        elif gpus and len(self.placement.parts) == 1 and all(key in held for key in gpus):
            taken = tuple(held[key] for key in gpus)
            self._learn(replace(self.measured, start_s=took_s, gpu_bytes=taken))
        else:
            self._learn(replace(self.measured, start_s=took_s))
        return next((k for k in gpus if k in held and held[k] < self.planned[k] / 3), None)

    def parked(self, now: float, sample: Sample) -> bool:
        """Lower its claims to what it still holds. False if that frees under half of the plan."""
        self._credit(sample)
        expected = self.part.parked_claims or {}
        held = self._credited | dict(sample.held.get(self.id, {}))
        left = {k: held[k] + PARKED_SLACK_BYTES if k in held else v for k, v in self.claims.items()}
        for key, before in self.part.claims.items():
            to_free = before - expected.get(key, 0)
            if to_free > 0 and left[key] > before - to_free / 2:
                return False
        self.claims = left
        self.part = replace(self.part, parked_claims=dict(left))
        self._learn(
            replace(
                self.measured,
                park_s=now - self.since,
                parked_host_bytes=left.get(RAM),
                parked_gpu_bytes=tuple(left[key] for key in self.part.gpus if key in left),
            )
        )
        return True

    def released(self, sample: Sample) -> bool:
        """Whether the sample shows its GPU memory back, after its process group has gone."""
        return all(
            gpu.free_bytes - before >= 0.9 * self.seen.get(gpu.key, 0)
            for gpu in sample.gpus
            if gpu.free_bytes is not None and (before := self._free_before.get(gpu.key)) is not None
        )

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
            phase_s=now - self.since,
            arrived=requests.arrived,
            running=len(requests.running),
            waiting=len(requests.waiting),
            busy_s=requests.busy_s(now),
            idle_s=0.0 if requests.running else now - requests.idle_since,
            drain_s=requests.drain_s(now) if requests.running else 0.0,
            cache_s=requests.cache_s,
            activity=self.activity if requests.running else Activity(sha256=self.activity.sha256),
        )

    def _credit(self, sample: Sample) -> None:
        """Where the driver gives no figure for a process, credit it the GPU's change."""
        for gpu in sample.gpus:
            before = self._free_before.get(gpu.key)
            if before is None or gpu.free_bytes is None or gpu.key in sample.held.get(self.id, {}):
                continue
            credit = self._credited.get(gpu.key, 0) + before - gpu.free_bytes
            self.seen[gpu.key] = self._credited[gpu.key] = min(max(credit, 0), self.claims[gpu.key])

    def _outgrow(self, key: str, held: int) -> None:
        self.part = replace(self.part, claims={**self.part.claims, key: held})
        measured = self.measured
        if key == RAM:
            # An engine that parks into RAM keeps that copy, which a fresh one does not have.
            if held <= (self.part.parked_claims or {}).get(RAM, 0) * BLOAT_FACTOR:
                self._learn(measured)
                return
            measured = replace(measured, host_bytes=held)
        elif measured.gpu_bytes:
            pairs = zip(self.part.gpus, measured.gpu_bytes, strict=True)
            measured = replace(measured, gpu_bytes=tuple(held if k == key else b for k, b in pairs))
        self.bloated |= held > self.planned.get(key, 0) * BLOAT_FACTOR + BLOAT_SLACK_BYTES
        self._learn(measured)

    def _learn(self, measured: Measured) -> None:
        self.measured = measured
        old = self.placement
        self.placement = replace(
            old,
            parts=tuple(self.part if p.node == self.part.node else p for p in old.parts),
            start_s=measured.start_s or old.start_s,
            wake_s=measured.wake_s or old.wake_s,
            park_s=measured.park_s or old.park_s,
        )
