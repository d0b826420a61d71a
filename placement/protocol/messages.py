"""What passes between a node and the controller, beside the machines' own messages."""

from dataclasses import dataclass

from placement.config.catalogue import Catalogue
from placement.protocol.orders import Order
from placement.protocol.questions import Answer, Question
from placement.scheduler.commands import Deny, Grant, PublishRoutes
from placement.scheduler.events import SchedulerEvent

POLL_S = 10.0
"""The longest that a node's call waits for mail."""

Address = tuple[str, int]
"""Where a node's runner takes other gateways' requests."""


@dataclass(frozen=True, slots=True)
class VersionedCatalogue:
    """The catalogue, numbered."""

    number: int
    catalogue: Catalogue
    previous: Catalogue | None = None
    """The one that it replaced, for `roost apply --undo`."""


@dataclass(frozen=True, slots=True)
class ResendRoutes:
    """Send this gateway these models' routes again."""

    models: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Peer:
    """Comes before the first route or order that names another node."""

    node: str
    address: Address | None
    """None once the node is lost: the streams that it had begun will never end."""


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
