"""What the planner, the scheduler and the store may ask about an engine."""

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
    """Those of a full GPU build, which imagined hardware is taken to have."""
    cpu_start: Transfer
    gpu_start: Transfer
    """From the order to ready, by the size of weights that are on the node's disk."""
    pin = Transfer(0.0, inf)
    """What an instance's first park on a GPU takes beyond later ones, to set its RAM aside."""
    drop: Transfer | None = None
    reload: Transfer | None = None
    """Parking on a GPU without the weights, and waking from that. None if the engine cannot."""
    shared_pool = False
    """Requests that together overflow the context fail each other."""
    prompt_cache = False
    repacks = False
    applies_loras = False
    mixes_loras = False
    """One request may have several adapters, each with a scale."""
    tensor_parallel = False
    ranks = False
    """In a split across nodes, every part reads the files and runs the whole engine on as many
    GPUs as the others, and they meet while they load. Otherwise the later parts only lend their
    devices: they listen first, and the first part sends them the weights."""

    @abstractmethod
    def footprint(self, shape: ModelShape, launch: Launch) -> Footprint:
        """The peak of a launch that has no `problem`. It never falls as the context grows."""

    @abstractmethod
    def problem(self, shape: ModelShape, launch: Launch) -> str | None:
        """Why the engine would refuse these settings for this model; None if it takes them."""

    @abstractmethod
    def adjusted(self, shape: ModelShape, launch: Launch) -> Launch:
        """The launch without the settings that the engine would ignore or run badly."""

    @abstractmethod
    def all_layers(self, shape: ModelShape) -> int:
        """The sum of `gpu_layers` when none is left on the CPU."""

    @abstractmethod
    def offload_steps(
        self, shape: ModelShape, context: int, frame: Frame, least_share: float, experts: bool
    ) -> list[Step]:
        """Ever more in RAM, down to a `gpu_share` of `least_share`."""

    @abstractmethod
    def gpu_share(self, shape: ModelShape, launch: Launch) -> float:
        """The figure that `min_gpu_share` bounds."""

    @abstractmethod
    def later_host_bytes(self, launch: Launch, first_host_bytes: int) -> int:
        """The RAM of each later node of a split, beside what its devices hold."""

    def parked_host_bytes(self, footprint: Footprint, host_bytes: int) -> int:
        """All private memory stays, and the GPUs' weights join it. The kernel may take the rest."""
        return host_bytes - footprint.mapped_bytes + sum([gpu.weights for gpu in footprint.gpus])

    def dropped_host_bytes(self, footprint: Footprint, host_bytes: int) -> int:
        """The RAM of an instance that is parked without its weights."""
        return host_bytes + KEPT_TENSOR_BYTES * len(footprint.gpus)
