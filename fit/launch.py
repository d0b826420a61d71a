"""How an engine is started, and the memory that this takes."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Engine(StrEnum):
    LLAMA_CPP = "llama.cpp"
    LLAMA_CPP_PYTHON = "llama-cpp-python"
    VLLM = "vllm"
    GENERIC = "generic"
    """Any server that the user gives as a command."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """Every setting that changes an engine's memory. The engine's own fitting is turned off."""

    engine: Engine = Engine.LLAMA_CPP
    context: int
    """The most tokens that one request may use."""
    pool: int = 0
    """The size of the KV pool in tokens, if it is larger than `context`; else 0."""
    slots: int = 4
    kv_type: str = "f16"
    flash_attn: bool = True
    ubatch: int = 512
    gpu_layers: tuple[int, ...] = ()
    """Empty for CPU only. llama.cpp: layers on each GPU, filled from the end, the output layer
    counting as one. vLLM: layers in each pipeline stage of `tensor_parallel` GPUs."""
    cpu_devices: bool = False
    """llama.cpp: the devices of `gpu_layers` are RPC servers on other nodes' CPUs."""
    cpu_moe: int = 0
    """How many of the first blocks keep their routed experts in RAM."""
    tensor_parallel: int = 1
    cpu_offload_bytes: int = 0
    """vLLM: weights that each GPU leaves in pinned RAM."""
    kv_scale: float = 1.0
    """vLLM: the factor on the estimated KV bytes, above 1 once the engine has asked for more."""
    repack: bool = False
    """llama.cpp: rearrange CPU weights for speed, into a private copy that parking cannot free."""
    prompt_cache_bytes: int = 0
    """llama.cpp: the bound on host RAM for checkpoints and conversations that lost their slot."""

    @property
    def pool_tokens(self) -> int:
        return self.pool or self.context

    @property
    def gpu_count(self) -> int:
        return len(self.gpu_layers) * self.tensor_parallel

    @property
    def uses_gpu(self) -> bool:
        return bool(self.gpu_layers) and not self.cpu_devices


class Step(NamedTuple):
    """A launch's context and offload, before its layers are divided among devices."""

    context: int
    layers: int
    cpu_moe: int = 0
    cpu_offload_bytes: int = 0


class Frame(NamedTuple):
    """How a launch is split: `stages` runs of layers, each on `tensor_parallel` devices."""

    stages: int
    tensor_parallel: int = 1
    cpu_devices: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """Peak bytes in one device or in host RAM."""

    weights: int = 0
    kv: int = 0
    compute: int = 0
    overhead: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.compute + self.overhead

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            weights=self.weights + other.weights,
            kv=self.kv + other.kv,
            compute=self.compute + other.compute,
            overhead=self.overhead + other.overhead,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Footprint:
    """The predicted peak of one launch, without policy headroom."""

    gpus: tuple[Usage, ...]
    """One for each of `Launch.gpu_count` devices, in order."""
    host: Usage
    mapped_bytes: int = 0
    """The part of `host` that is a mapped file, which a parked engine is not charged for."""
    grows: bool = False
    """Long prompts or images take more GPU memory later, so an early measurement is too low."""
    cautious: bool = False
    """The architecture is unknown, so the figures lean high."""

    @property
    def kv_bytes(self) -> int:
        return sum(usage.kv for usage in (self.host, *self.gpus))


@dataclass(frozen=True, slots=True, kw_only=True)
class Measured:
    """What one launch of one model really took. None stands for not yet seen."""

    gpu_bytes: tuple[int, ...] | None = None
    """Replaces the estimate, or only raises it if the footprint `grows`."""
    host_bytes: int | None = None
    """Only raises the estimate: RAM is touched gradually, so a low reading proves nothing."""
    parked_gpu_bytes: tuple[int, ...] | None = None
    parked_host_bytes: int | None = None
    start_s: float | None = None
    wake_s: float | None = None
    park_s: float | None = None
    """An instance's first park, which can be much slower than its later ones."""
    dropped_host_bytes: int | None = None
    reload_s: float | None = None
    drop_s: float | None = None
    """These three are `parked_host_bytes`, `wake_s` and `park_s` for parking without weights."""
    reload_fails: bool | None = None
    """A wake after parking without weights has failed, so that tier is not used again."""
    kv_scale: float | None = None
    ubatch: int | None = None
    """The engine refused to start, and said that these two settings must be at least this."""
