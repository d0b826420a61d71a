"""What a node tells the scheduler. Each report has the full state, so a lost one does no harm."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from fit.launch import Engine, Measured
from fit.plan import Placement
from fit.snapshot import Capabilities, Pool
from placement.protocol.failures import Failure


class Phase(StrEnum):
    START_QUEUED = "waiting for room"
    STARTING = "starting"
    READY = "ready"
    DRAINING_TO_PARK = "draining to park"
    DRAINING_TO_STOP = "draining to stop"
    PARKING = "parking"
    PARKED = "parked"
    WAKE_QUEUED = "waiting for room to wake"
    WAKING = "waking"
    STOPPING = "stopping"
    RELEASING = "waiting for its memory to return"

    @property
    def state(self) -> str:
        """The coarser name that status shows."""
        if self in COMING:
            return "loading"
        if self in DRAINING or self is Phase.PARKING:
            return "draining"
        return "stopping" if self in GOING else self.value


AT_REST = frozenset({Phase.READY, Phase.PARKED})
QUEUED = frozenset({Phase.START_QUEUED, Phase.WAKE_QUEUED})
LOADING = frozenset({Phase.STARTING, Phase.WAKING})
COMING = QUEUED | LOADING
DRAINING = frozenset({Phase.DRAINING_TO_PARK, Phase.DRAINING_TO_STOP})
TO_PARK = frozenset({Phase.DRAINING_TO_PARK, Phase.PARKING})
STOPPED = frozenset({Phase.STOPPING, Phase.RELEASING})
GOING = STOPPED | {Phase.DRAINING_TO_STOP}

Pause = Literal["taking turns", "suspended"]
"""Why an engine's process is paused: for core sharing, or because something else stopped it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Activity:
    """Details of an instance that only status uses."""

    sha256: str | None = None
    stage: str = ""
    done_tokens: int | None = None
    total_tokens: int | None = None


@dataclass(slots=True, kw_only=True)
class InstanceReport:
    """Treat it as immutable. It is not frozen because that would triple the cost of a report."""

    id: str
    placement: Placement
    """As planned, with the claims and times that were measured since."""
    phase: Phase
    revision: str = ""
    fingerprint: str = ""
    claims: Mapping[str, int] = field(default_factory=dict)
    seen: Mapping[str, int] = field(default_factory=dict)
    """By pool: a lower bound on its bytes that the last sample does not count as free."""
    measured: Measured = field(default_factory=Measured)
    bloated: bool = False
    """The instance holds far more memory than was planned."""
    pid: int | None = None
    address: str = ""
    """Where the first part of a split instance reaches this one."""
    phase_s: float = 0.0
    """Time in this phase."""
    arrived: int = 0
    """Requests taken since it started."""
    running: int = 0
    waiting: int = 0
    waiting_for: str = ""
    waited_s: float = 0.0
    """The longest wait among its waiting requests."""
    pause: Pause | None = None
    pool_wait_s: float = 0.0
    """Time in which a larger KV pool would have let another request run, since it started."""
    idle_s: float = 0.0
    drain_s: float = 0.0
    service_s: float = 0.0
    """How long its recent requests ran."""
    cache_s: float = 0.0
    """The prefill time that would be lost with its cached conversations."""
    activity: Activity = field(default_factory=Activity)


@dataclass(frozen=True, slots=True, kw_only=True)
class Ending:
    """An instance that ended without an order to stop, or a start that the node rejected."""

    instance: str
    model: str
    phase: Phase
    """The phase that the instance was in."""
    reason: str
    failure: Failure | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeReport:
    node: str
    boot: int
    """A later run of the same node has a higher number."""
    number: int
    epoch: int
    acknowledged: int
    """The number of the last order of `epoch` that this report reflects."""
    ram: Pool
    gpus: tuple[Pool, ...] = ()
    unified: bool = False
    cores: int = 1
    engines: Mapping[Engine, Capabilities]
    instances: tuple[InstanceReport, ...] = ()
    endings: tuple[Ending, ...] = ()
    """The most recent ones. Each is repeated in later reports."""
