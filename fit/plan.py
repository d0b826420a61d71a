"""What the planner answers: a plan, or a refusal with its figures."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from fit.launch import Launch

PARKS_SHARING_SETUP = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class Part:
    """An instance's share of one node. Claims are bytes by pool key."""

    node: str
    gpus: tuple[str, ...] = ()
    claims: Mapping[str, int]
    parked_claims: Mapping[str, int] | None = None
    """The most that it may hold while parked; None if it cannot park."""


class Tier(NamedTuple):
    """One way to park an instance."""

    claims: Mapping[str, int]
    wake_s: float
    park_s: float
    drops_weights: bool = False
    """Only the process stays, and a wake reads the weights from their files again."""

    @property
    def priced_park_s(self) -> float:
        """`park_s` as one eviction is charged. Its excess over a wake is one-time set-up, which
        several evictions share."""
        return min(self.park_s, self.wake_s + (self.park_s - self.wake_s) / PARKS_SHARING_SETUP)


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """Where and how one instance runs, and how long it takes to change state."""

    model: str
    launch: Launch
    parts: tuple[Part, ...]
    """The first part takes the requests. The parts' GPUs, in order, are the launch's devices."""
    offloaded: bool = False
    degraded: bool = False
    """Offloaded or short of its full context, for lack of room."""
    full_context: int = 0
    """The context that it would have with enough room."""
    start_s: float = 0.0
    wake_s: float = 0.0
    park_s: float = 0.0
    drops_weights: bool = False
    """Which tier `wake_s`, `park_s` and the part's `parked_claims` describe."""
    other_tier: Tier | None = None
    """The second tier, if the instance can park both with its weights and without."""

    @property
    def tiers(self) -> tuple[Tier, ...]:
        """Every way in which it can park."""
        claims = self.parts[0].parked_claims
        if claims is None or len(self.parts) > 1:
            return ()
        tier = Tier(claims, self.wake_s, self.park_s, self.drops_weights)
        return (tier, self.other_tier) if self.other_tier else (tier,)

    def parked_as(self, drops_weights: bool) -> "Placement":
        """This placement with its parking fields set to the given tier, if it has that tier."""
        if (tier := self.other_tier) is None or drops_weights == self.drops_weights:
            return self
        return replace(
            self,
            parts=(replace(self.parts[0], parked_claims=tier.claims),),
            wake_s=tier.wake_s,
            park_s=tier.park_s,
            drops_weights=drops_weights,
            other_tier=self.tiers[0],
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Victim:
    id: str
    model: str
    park: bool
    """Parked if true, else stopped."""
    drops_weights: bool = False
    """If parked, whether it is parked without its weights."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Cost:
    """Expected seconds of users' waiting, by cause."""

    fetch_s: float = 0.0
    drain_s: float = 0.0
    """The wait for victims to finish their requests and park."""
    load_s: float = 0.0
    slowdown_s: float = 0.0
    """Slower answers than the fastest device alone would give, over the expected demand."""
    context_s: float = 0.0
    """The risk that a prompt outgrows a shrunk context and needs a restart."""
    victims_s: float = 0.0
    """The victims' later reloads and lost prompt caches, and other wakes that a start delays."""

    @property
    def total_s(self) -> float:
        waiting_s = self.fetch_s + self.drain_s + self.load_s
        return waiting_s + self.slowdown_s + self.context_s + self.victims_s


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    placement: Placement
    victims: tuple[Victim, ...] = ()
    """Those that stop come first: a victim that parks may need the RAM that they free."""
    wakes: str | None = None
    """The parked instance to wake; None to start a new one."""
    running: bool = False
    """`placement` is an instance that is ready now, so there is nothing to do."""
    cost: Cost = Cost()
    runners_up: tuple["Plan", ...] = ()
    """Other plans that were priced, cheapest first."""

    @property
    def cost_s(self) -> float:
        return self.cost.total_s


RefusalKind = Literal["never", "blocked", "unknown"]
ShapeKind = Literal["whole", "split", "offload", "cpu", "across nodes", "wake"]
Hold = Literal["pinned", "priority", "protected", "replica", "no_eviction"]
"""Why a resident may not be evicted."""
Obstacle = Literal[
    "no_nodes",
    "excluded",
    "no_files",
    "no_engine",
    "no_gpu",
    "cpu_only_build",
    "gpu_only_build",
    "bad_launch",
    "prompt_too_long",
    "probe_failed",
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Shortfall:
    """One way to launch, with need and room in the memory that it is shortest of."""

    shape: ShapeKind
    pools: tuple[tuple[str, str], ...]
    """The (node, pool key) pairs whose room is added up."""
    context: int
    need_bytes: int
    room_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Suggestion:
    """One changed key of `models.yaml` with which the model would be placed."""

    key: str
    value: str | int | float


@dataclass(frozen=True, slots=True, kw_only=True)
class Refusal:
    """Why a model cannot be placed, with the figures that a person needs in order to act."""

    model: str
    kind: RefusalKind
    need_bytes: int
    room_bytes: int
    """The room with every allowed victim gone; for `never`, with every resident gone."""
    blockers: tuple[str, ...] = ()
    """Names of the models in the way."""
    transient: bool = False
    """Only protected residents are in the way, so waiting will end it."""
    foreign: bool = False
    """It would fit if other programs gave their memory back."""
    holds: tuple[Hold, ...] = ()
    """Why each of `blockers` may not be moved."""
    candidates: tuple[Shortfall, ...] = ()
    """The closest misses. The first gives `need_bytes` and `room_bytes`."""
    suggestion: Suggestion | None = None
    obstacle: Obstacle | None = None
    """Set when the cause is not a lack of room."""
    detail: str = ""
    """What the obstacle is about: engines, nodes, a limit, or an engine's own rule."""
