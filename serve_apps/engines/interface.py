"""What the runner needs from an engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fit.plan import Part, Placement
from placement.config.catalogue import ModelSpec
from placement.errors import RoostError
from placement.models.store.records import ModelFiles
from placement.protocol.failures import Failure

Scales = tuple[float, ...]
"""How strongly each of an instance's LoRA adapters is applied."""


class EngineFailed(RoostError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Unsupported(RoostError):
    """The engine lacks what a request asks for. The message names it."""


class Outdated(Exception):
    """The request is for an entry that the catalogue gained after this instance had started."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Wiring:
    """How one part of a split instance reaches the others."""

    rank: int
    """Its place among the placement's parts."""
    host: str
    """This node's address on the trusted network."""
    first_host: str
    peers: tuple[str, ...] = ()
    """For the first part: the later parts' addresses, in order."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PartOrder:
    """Enough for a part that reads no files."""

    instance: str
    spec: ModelSpec
    placement: Placement
    wiring: Wiring | None = None
    """None unless the instance is split across nodes."""

    @property
    def rank(self) -> int:
        return self.wiring.rank if self.wiring else 0

    @property
    def part(self) -> Part:
        return self.placement.parts[self.rank]


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineOrder(PartOrder):
    files: ModelFiles


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """What a busy engine is doing."""

    counter: float
    """Changes whenever it gets work done, prefill included."""
    stage: str = ""
    done_tokens: int | None = None
    total_tokens: int | None = None
    decoded_tokens: tuple[int, ...] = ()
    """By each request that it works on. Needed only of an engine with a shared pool."""
    tokens_per_s: float = 0.0
    """Of the fastest of them."""
    pool_is_short: bool = False
    """It keeps requests waiting by itself, for room in its KV pool."""


class EngineProcess(ABC):
    """One instance: a guarded process group that speaks OpenAI's HTTP on a private unix socket.

    Replies name the model as the catalogue does, whatever the request's `model` holds.
    """

    pid: int
    """The engine's own process, which leads its process group."""
    socket: Path
    port = 0
    """The port on loopback where it listens instead, if it cannot use a socket."""
    shared_pool: bool
    """Requests that together overflow the context fail each other, so the runner budgets them."""
    concurrency: int
    """How many requests it may be given at once."""
    address = ""
    """For a later part of a split instance: where the first part reaches it."""
    measurable = True
    """Once loaded, it holds all the GPU memory that it will take."""
    takes_turns = False
    """It is being stopped and continued, so that other engines get the cores too."""
    continues_answers = False
    """Given an answer's beginning, it streams the rest."""
    state_format: str | None = None
    """All but the model's files that a saved conversation depends on; None if it saves none."""

    @abstractmethod
    async def loaded(self) -> None:
        """Return the moment that it can answer. Raises `EngineFailed`."""

    @abstractmethod
    async def exited(self) -> Failure:
        """Return, with the likely cause, once the whole process group is gone."""

    @abstractmethod
    def kill(self) -> None:
        """End the process group at once, even if it is frozen. Safe to repeat."""

    @abstractmethod
    async def park(self) -> None:
        """Give back what memory it can. Called only when idle. Raises `EngineFailed`."""

    async def drop_weights(self) -> None:
        """Like `park`, in the tier from which `wake` reads the weights again."""
        await self.park()

    @abstractmethod
    async def wake(self) -> None:
        """Raises `EngineFailed`."""

    async def used_slots(self, least_tokens: int) -> dict[int, int]:
        """The slots that have had requests and hold this many tokens, with about their bytes."""
        return {}

    def scales_in(self, slot: int) -> Scales:
        """Those that the conversation in one of the `used_slots` was computed with."""
        return ()

    async def set_scales(self, slot: int, scales: Scales) -> bool:
        """Have the conversation that is next restored to a slot count as computed with these."""
        return not scales

    def applying(self, route: str, request: Mapping[str, Any]) -> AbstractAsyncContextManager[None]:
        """Held while a request is sent and until its reply begins, so that it gets its adapters."""
        return nullcontext()

    async def save(self, slot: int, descriptor: int, timeout_s: float) -> bool:
        """Write a slot's conversation to a file that this process has open."""
        return False

    async def restore(self, slot: int, descriptor: int, timeout_s: float) -> bool:
        return False

    @abstractmethod
    async def progress(self) -> Progress | None:
        """None if the engine does not say within a second."""

    @abstractmethod
    async def count_tokens(self, route: str, body: bytes) -> int | None:
        """The tokens in a request's prompt; None if the engine cannot tell."""

    @abstractmethod
    def adapt(self, route: str, request: dict[str, Any]) -> dict[str, Any] | None:
        """The request as this engine needs it, or None to pass it on as it came.

        Runs for every request. Raises `Unsupported` or `Outdated`.
        """
