"""What the scheduler tells a node. Orders are numbered, so that repeating one changes nothing."""

from dataclasses import dataclass

from fit.launch import Engine
from fit.plan import Placement, Victim


@dataclass(frozen=True, slots=True, kw_only=True)
class Probe:
    """Report now, and for the next few seconds also whenever an instance goes idle."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Inspect:
    """Read a model's headers, having first fetched its files if `fetch_for` names an engine."""

    model: str
    fetch_for: Engine | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Prefetch:
    """Read a model's files into the page cache, since it is next to start or wake there."""

    placement: Placement


@dataclass(frozen=True, slots=True, kw_only=True)
class Start:
    """Evict the victims, then start the instance as soon as its room is there."""

    instance: str
    placement: Placement
    victims: tuple[Victim, ...] = ()
    revision: str = ""
    """The digest of the model's settings, from `revision_of`."""
    fingerprint: str = ""
    """Identifies the files that the plan was made for."""
    priority: int = 0
    pinned: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Wake:
    instance: str
    victims: tuple[Victim, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Evict:
    victims: tuple[Victim, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Withdraw:
    """Cancel a start or wake that still waits for room. Its draining victims serve again."""

    instance: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Proceed:
    """Let the first part of a split instance start: its other parts can be reached."""

    instance: str
    peers: tuple[str, ...] = ()
    """The other parts' addresses, in order."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Halt:
    """Stop one part of a split instance at once, because another part is gone."""

    instance: str


Action = Probe | Inspect | Prefetch | Start | Wake | Evict | Withdraw | Proceed | Halt


@dataclass(frozen=True, slots=True, kw_only=True)
class Order:
    boot: int
    """The `NodeReport.boot` of the node's run that this order is for."""
    epoch: int
    """The run of the scheduler that gave it. A later run has a higher epoch."""
    number: int
    """Counts from 1 for each node, boot and epoch."""
    action: Action
