"""The node machine's output: the commands that it asks its shell to perform."""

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
    """Send one extra tick after `delay_s`, besides the regular ones."""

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
    """Save the engine's conversations first. Set only if it is healthy and idle."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Admit:
    request: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Redirect:
    """The instance cannot take this request, so the gateway must route it again."""

    request: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Refuse:
    """Fail a request with an error, because the instance's queue is full or has stopped moving."""

    request: int
    code: Literal["queue_full", "queue_timeout"]
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class SetAside:
    """Take a running request out of its engine. It resumes when it is admitted again."""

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
    """Count a prompt's tokens exactly, because its upper bound is keeping a request waiting."""

    instance: str
    request: int


RequestCommand = Admit | Redirect | Refuse | SetAside | Abort | CountPrompt
EngineCommand = Prefetch | StartEngine | ParkEngine | WakeEngine | KillEngine
NodeCommand = SendReport | TickSoon | Inspect | EngineCommand | RequestCommand
