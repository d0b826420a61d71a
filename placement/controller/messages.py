"""The messages to and from the controller, other than the state machines' own."""

from dataclasses import dataclass

from placement.config.catalogue import Catalogue
from placement.protocol.orders import Order
from placement.protocol.questions import Answer, Question
from placement.scheduler.commands import AskForNode, Deny, Grant, PublishRoutes
from placement.scheduler.events import SchedulerEvent

POLL_S = 10.0
"""The longest that a node's call to the controller waits for messages."""

Address = tuple[str, int]
"""The host and port of a node's peer server, which takes other gateways' requests."""


@dataclass(frozen=True, slots=True)
class VersionedCatalogue:
    number: int
    catalogue: Catalogue
    previous: Catalogue | None = None
    """The one that it replaced, for `roost apply --undo`."""


@dataclass(frozen=True, slots=True)
class ResendRoutes:
    """A gateway asks for these models' routes again."""

    models: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Peer:
    """Another node's address. It is sent before the first route or order that names that node."""

    node: str
    address: Address | None
    """None once the node is lost. Requests in flight there must then be failed, or they hang."""


@dataclass(frozen=True, slots=True)
class DrainState:
    drained: bool = False
    leave: bool = False
    """The node is empty, and its runner is to finish its gateway's requests and exit."""


@dataclass(frozen=True, slots=True)
class Loading:
    """A model that the gateway's requests wait for has been starting or waking for this long."""

    model: str
    for_s: float


@dataclass(frozen=True, slots=True)
class ConsoleLine:
    """A line for the console of `roost serve`."""

    line: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ScalingRequest:
    """What the controller tells the reconciler in each round."""

    in_service: frozenset[str]
    asks: tuple[AskForNode, ...]
    empty: tuple[str, ...]
    """Nodes that have been empty long enough to be released."""
    refused: bool
    """A model was refused since the last round. A released node might have served it."""
    residents: tuple[str, ...]
    """A line for `serve status` about each instance that is ready or parked."""


ToController = SchedulerEvent | ResendRoutes | Answer | ConsoleLine
ToNode = (
    Order
    | Grant
    | Deny
    | PublishRoutes
    | Loading
    | VersionedCatalogue
    | Peer
    | DrainState
    | Question
)
