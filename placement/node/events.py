"""What happens to a node. A `sample` is taken after the event and before the next one."""

from dataclasses import dataclass

from placement.config.catalogue import Catalogue
from placement.probes.sample import Sample
from placement.protocol.failures import Failure
from placement.protocol.orders import Order
from placement.protocol.reports import Pause


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeTicked:
    sample: Sample


@dataclass(frozen=True, slots=True, kw_only=True)
class ReportAsked:
    pass


@dataclass(frozen=True, slots=True, kw_only=True)
class CatalogueReceived:
    catalogue: Catalogue


@dataclass(frozen=True, slots=True, kw_only=True)
class OrderReceived:
    order: Order
    sample: Sample
    objection: str | None = None
    """Why a start must be turned down before it evicts anything, such as changed files."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineSpawned:
    instance: str
    pid: int
    concurrency: int
    shared_pool: bool
    saves: bool = False
    """Its conversations outlive a planned stop."""
    sha256: str | None = None
    address: str = ""
    """For a later part of a split instance: where the first part reaches it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineReadied:
    """It has loaded or woken."""

    instance: str
    sample: Sample
    measurable: bool = True
    """It holds all the GPU memory that it will take."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineParked:
    instance: str
    sample: Sample


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineFaulted:
    """A load, park or wake went wrong. The process may still be there."""

    instance: str
    failure: Failure


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineExited:
    """Its whole process group is gone, or never came to be."""

    instance: str
    failure: Failure
    sample: Sample


@dataclass(frozen=True, slots=True, kw_only=True)
class FilesChanged:
    """The files that it was started from are no longer those that a new instance would read."""

    instance: str
    overwritten: bool
    """In place, so its weights are spoiled. Otherwise it can still finish its requests."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineProgressed:
    instance: str
    stage: str = ""
    done_tokens: int | None = None
    total_tokens: int | None = None
    decoded_tokens: tuple[int, ...] | None = None
    """By each request that it works on, in any order; None if it was not asked."""
    tokens_per_s: float = 0.0
    """Of the fastest request."""
    pool_is_short: bool = False
    """It keeps requests waiting by itself, for room in its KV pool."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EnginePauseChanged:
    instance: str
    pause: Pause | None


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestArrived:
    instance: str
    request: int
    prompt_tokens: int = 0
    """An upper bound."""
    output_tokens: int | None = 0
    """The most that it may generate; None if only the context limits it."""
    resumable: bool = False
    sequences: int = 1
    """The prompts and choices that it has in the pool at once."""
    key: str = ""
    """The name of the key that it came with."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PromptCounted:
    instance: str
    request: int
    prompt_tokens: int | None
    """None if the engine cannot tell."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestSetAside:
    """Its engine has dropped it, and it waits to be admitted again."""

    instance: str
    request: int
    overflowed: bool = False
    """The pool filled before anything could be set aside."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestEnded:
    """It finished, failed or lost its client, whether running or waiting."""

    instance: str
    request: int
    prefill_s: float = 0.0


NodeEvent = (
    NodeTicked
    | ReportAsked
    | CatalogueReceived
    | OrderReceived
    | EngineSpawned
    | EngineReadied
    | EngineParked
    | EngineFaulted
    | EngineExited
    | FilesChanged
    | EngineProgressed
    | EnginePauseChanged
    | RequestArrived
    | PromptCounted
    | RequestSetAside
    | RequestEnded
)
