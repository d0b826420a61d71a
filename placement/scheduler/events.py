"""The scheduler's input: the events that its shell passes to `Scheduler.step`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from placement.config.catalogue import Catalogue
from placement.models.records import Inspection
from placement.protocol.reports import NodeReport

WaiterId = tuple[str, int]
"""The gateway's name, and that gateway's number for the request."""


@dataclass(frozen=True, slots=True)
class Ticked:
    """Sent once a second. It drives timeouts and all background work."""


@dataclass(frozen=True, slots=True)
class AlarmRang:
    """The time of a `SetAlarm` has come."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CatalogueChanged:
    catalogue: Catalogue


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeReported:
    report: NodeReport


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeLeft:
    node: str


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeDescribed:
    """A node's address, labels and other fixed facts. It precedes the node's first report."""

    node: str
    address: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    has_gpus: bool = False
    gpus_held_back: str | None = None
    """Which of the node's GPUs Roost does not use, and why."""
    outdated: bool = False
    """Roost has been installed there again since the runner started."""


class Drain(StrEnum):
    GENTLE = "gentle"
    """A model that no other node can take goes on serving."""
    FORCED = "forced"
    RESTART = "restart"
    """Like `FORCED`, but the node is about to return, so requests that need it wait."""


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetChanged:
    drains: Mapping[str, Drain]
    """By node name. It may include nodes that are not connected."""
    node_awaited: bool = False
    """A node is expected to join soon, and may have the files or the room that a model lacks."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInspected:
    node: str
    model: str
    revision: str
    result: Inspection | str
    """The model as that node sees it, or why the node cannot get it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WaiterArrived:
    """A request has no route. It is answered once, by `Grant` or `Deny`."""

    waiter: WaiterId
    model: str
    min_context: int = 0
    may_evict: bool = True
    waited_s: float = 0.0
    """Time that the same request has already spent waiting for a placement."""
    missed: str | None = None
    """The instance that just rejected this request, or that could not be reached."""
    will_call: bool = True
    """False for an explicit load, where no request will follow the grant."""
    key: str = ""
    """The name of the key that the request came with."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WaiterLeft:
    waiter: WaiterId
    model: str


@dataclass(frozen=True, slots=True, kw_only=True)
class UnloadAsked:
    model: str
    instance: str | None = None
    """None unloads all of the model's instances."""


@dataclass(frozen=True, slots=True, kw_only=True)
class KeepAliveAsked:
    """A client wants the model's present instances unloaded after this long idle."""

    model: str
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class InspectionAsked:
    """Someone wants a plan for the model without loading it, so a node should read its files."""

    model: str


SchedulerEvent = (
    Ticked
    | AlarmRang
    | CatalogueChanged
    | NodeReported
    | NodeLeft
    | NodeDescribed
    | FleetChanged
    | ModelInspected
    | WaiterArrived
    | WaiterLeft
    | UnloadAsked
    | KeepAliveAsked
    | InspectionAsked
)
