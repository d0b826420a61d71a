"""What passes between a node and the controller, beside the machines' own messages."""

from dataclasses import dataclass

from placement.catalogue import Catalogue
from placement.orders import Order
from placement.scheduler.commands import Deny, Grant, PublishRoutes
from placement.scheduler.events import SchedulerEvent

POLL_S = 10.0
"""The longest that a node's call waits for mail."""


@dataclass(frozen=True, slots=True)
class Edition:
    """The catalogue, numbered. Nodes keep it, so that a restarted controller gets it back."""

    number: int
    catalogue: Catalogue


@dataclass(frozen=True, slots=True)
class Follow:
    """Send this gateway every change to these models' routes."""

    models: tuple[str, ...]


ToController = SchedulerEvent | Follow
ToNode = Order | Grant | Deny | PublishRoutes | Edition
