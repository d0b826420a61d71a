"""What a node's machine asks its shell to do."""

from dataclasses import dataclass
from typing import Literal

from fit.plan import Placement
from placement.protocol.orders import Inspect, Prefetch
from placement.protocol.reports import NodeReport


@dataclass(frozen=True, slots=True, kw_only=True)
class SendReport:
    report: NodeReport


@dataclass(frozen=True, slots=True, kw_only=True)
class TickSoon:
    """Tick once more after `delay_s`, ahead of the steady beat."""

    delay_s: float


@dataclass(frozen=True, slots=True, kw_only=True)
class StartEngine:
    instance: str
    placement: Placement
    peers: tuple[str, ...] = ()
    """For the first part of a split instance: the other parts' addresses, in order."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ParkEngine:
    instance: str
    drops_weights: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class WakeEngine:
    instance: str


@dataclass(frozen=True, slots=True, kw_only=True)
class KillEngine:
    instance: str
    save: bool = False
    """It is sound and idle, so its conversations are to be saved first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Admit:
    request: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Redirect:
    """Not here: route it again. The request has ended on this node."""

    request: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Refuse:
    """The instance's queue is full, or has stood still. The request has ended on this node."""

    request: int
    code: Literal["queue_full", "queue_timeout"]
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class SetAside:
    """Take a running request from its engine, to go on when it is admitted again."""

    instance: str
    request: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Abort:
    """End a running request with an error."""

    request: int
    code: str
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class CountPrompt:
    """Replace the upper bound on a prompt's tokens, which is holding a request back."""

    instance: str
    request: int


RequestCommand = Admit | Redirect | Refuse | SetAside | Abort | CountPrompt
EngineCommand = Prefetch | StartEngine | ParkEngine | WakeEngine | KillEngine
NodeCommand = SendReport | TickSoon | Inspect | EngineCommand | RequestCommand
