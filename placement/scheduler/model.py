"""What the scheduler keeps for one model of the catalogue."""

from dataclasses import dataclass, field
from hashlib import sha256

from fit.launch import Launch, Measured
from placement.catalogue import ModelSpec
from placement.reports import COMING, GOING, InstanceReport, Phase
from placement.scheduler.commands import Denial, Route
from placement.scheduler.demand import Demand
from placement.scheduler.events import WaiterId
from placement.store.records import Inspection

SCHEDULING_KEYS = {"aliases", "idle_timeout", "max_tokens", "pinned", "priority", "replicas"}


def revision_of(spec: ModelSpec) -> str:
    """Changes exactly when a running instance no longer matches the model's settings."""
    return sha256(spec.model_dump_json(exclude=SCHEDULING_KEYS).encode()).hexdigest()[:16]


@dataclass(frozen=True, slots=True, kw_only=True)
class Waiter:
    since: float
    min_context: int
    may_evict: bool
    will_call: bool


@dataclass(slots=True, kw_only=True)
class Model:
    name: str
    spec: ModelSpec
    revision: str
    inspections: dict[str, Inspection | str] = field(default_factory=dict)
    """By node."""
    inspected_at: float = float("-inf")
    """When its nodes were last asked."""
    parts: dict[str, dict[str, InstanceReport]] = field(default_factory=dict)
    """By instance, then node, with the orders that are on their way applied."""
    routes: tuple[Route, ...] = ()
    demand: Demand = field(default_factory=Demand)
    waiters: dict[WaiterId, Waiter] = field(default_factory=dict)
    waiting_for: str = ""
    awaited_nodes: frozenset[str] = frozenset()
    """Whose next report may let it be placed."""
    probed_at: float | None = None
    attempts: int = 0
    """Starts and wakes ordered since one last succeeded."""
    failures: int = 0
    """Failed loads and early crashes in a row."""
    not_before: float = 0.0
    denial: Denial | None = None
    """The answer to its requests until `not_before`."""
    problem: str | None = None
    """Why it last could not be placed or loaded."""
    raised: dict[Launch, Measured] = field(default_factory=dict)
    """Footprints assumed for one more try, after a load ran out of memory."""
    reviewed_at: float = float("-inf")

    @property
    def floor(self) -> int:
        """The instances that stay ready with no demand."""
        return max(self.spec.replicas.min, int(self.spec.pinned))

    def instances(self) -> list[InstanceReport]:
        """Those that stay, each as its first part, or as a part that is not ready yet."""
        found = []
        for parts in self.parts.values():
            if any(
                part.phase in GOING or part.revision != self.revision for part in parts.values()
            ):
                continue
            planned = next(iter(parts.values())).placement.parts
            if len(parts) == len(planned):
                lagging = (part for part in parts.values() if part.phase is not Phase.READY)
                found.append(next(lagging, parts[planned[0].node]))
        return found

    def serving(self) -> list[InstanceReport]:
        return [i for i in self.instances() if i.phase is Phase.READY or i.phase in COMING]
