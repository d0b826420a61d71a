"""The scheduler's output: the commands that it asks its shell to perform."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fit.plan import Placement
from placement.protocol.orders import Order
from placement.scheduler.events import WaiterId


@dataclass(frozen=True, slots=True, kw_only=True)
class Route:
    """A ready instance. Its requests go to the node of its first part."""

    instance: str
    placement: Placement

    @property
    def node(self) -> str:
        return self.placement.parts[0].node


@dataclass(frozen=True, slots=True, kw_only=True)
class SendOrder:
    node: str
    order: Order


@dataclass(frozen=True, slots=True, kw_only=True)
class PublishRoutes:
    model: str
    routes: tuple[Route, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    waiter: WaiterId
    routes: tuple[Route, ...]
    """The routes whose context is large enough for the waiter. Never empty."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Denial:
    code: str
    message: str
    details: Mapping[str, Any] | None = None
    """More keys for the HTTP error, as JSON."""
    retry_after_s: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Deny:
    waiter: WaiterId
    denial: Denial


@dataclass(frozen=True, slots=True, kw_only=True)
class SetAlarm:
    """Step the scheduler with `AlarmRang` at this time. Earlier alarms need not be cancelled."""

    at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    """Something that the scheduler did or learned, in words, for the log and for status."""

    at: float
    model: str
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ForgetNode:
    """The node is lost, or has started again. Streams that it had begun will never end."""

    node: str


@dataclass(frozen=True, slots=True, kw_only=True)
class AskForNode:
    """One more node would serve this model. Repeated about every 5 s for as long as that holds."""

    model: str
    gpu: bool
    need_bytes: int
    """The least memory that the model needs: on GPUs if `gpu`, else in RAM."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ReleaseNode:
    """The node has long been empty. It stays in use until `NodeLeft`, so a shell may decline."""

    node: str


SchedulerCommand = (
    SendOrder
    | PublishRoutes
    | Grant
    | Deny
    | SetAlarm
    | Decision
    | ForgetNode
    | AskForNode
    | ReleaseNode
)
