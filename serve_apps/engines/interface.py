"""The contract between the runner and an engine: orders, the running process, and its errors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fit.plan import Part, Placement
from placement.config.catalogue import ModelSpec
from placement.errors import RoostError
from placement.models.records import ModelFiles
from placement.protocol.failures import Cause, Failure

Scales = tuple[float, ...]
"""How strongly each of an instance's LoRA adapters is applied."""


class EngineFailed(RoostError):
    """An engine could not start, or has died."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure

    @classmethod
    def because(cls, cause: Cause, message: str, advice: str = "") -> "EngineFailed":
        return cls(Failure(cause=cause, message=message, advice=advice))


class Unsupported(RoostError):
    """A request asks for a feature that the engine lacks. The message names the feature."""


class Outdated(Exception):
    """A request names a LoRA variant that was added after this instance started."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Wiring:
    """How one part of a split instance reaches the others."""

    rank: int
    """This part's index in `Placement.parts`."""
    host: str
    """This node's address on the trusted network."""
    first_host: str
    peers: tuple[str, ...] = ()
    """For the first part: the later parts' addresses, in order."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PartOrder:
    """An order to start one node's part of an instance, where that part reads no model files."""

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
    """An order to start an engine that loads the model from local files."""

    files: ModelFiles


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """What a busy engine is doing."""

    counter: float
    """Changes whenever the engine gets work done, prefill included. A constant value is a stall."""
    stage: str = ""
    done_tokens: int | None = None
    decoded_tokens: tuple[int, ...] = ()
    """Tokens generated so far by each running request. Needed only with a shared KV pool."""
    tokens_per_s: float = 0.0
    """The decoding speed of the fastest running request."""
    pool_is_short: bool = False
    """The engine is itself queueing requests until its KV pool has room."""


class EngineProcess(ABC):
    """One instance: a guarded process group that speaks OpenAI's HTTP on a private unix socket.

    Replies name the model as the catalogue does, whatever the request's `model` holds.
    """

    pid: int
    """The engine's own process, which leads its process group."""
    socket: Path
    port = 0
    """A loopback port to use instead of `socket`, for a server that cannot use a unix socket."""
    shared_pool: bool
    """Requests that together overflow the context fail each other, so the runner budgets them."""
    concurrency: int
    """How many requests the runner may send to the engine at once."""
    address = ""
    """For a later part of a split instance: where the first part reaches it."""
    measurable = True
    """The loaded engine already holds its peak GPU memory, so a sample gives its footprint."""
    shares_cores = False
    """The engine is being paused and resumed by core sharing, so it runs slower than usual."""
    continues_answers = False
    """The engine can continue a partly generated answer, so its streams can be interrupted."""
    state_format: str | None = None
    """The settings that a saved conversation is valid for. None if the engine cannot save one."""

    @abstractmethod
    async def loaded(self) -> None:
        """Wait until the engine can answer requests. Raises `EngineFailed`."""

    @abstractmethod
    async def exited(self) -> Failure:
        """Wait until the whole process group is gone, and return the likely cause."""

    @abstractmethod
    def kill(self) -> None:
        """End the process group at once, even if it is frozen. Safe to repeat."""

    @abstractmethod
    async def park(self) -> None:
        """Free as much memory as possible. Called only when idle. Raises `EngineFailed`."""

    async def drop_weights(self) -> None:
        """Park without keeping the weights in RAM; `wake` then reads them from their files."""
        await self.park()

    @abstractmethod
    async def wake(self) -> None:
        """Undo `park` or `drop_weights`. Raises `EngineFailed`."""

    async def used_slots(self, least_tokens: int) -> dict[int, int]:
        """Map each used slot that holds at least `least_tokens` to its estimated KV bytes."""
        return {}

    def scales_in(self, slot: int) -> Scales:
        """The LoRA scales of the conversation in a slot that `used_slots` returned."""
        return ()

    async def set_scales(self, slot: int, scales: Scales) -> bool:
        """Set a slot's LoRA scales before a conversation is restored to it. True on success."""
        return not scales

    def applying(self, route: str, request: Mapping[str, Any]) -> AbstractAsyncContextManager[None]:
        """A context that keeps the request's LoRA scales in force until its reply begins."""
        return nullcontext()

    async def save(self, slot: int, descriptor: int, timeout_s: float) -> bool:
        """Write a slot's conversation to a file that this process has open."""
        return False

    async def restore(self, slot: int, descriptor: int, timeout_s: float) -> bool:
        return False

    async def progress(self) -> Progress | None:
        """What the engine is doing, or None if it does not answer within a second."""
        return None

    async def count_tokens(self, route: str, body: bytes) -> int | None:
        """The tokens in a request's prompt; None if the engine cannot tell."""
        return None

    @abstractmethod
    def adapt(self, route: str, request: dict[str, Any]) -> dict[str, Any] | None:
        """Rewrite a request for this engine, or return None if it can be sent unchanged.

        This runs for every request, so keep it cheap. Raises `Unsupported` or `Outdated`.
        """
