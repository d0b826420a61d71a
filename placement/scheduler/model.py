"""What the scheduler keeps for one model of the catalogue."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from hashlib import sha256
from math import exp, inf

from fit.launch import Launch, Measured
from placement.config.catalogue import ModelSpec
from placement.models.store.records import Inspection
from placement.protocol.reports import COMING, GOING, InstanceReport, Phase
from placement.scheduler.commands import Denial, Route
from placement.scheduler.events import WaiterId

# JOINED from waiters.py:
# The requests that wait for one model.


@dataclass(frozen=True, slots=True, kw_only=True)
class Waiter:
    since: float
    min_context: int
    may_evict: bool
    will_call: bool
    key: str = ""


class Waiters:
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


# JOINED from demand.py:
# How often a model is asked for.

SHORT_S = 30.0
LONG_S = 600.0
LASTING_S = 7200.0
"""A short memory follows bursts, and the longer ones remember what is popular."""
FIRST_S = 300.0
"""A model's first request is taken to be the only one in this long."""
SHORT_SHARE, LONG_SHARE, LASTING_SHARE = 0.2, 0.5, 0.3


class Demand:
    """Request rates, one decaying over each memory."""

    __slots__ = ("_at", "_cold", "_expected", "_lasting", "_long", "_short", "_since")

    def __init__(self, per_s: float = 0.0, now: float = 0.0) -> None:
        self._short = self._long = self._lasting = per_s
        self._cold = 0.0
        self._at = now
        self._since = now - 10 * LASTING_S
        self._expected = 0

    def add(self, now: float, requests: int) -> None:
        """Requests that found no instance ready."""
        self._count(now, requests)
        self._cold += requests / LASTING_S

    def expect(self) -> None:
        """A request that was counted as a waiter is on its way to an instance."""
        self._expected += 1

    def arrived(self, now: float, requests: int) -> None:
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
        """The decay since the last request, and a correction for a memory that is not yet full."""
        return exp((self._at - now) / LASTING_S) / (1 - exp((self._since - now) / LASTING_S))

    def _count(self, now: float, requests: int) -> None:
        if not self._lasting:
            self._since = now - FIRST_S
        age_s, self._at = max(0.0, now - self._at), now
        self._short = self._short * exp(-age_s / SHORT_S) + requests / SHORT_S
        self._long = self._long * exp(-age_s / LONG_S) + requests / LONG_S
        self._lasting = self._lasting * exp(-age_s / LASTING_S) + requests / LASTING_S
        self._cold *= exp(-age_s / LASTING_S)


# JOINED from files.py:
# Which nodes can read a model, as far as they have been asked.

_NODES_DESCRIBED = 3
_ABSENT = re.compile(r"no such file or folder|^No engine can run")
"""It is usual for a node to lack a local model, or the engine for one."""


class Files:
    __slots__ = (
        "answered_at", "answers", "asked_at", "barred", "error", "failed_at", "reading", "version",
        "warning",
    )  # fmt: skip

    def __init__(self) -> None:
        self.answers: dict[str, Inspection | str] = {}
        self.asked_at: dict[str, float] = {}
        """The nodes that owe an answer."""
        self.answered_at = self.failed_at = -inf
        self.reading: Inspection | None = None
        """The model as the first node that could read it sees it."""
        self.error: str | None = None
        """Why none can read it. This stands while they are asked again."""
        self.barred: frozenset[str] = frozenset()
        """Nodes that cannot get it, or that hold another model under the same path."""
        self.warning: str | None = None
        """Names the nodes that are barred though they have a copy. Others can still serve it."""
        self.version = 0
        """Rises with each change of the answers."""

    def take(self, node: str, answer: Inspection | str, now: float) -> None:
        self.asked_at.pop(node, None)
        self.answered_at = now
        if isinstance(answer, str):
            self.failed_at = now
        elif answer == self.reading:
            answer = self.reading  # Nodes that share one object are planned for as one.
        self.answers[node] = answer
        self._compare()

    def forget(self, nodes: Collection[str]) -> None:
        for node in nodes:
            self.asked_at.pop(node, None)
        if [self.answers.pop(node) for node in nodes if node in self.answers]:
            self._compare()

    def reading_on(self, node: str) -> Inspection | None:
        """Shapes differ with the CPU and after a conversion. None for a node that is barred."""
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

