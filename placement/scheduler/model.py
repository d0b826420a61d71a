"""What the scheduler tracks for one model: its waiters, demand, files and instances."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from hashlib import sha256
from math import exp, inf

from fit.launch import Launch, Measured
from placement.config.catalogue import ModelSpec
from placement.models.records import Inspection
from placement.protocol.reports import COMING, GOING, InstanceReport, Phase
from placement.scheduler.commands import Denial, Route
from placement.scheduler.events import WaiterId


@dataclass(frozen=True, slots=True, kw_only=True)
class Waiter:
    since: float
    min_context: int
    may_evict: bool
    will_call: bool
    key: str = ""


class Waiters:
    """The requests that wait for one model."""

    __slots__ = ("_since", "by_id")

    def __init__(self) -> None:
        self.by_id: dict[WaiterId, Waiter] = {}
        self._since: float | None = None

    def __len__(self) -> int:
        return len(self.by_id)

    def add(self, id: WaiterId, waiter: Waiter) -> None:
        self._since = min(self.since, waiter.since)
        self.by_id[id] = waiter

    def remove(self, id: WaiterId) -> bool:
        if waiter := self.by_id.pop(id, None):
            self._since = None
        return waiter is not None

    @property
    def since(self) -> float:
        """When the longest wait began."""
        if self._since is None:
            self._since = min((waiter.since for waiter in self.by_id.values()), default=inf)
        return self._since


SHORT_S = 30.0
LONG_S = 600.0
LASTING_S = 7200.0
"""The time constants of `Demand`: the short one follows bursts, the others track popularity."""
FIRST_S = 300.0
"""A model's first request is assumed to be its only one in this much time."""
SHORT_SHARE, LONG_SHARE, LASTING_SHARE = 0.2, 0.5, 0.3


class Demand:
    """A model's request rate, kept as three exponentially decaying averages."""

    __slots__ = ("_at", "_cold", "_expected", "_lasting", "_long", "_short", "_since")

    def __init__(self, per_s: float = 0.0, now: float = 0.0) -> None:
        self._short = self._long = self._lasting = per_s
        self._cold = 0.0
        self._at = now
        self._since = now - 10 * LASTING_S
        self._expected = 0

    def add(self, now: float, requests: int) -> None:
        """Count requests that found no ready instance, and so became waiters."""
        self._count(now, requests)
        self._cold += requests / LASTING_S

    def expect(self) -> None:
        """Note that a waiter was sent to an instance, so that `arrived` does not count it twice."""
        self._expected += 1

    def arrived(self, now: float, requests: int) -> None:
        """Count the requests that a node reports its instance has received."""
        counted = min(requests, self._expected)
        self._expected -= counted
        self._count(now, requests - counted)

    def per_s(self, now: float) -> float:
        age_s = now - self._at
        short, long = self._short * exp(-age_s / SHORT_S), self._long * exp(-age_s / LONG_S)
        return SHORT_SHARE * short + LONG_SHARE * long + LASTING_SHARE * self.lasting_per_s(now)

    def lasting_per_s(self, now: float) -> float:
        return self._lasting * self._lasting_factor(now)

    def cold_per_s(self, now: float) -> float:
        """The part of `lasting_per_s` that had to wait for a start or a wake."""
        return self._cold * self._lasting_factor(now)

    def _lasting_factor(self, now: float) -> float:
        """The decay since the last request, scaled up while the average has a short history."""
        return exp((self._at - now) / LASTING_S) / (1 - exp((self._since - now) / LASTING_S))

    def _count(self, now: float, requests: int) -> None:
        if not self._lasting:
            self._since = now - FIRST_S
        age_s, self._at = max(0.0, now - self._at), now
        self._short = self._short * exp(-age_s / SHORT_S) + requests / SHORT_S
        self._long = self._long * exp(-age_s / LONG_S) + requests / LONG_S
        self._lasting = self._lasting * exp(-age_s / LASTING_S) + requests / LASTING_S
        self._cold *= exp(-age_s / LASTING_S)


_NODES_DESCRIBED = 3
_ABSENT = re.compile(r"no such file or folder|^No engine can run")
"""Errors that need no warning: a node often lacks a local model, or the engine for it."""


