"""The cluster at one moment, as the planner sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from fit.launch import Engine
from fit.plan import Placement

RAM: Final = "ram"
"""The key of a node's host RAM. A GPU's key is its UUID."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Pool:
    """One GPU's memory, or host RAM."""

    key: str
    total_bytes: int
    free_bytes: int | None
    """None when the probe failed. Nothing is placed in such a pool."""
    limit_bytes: int | None = None
    """A cap on the sum of the engines' claims, as set by `--ram`."""
    index: int | None = None
    name: str = ""
    bandwidth_bytes_s: float | None = None
    flops: float | None = None
    """Set only by a hardware file. `fit.cards.card_of` fills in missing speed figures."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CpuSpeed:
    """A measured CPU speed, as tokens a second on all cores times the model's `active_bytes`."""

    tiled: bool
    """As in `ModelShape`."""
    repack: bool
    ubatch: int
    prefill_bytes_s: float
    decode_bytes_s: float


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuSpeed:
    """A measured speed, which applies to every card of this name."""

    name: str
    prefill_bytes_s: float
    decode_bytes_s: float
    excess_bytes: int
    """What a launch takes on each card beyond its estimate, mostly for a larger CUDA context."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Speeds:
    """What `roost selftest` measured of one build on one kind of machine."""

    cpu: tuple[CpuSpeed, ...] = ()
    gpus: tuple[GpuSpeed, ...] = ()
    cpu_start_s: float | None = None
    gpu_start_s: float | None = None
    """The part of a start that does not grow with the weights."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """What one engine's build on one node can do."""

    build: str = ""
    cpu: bool = True
    gpu: bool = False
    layer_offload: bool = False
    expert_offload: bool = False
    multi_gpu: bool = False
    multi_node: bool = False
    parks_on_cpu: bool = False
    parks_on_gpu: bool = False
    larger_pool: bool = False
    """The KV pool may be larger than the context, with each request still held to the context."""
    speeds: Speeds | None = None
    speeds_key: str = ""
    """Names the build and the machine to which `speeds` belong."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Resident:
    """An instance's share of one node. A split across nodes appears on each, under one id."""

    id: str
    placement: Placement
    claims: Mapping[str, int]
    """Bytes that it may hold now, by pool key."""
    seen: Mapping[str, int] = field(default_factory=dict)
    """A lower bound on what it held in the sample that gave the pools' free bytes."""
    parked: bool = False
    priority: int = 0
    pinned: bool = False
    protected: bool = False
    """It may not be evicted yet: it is loading, leased, in its time slice or promised to a plan."""
    protected_s: float = 5.0
    """How long its protection is expected to last."""
    drain_s: float = 0.0
    """Expected time to finish its requests; 0 when idle."""
    idle_s: float = 0.0
    requests_per_s: float = 0.0
    cache_s: float = 0.0
    """Time to rebuild the prompt cache that stopping it would throw away."""


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeView:
    name: str
    ram: Pool
    gpus: tuple[Pool, ...] = ()
    unified: bool = False
    """The GPU in `gpus` has no memory of its own: whatever it holds is claimed from `ram`."""
    cores: int = 1
    disk_bytes_s: float | None = None
    """How fast model files are read; None if unknown. Only the simulator uses it."""
    engines: Mapping[Engine, Capabilities]
    residents: tuple[Resident, ...] = ()
    starting_s: Mapping[str, float] = field(default_factory=dict)
    """By GPU key: the time until the start under way there ends. A new start waits for it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    nodes: tuple[NodeView, ...]
