"""The keys of `models.yaml`. Sizes are bytes and durations are seconds."""

from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from fit.launch import Engine
from fit.request import Device, FitPolicy, ModelRules, Offload
from fit.units import GiB, MiB


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Band(Section):
    min: int | None = None
    max: int | None = None


class Replicas(Section):
    min: int = 0
    max: int = 1


class ModelSpec(Section):
    source: str
    engine: Engine | Literal["auto"] = "auto"
    task: Literal["auto", "generate", "embed", "rerank"] = "auto"
    projector: str | None = None
    draft: str | None = None
    context: Band = Band()
    slots: int = 4
    max_tokens: int | None = None
    """The output limit of requests that give none."""
    kv_type: str = "f16"
    flash_attn: bool = True
    ubatch: int | None = None
    repack: bool | None = None
    prompt_cache: int | None = None
    device: Device = "auto"
    offload: Offload = "auto"
    min_gpu_share: float = 0.25
    priority: int = 0
    pinned: bool = False
    idle_timeout: float | None = None
    replicas: Replicas = Replicas()
    sha256: str | None = None
    aliases: tuple[str, ...] = ()
    args: dict[str, str | int | float | bool] = {}
    env: dict[str, str] = {}

    @cached_property
    def rules(self) -> ModelRules:
        return ModelRules(
            engine=None if self.engine == "auto" else self.engine,
            context_min=self.context.min,
            context_max=self.context.max,
            slots=self.slots,
            kv_type=self.kv_type,
            flash_attn=self.flash_attn,
            ubatch=self.ubatch,
            repack=self.repack,
            prompt_cache_bytes=self.prompt_cache,
            device=self.device,
            offload=self.offload,
            min_gpu_share=self.min_gpu_share,
            priority=self.priority,
            pinned=self.pinned,
        )


class EngineSettings(Section):
    binary: Path | None = None
    sha256: str | None = None


class Policy(Section):
    gpu_headroom: int = 512 * MiB
    ram_headroom: int = 1 * GiB
    queue_timeout: float = 120.0
    stall_timeout: float = 60.0
    drain_timeout: float = 1800.0
    load_timeout: float = 1800.0
    max_queue: int = 1024
    parking: bool = True
    trusted_network: str | None = None

    @cached_property
    def fit(self) -> FitPolicy:
        return FitPolicy(
            gpu_headroom_bytes=self.gpu_headroom,
            ram_headroom_bytes=self.ram_headroom,
            parking=self.parking,
            split_across_nodes=self.trusted_network is not None,
        )


class Catalogue(Section):
    models: dict[str, ModelSpec]
    engines: dict[Engine, EngineSettings] = {}
    policy: Policy = Policy()