@dataclass(slots=True, eq=False)
class NodeReadings:
    """What each node answered when it was asked to read a model's files."""

    answers: dict[str, Inspection | str] = field(default_factory=dict)
    """By node: what it read, or its error message."""
    asked_at: dict[str, float] = field(default_factory=dict)
    """The nodes that have been asked and have not answered yet."""
    answered_at: float = -inf
    failed_at: float = -inf
    reading: Inspection | None = None
    """The reference answer: that of the first node, by name, which could read the model."""
    error: str | None = None
    """Why no node can read the model. It is kept while the nodes are asked again."""
    barred: frozenset[str] = frozenset()
    """Nodes that cannot get the model, or that hold a different one under the same path."""
    warning: str | None = None
    """For status: which nodes have a damaged or different copy. Others can still serve it."""
    version: int = 0
    """Rises with each change of the answers."""

    def take(self, node: str, answer: Inspection | str, now: float) -> None:
        self.asked_at.pop(node, None)
        self.answered_at = now
        if isinstance(answer, str):
            self.failed_at = now
        elif answer == self.reading:
            answer = self.reading  # `plan_search` groups nodes by this object's identity.
        self.answers[node] = answer
        self._compare()

    def forget(self, nodes: Collection[str]) -> None:
        for node in nodes:
            self.asked_at.pop(node, None)
        if [self.answers.pop(node) for node in nodes if node in self.answers]:
            self._compare()

    def reading_on(self, node: str) -> Inspection | None:
        """A node's own answer, since shapes vary with its CPU and conversions. None if barred."""
        answer = self.answers.get(node, self.reading)
        return None if isinstance(answer, str) or node in self.barred else answer

    @property
    def failures(self) -> dict[str, str]:
        return {node: answer for node, answer in self.answers.items() if isinstance(answer, str)}

    def _compare(self) -> None:
        read = {node: a for node, a in self.answers.items() if not isinstance(a, str)}
        self.reading = first = read[min(read)] if read else None
        alike = {node for node, a in read.items() if first and a.likeness == first.likeness}
        self.barred = frozenset(self.answers.keys() - alike)
        self.warning = self._describe_barred(read.keys() - alike, min(read)) if read else None
        self.version += 1
        if self.answers:
            self.error = None if read else min(self.failures.items())[1]

    def _describe_barred(self, differing: Collection[str], first: str) -> str | None:
        said = [
            f"It is not started on {node}: {failure.rstrip('.')}."
            for node, failure in sorted(self.failures.items())
            if not _ABSENT.search(failure)
        ]
        if differing:
            said.insert(
                0,
                f"It is not started on {', '.join(sorted(differing))}, whose copy differs from "
                f"that on {first}. Put the same files on each.",
            )
        return " ".join(said[:_NODES_DESCRIBED]) or None


SCHEDULING_KEYS = {
    "aliases",
    "idle_timeout",
    "max_tokens",
    "pinned",
    "priority",
    "replicas",
    "stop",
    "system",
    "token_input",
}
"""The keys of a model that can change without restarting its instances."""

PoolId = tuple[str, str]
"""A node, and the key of one of its pools."""


def revision_of(spec: ModelSpec) -> str:
    """A digest of the settings whose change requires the model's instances to restart.

    Defaults are left out, so that nodes agree on it during an upgrade that adds a key.
    """
    settings = spec.model_dump_json(exclude=SCHEDULING_KEYS, exclude_defaults=True)
    return sha256(settings.encode()).hexdigest()[:16]


@dataclass(frozen=True, slots=True, kw_only=True)
class Wait:
    """Why a model's waiters are waiting, and what should trigger the next attempt to place it."""

    reason: str = ""
    nodes: frozenset[str] = frozenset()
    """Retry when an instance on one of these nodes becomes ready, parks or is gone."""
    watching: bool = False
    """Also retry when an instance there goes idle or its lease ends, or memory comes free."""
    gpus: frozenset[str] = frozenset()
    """If set, only changes on these GPUs trigger a retry. They are where the model is parked."""
    until: float = 0.0
    pressure: float = inf
    """Retry when the waiters' pressure reaches this value."""
    pools: frozenset[PoolId] = frozenset()
    """The pools that lower-ranked models may not use once this model is overdue."""
    prefetched: bool = False
    """A node has already been told to read the model's files into its page cache."""
    probed_at: float | None = None
    """When the wait for fresh samples began. If set, any report from `nodes` triggers a retry."""


