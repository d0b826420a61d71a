"""What the planner answers: a plan, or a refusal with its figures."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from fit.launch import Launch


@dataclass(frozen=True, slots=True, kw_only=True)
class Part:
    """An instance's share of one node. Claims are bytes by pool key."""

    node: str
    gpus: tuple[str, ...] = ()
    claims: Mapping[str, int]
    parked_claims: Mapping[str, int] | None = None
    """The most that it may hold while parked; None if it cannot park."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """Where and how one instance runs, and how long it takes to change state."""

    model: str
    launch: Launch
    parts: tuple[Part, ...]
    """The first takes the requests. The parts' GPUs, in order, are the launch's devices."""
    offloaded: bool = False
    degraded: bool = False
    """Offloaded or short of its full context, for lack of room."""
    start_s: float = 0.0
    wake_s: float = 0.0
    park_s: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Victim:
    id: str
    model: str
    park: bool
    """Parked if true, else stopped."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    placement: Placement
    victims: tuple[Victim, ...] = ()
    wakes: str | None = None
    """The parked instance to wake; None to start a new one."""
    cost_s: float = 0.0
    """Expected seconds of users' waiting."""


RefusalKind = Literal["never", "blocked", "unknown"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Refusal:
    """Why a model cannot be placed, with the figures that a person needs in order to act."""

    model: str
    kind: RefusalKind
    need_bytes: int
    room_bytes: int
    blockers: tuple[str, ...] = ()
    """Names of the models in the way."""
    transient: bool = False
    """Only protected residents are in the way, so waiting will end it."""
