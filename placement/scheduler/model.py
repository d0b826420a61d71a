"""What the scheduler keeps for one model of the catalogue."""

from dataclasses import dataclass, field
from hashlib import sha256
from math import inf

from fit.launch import Launch, Measured
from placement.config.catalogue import ModelSpec
from placement.protocol.reports import COMING, GOING, InstanceReport, Phase
from placement.scheduler.commands import Denial, Route
from placement.scheduler.demand import Demand
from placement.scheduler.files import Files
from placement.scheduler.waiters import Waiters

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