@dataclass(frozen=True, slots=True)
class RoomCheck:
    """The cached result of `review_room` for one model."""

    refusal: str | None = None
    basis: object = None
    """The inputs that the result came from. It is stale once they differ."""
    at: float = -inf


@dataclass(slots=True, kw_only=True)
class ModelState:
    name: str
    spec: ModelSpec
    revision: str
    files: NodeReadings = field(default_factory=NodeReadings)
    parts: dict[str, dict[str, InstanceReport]] = field(default_factory=dict)
    """By instance id, then node. Orders that are not yet acknowledged are already applied."""
    routes: tuple[Route, ...] = ()
    demand: Demand = field(default_factory=Demand)
    waiters: Waiters = field(default_factory=Waiters)
    wait: Wait = Wait()
    keep_alive: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By instance: the idle timeout that a client asked for in place of the model's, and when."""
    start_s: float = 0.0
    """How long its last plan expected a start to take."""
    service_s: float = 0.0
    """How long one of its requests runs."""
    attempts: int = 0
    """Starts and wakes ordered since one last succeeded."""
    failed_loads: int = 0
    crashes: int = 0
    """Crashes since an instance last stayed healthy."""
    not_before: float = 0.0
    denial: Denial | None = None
    """The answer to its requests until `not_before`."""
    failure: str | None = None
    """Why an instance last failed. Status shows it as the model's problem until `failure_until`."""
    failure_until: float = -inf
    refusal: str | None = None
    """The message of the last refusal that its waiters got."""
    room_check: RoomCheck = RoomCheck()
    raised: dict[Launch, Measured] = field(default_factory=dict)
    """Footprints assumed for one more try, after a load ran out of memory."""
    ahead_at: float = -inf
    """When it may next be started ahead. An unload sets this to `inf` until its next request."""
    ahead_tries: int = 0
    reviewed_at: float = -inf
    """When the last background plan, one that no request waited for, was tried."""
    lacking_at_bytes: float = -inf
    """The lowest `slack_bytes` since a plan found no room to restore its degraded instance."""
    asked_at: float = -inf
    """When a new node was last asked for on its behalf."""
    gpu_bytes: tuple[object, int] = (None, 0)
    """A cache: a reading of its files, and the bytes that it would then take on one GPU."""
    pool_short_until: float = -inf
    """Until then it starts with a larger KV pool, even in room that other models may want."""
    backlog_s: float = 0.0
    """Request-seconds spent queued at its instances. It halves on each tick with no queue."""
    load: float = 0.0
    """A moving average of its requests in flight."""

    @property
    def settings(self) -> str:
        """A digest of the settings that affect an engine's memory but are not in its launch."""
        spec = self.spec
        known = spec.task, sorted(spec.args.items()), sorted(spec.env.items())
        return sha256(repr(known).encode()).hexdigest()[:16]

    @property
    def on_hub(self) -> bool:
        return self.spec.source.startswith("hf://")

    def all_parts(self) -> list[InstanceReport]:
        return [part for parts in self.parts.values() for part in parts.values()]

    def instances(self) -> list[InstanceReport]:
        """One report for each instance that is complete, up to date and not being stopped.

        For a split instance, that is a part which is not ready if there is one, or else the first.
        """
        found = []
        for parts in self.parts.values():
            first = None
            for node, part in parts.items():
                planned = part.placement.parts
                if part.phase in GOING or part.revision != self.revision:
                    break
                lags, leads = part.phase is not Phase.READY, node == planned[0].node
                if first is None or lags or (leads and first.phase is Phase.READY):
                    first = part
            else:
                if first and len(parts) == len(planned):
                    found.append(first)
        return found

    def serving(self) -> list[InstanceReport]:
        """The instances that are ready or loading."""
        return [i for i in self.instances() if i.phase is Phase.READY or i.phase in COMING]

    def is_pinned(self, instance: str) -> bool:
        """Whether the instance is pinned. The oldest `spec.floor` serving instances are."""
        floor = self.spec.floor
        return floor > 0 and instance in sorted(i.id for i in self.serving())[:floor]