PoolId = tuple[str, str]
"""A node, and the key of one of its pools."""


def revision_of(spec: ModelSpec) -> str:
    """Changes exactly when a running instance no longer matches the model's settings.

    Defaults are left out, so that nodes agree on it while only some know of a new key.
    """
    settings = spec.model_dump_json(exclude=SCHEDULING_KEYS, exclude_defaults=True)
    return sha256(settings.encode()).hexdigest()[:16]


@dataclass(frozen=True, slots=True, kw_only=True)
class Wait:
    """Why a model's waiters wait, and what is worth another try."""

    reason: str = ""
    nodes: frozenset[str] = frozenset()
    """An instance on one of these settling or leaving."""
    watching: bool = False
    """Also one going idle there, or out of its lease, or memory coming free."""
    gpus: frozenset[str] = frozenset()
    """Those of a parked instance. News from the others can wait for `until`."""
    until: float = 0.0
    pressure: float = inf
    """Its waiters' pressure reaching this."""
    pools: frozenset[PoolId] = frozenset()
    """What it keeps from later models once it is overdue."""
    prefetched: bool = False
    """A node has been told to read its files meanwhile."""
    probed_at: float | None = None
    """When it began to wait for fresh samples. Then any report is news."""


@dataclass(slots=True)
class Verdict:
    """Whether a model has room, as last reviewed."""

    refusal: str | None = None
    basis: object = None
    """What it was drawn from."""
    at: float = -inf


@dataclass(slots=True, kw_only=True)
class ModelState:
    name: str
    spec: ModelSpec
    revision: str
    files: Files = field(default_factory=Files)
    parts: dict[str, dict[str, InstanceReport]] = field(default_factory=dict)
    """By instance, then node, with the orders that are on their way applied."""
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
    """Since an instance last stayed healthy."""
    not_before: float = 0.0
    denial: Denial | None = None
    """The answer to its requests until `not_before`."""
    failure: str | None = None
    """Why an instance last failed. That counts as its problem until `failure_until`."""
    failure_until: float = -inf
    refusal: str | None = None
    """What its waiters were last told of a lack of room."""
    verdict: Verdict = field(default_factory=Verdict)
    raised: dict[Launch, Measured] = field(default_factory=dict)
    """Footprints assumed for one more try, after a load ran out of memory."""
    ahead_at: float = -inf
    """When it may next be started ahead. After an unload, not until it has been asked for."""
    ahead_tries: int = 0
    reviewed_at: float = -inf
    """When a plan that nobody waited for was last tried."""
    lacking_at_bytes: float = -inf
    """The least slack that the cluster has had since its full shape was last found not to fit."""
    asked_at: float = -inf
    """When a new node was last asked for on its behalf."""
    gpu_bytes: tuple[object, int] = (None, 0)
    """A reading of its files, and what the model would take on one GPU according to it."""
    pool_short_until: float = -inf
    """Until then it is started with a larger KV pool, even in room that others may want."""
    backlog_s: float = 0.0
    """Time that requests have spent queued behind its full instances, in this spell."""
    load: float = 0.0
    """The recent mean of its requests in hand."""

    @property
    def settings(self) -> str:
        """A digest of what changes an engine's memory without showing in its launch."""
        spec = self.spec
        known = spec.task, sorted(spec.args.items()), sorted(spec.env.items())
        return sha256(repr(known).encode()).hexdigest()[:16]

    def instances(self) -> list[InstanceReport]:
        """Those that stay, each as its first part, or as a part that is not ready yet."""
        found = []
        for parts in self.parts.values():
            first = None
            for node, part in parts.items():
                planned = part.placement.parts
                if part.phase in GOING or part.revision != self.revision:
                    break
                lags = part.phase is not Phase.READY
                if (
                    first is None
                    or lags
                    or (first.phase is Phase.READY and node == planned[0].node)
                ):
                    first = part
            else:
                if first and len(parts) == len(planned):
                    found.append(first)
        return found

    def serving(self) -> list[InstanceReport]:
        return [i for i in self.instances() if i.phase is Phase.READY or i.phase in COMING]

    def keeps(self, instance: str) -> bool:
        """Whether the instance is among the oldest, which make up its floor."""
        floor = self.spec.floor
        return floor > 0 and instance in sorted(i.id for i in self.serving())[:floor]
