"""What the planner is asked for, and under which rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fit.launch import Engine, Launch, Measured
from fit.shape import ModelShape
from fit.units import GiB, MiB

Device = Literal["auto", "gpu", "cpu", "any"]
Offload = Literal["auto", "eager", "never"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelRules:
    """The keys of a catalogue entry that the planner reads. None leaves the choice to it.

    `ModelSpec.rules` fills each field from the key of the same name, so a new key needs only a
    field here and one in `ModelSpec`, with the same default.
    """

    engine: Engine | None = None
    context_min: int | None = None
    context_max: int | None = None
    slots: int = 4
    kv_type: str = "f16"
    flash_attn: bool = True
    ubatch: int | None = None
    repack: bool | None = None
    prompt_cache_bytes: int | None = None
    device: Device = "auto"
    offload: Offload = "auto"
    min_gpu_share: float = 0.25
    gpu_layers: int | None = None
    cpu_moe: int | None = None
    gpus: tuple[int | str, ...] = ()
    """The indices or UUIDs of the GPUs of one node that it must use, all of them."""
    priority: int = 0
    pinned: bool = False

    @property
    def fixes_layers(self) -> bool:
        """The user says what stays in RAM, so the planner offloads nothing more and no less."""
        return self.gpu_layers is not None or self.cpu_moe is not None


@dataclass(frozen=True, slots=True, kw_only=True)
class FitRequest:
    """A request for one more ready instance of a model: a new one, or a parked one woken."""

    model: str
    shapes: Mapping[Engine, ModelShape]
    """The engines that can read the model's files, and the model as each would see it."""
    rules: ModelRules = ModelRules()
    min_context: int = 0
    """The tokens that the waiting prompt needs. It raises the least context."""
    min_gpus: int = 1
    """The fewest GPUs of one node to use. Above 1 the model is split even if it fits on fewer."""
    may_evict: bool = True
    replaces: str | None = None
    """An instance of this model to stop for the new one, whatever its pin or priority."""
    waiters: int = 1
    crowded: bool = False
    """Models are evicting each other, so one that fits on one GPU must not be split over several.
    """
    to_park: bool = False
    """The instance is started only to be parked, so it may park even with a larger KV pool."""
    others_bytes: int | None = None
    """Roughly the memory that the other models that are not ready would take; None if unknown."""
    pool_is_short: bool = False
    """Its requests have lately waited for room in the KV pool."""
    runners_up: int = 3
    """How many other plans to price in full, to show why they lost."""
    requests_per_s: float = 0.0
    nodes: frozenset[str] | None = None
    """The nodes that can get the model's files; None for all."""
    on_disk: frozenset[str] | None = None
    """The nodes that have them already; None for all."""
    measured: Mapping[Launch, Measured] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class FitPolicy:
    gpu_headroom_bytes: int = 512 * MiB
    ram_headroom_bytes: int = 1 * GiB
    parking: bool = True
    split_across_nodes: bool = False
    """The engines' traffic between nodes is unauthenticated, so this needs a trusted network."""
    horizon_s: float = 300.0
    """How far ahead demand is counted when a slowdown or a victim is priced."""
