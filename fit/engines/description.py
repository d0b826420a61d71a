"""The interface through which the planner, the scheduler and the store ask about an engine."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from math import inf
from typing import Literal

from fit.launch import Footprint, Frame, Launch, Step
from fit.shape import ModelShape
from fit.snapshot import Capabilities
from fit.units import MiB, Transfer

FileFormat = Literal["gguf", "safetensors", "any"]
KEPT_TENSOR_BYTES = 256 * MiB
"""What each GPU moves to RAM even when its weights are dropped: tensors that no file holds."""


class Description(ABC):
    file_format: FileFormat
    kv_types: Collection[str]
    eight_bit_kv_type: str
    capabilities: Capabilities
    """The capabilities of a full GPU build, which hypothetical hardware is assumed to have."""
    cpu_start: Transfer
    gpu_start: Transfer
    """The time from the start order to ready, by the size of weights already on the node's disk."""
    pin = Transfer(0.0, inf)
    """The extra time that an instance's first park on a GPU takes, to pin its RAM."""
    drop: Transfer | None = None
    reload: Transfer | None = None
    """Parking on a GPU without the weights, and waking from that. None if the engine cannot."""
    shared_pool = False
    """Running requests share one KV pool, and all of them fail if together they overflow it."""
    prompt_cache = False
    repacks = False
    applies_loras = False
    mixes_loras = False
    """One request may have several adapters, each with a scale."""
    tensor_parallel = False
    ranks = False
    """How a split across nodes works. If true, each node reads the files and runs the whole engine
    on the same number of GPUs, and they connect while loading. If false, the later nodes only lend
    their devices: they listen first, and the first node sends them the weights."""

    @abstractmethod
    def footprint(self, shape: ModelShape, launch: Launch) -> Footprint:
        """The peak of a launch that has no `problem`. It never falls as the context grows."""

    @abstractmethod
    def problem(self, shape: ModelShape, launch: Launch) -> str | None:
        """Why the engine would refuse these settings for this model; None if it takes them."""

    @abstractmethod
    def all_layers(self, shape: ModelShape) -> int:
        """The sum of `gpu_layers` when none is left on the CPU."""

    def adjusted(self, shape: ModelShape, launch: Launch) -> Launch:
        """The launch without the settings that the engine would ignore or run badly."""
        return launch

    def offload_steps(
        self, shape: ModelShape, context: int, frame: Frame, least_share: float, experts: bool
    ) -> list[Step]:
        """Launches with more and more weights in RAM, down to a `gpu_share` of `least_share`."""
        return []

    def gpu_share(self, shape: ModelShape, launch: Launch) -> float:
        """The share of the weights that is on GPUs, as `min_gpu_share` counts it."""
        return 1.0

    def later_host_bytes(self, launch: Launch, first_host_bytes: int) -> int:
        """The RAM that each node after the first needs in a split, beside its devices' share."""
        return first_host_bytes

    def parked_host_bytes(self, footprint: Footprint, host_bytes: int) -> int:
        """The RAM of a parked instance: its private memory plus the GPUs' weights."""
        return host_bytes - footprint.mapped_bytes + sum([gpu.weights for gpu in footprint.gpus])

    def dropped_host_bytes(self, footprint: Footprint, host_bytes: int) -> int:
        """The RAM of an instance that is parked without its weights."""
        return host_bytes + KEPT_TENSOR_BYTES * len(footprint.gpus)
