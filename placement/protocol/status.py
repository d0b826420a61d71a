"""The status of a cluster: the JSON of `GET /roost/status`, with a type for each of its objects.

These are TypedDicts, so the same value passes through Ray, HTTP and `json` with no conversion, and
mypy checks every key. The keys are public. Sizes are in bytes.
"""

from typing import Literal, TypedDict


class PoolStatus(TypedDict):
    """One GPU's memory, or a node's RAM. `free`, `foreign` and `room` are None if unknown."""

    key: str
    index: int | None
    name: str
    total: int
    free: int | None
    limit: int | None
    """The cap that --ram sets."""
    claimed: int
    foreign: int | None
    """Held by other programs."""
    room: int | None


class NodeStatus(TypedDict):
    name: str
    address: str | None
    labels: dict[str, str]
    gpus_held_back: str | None
    """Why the runner does not have all of the node's GPUs."""
    outdated: bool
    """Roost has been installed again on the node since it started there."""
    boot: str
    """Changes each time that the node's runner starts."""
    drain: Literal["draining", "drained"] | None
    unmovable: dict[str, str]
    """During a drain, the models that no other node can take, each with the reason."""
    cores: int
    unified: bool
    ram: PoolStatus
    gpus: list[PoolStatus]
    engines: dict[str, str]
    """The build of each engine."""


class InstanceStatus(TypedDict):
    id: str
    model: str
    node: str
    state: str
    phase: str
    """Finer than `state`: a value of `reports.Phase`."""
    phase_s: float
    pid: int | None
    engine: str
    build: str | None
    sha256: str | None
    context: int
    pool: int
    """The tokens of the KV pool."""
    slots: int
    offloaded: bool
    degraded: bool
    claims: dict[str, int]
    """By the key of each pool."""
    expected_start_s: float
    requests: int
    running: int
    waiting: int
    waiting_for: str | None
    waited_s: float
    pause: str | None
    idle_s: float
    stage: str
    done_tokens: int | None
    total_tokens: int | None


class QueueStatus(TypedDict):
    """The requests that wait for one model to get an instance."""

    model: str
    requests: int
    waited_s: float
    waiting_for: str | None


class ModelStatus(TypedDict):
    name: str
    task: str | None
    state: str
    pinned: bool
    priority: int
    requests_per_minute: float
    problem: str | None
    warning: str | None


class RecentDecision(TypedDict):
    age_s: float
    model: str
    message: str


class LostNode(TypedDict):
    name: str
    lost_s: float


class ClusterStatus(TypedDict):
    nodes: list[NodeStatus]
    instances: list[InstanceStatus]
    queue: list[QueueStatus]
    """In the order in which the scheduler serves it."""
    models: list[ModelStatus]
    decisions: list[RecentDecision]
    """Newest first."""
    lost_nodes: list[LostNode]
    protocol: int
    """The `PROTOCOL` of the running release. Releases before the first such number omit it."""
