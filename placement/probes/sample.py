"""One reading of a node's memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fit.snapshot import Pool


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    ram: Pool
    gpus: tuple[Pool, ...] = ()
    unified: bool = False
    cores: int = 1
    seen: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """By instance, then pool key: a lower bound on its bytes that are not counted as free.

    In RAM that is anonymous memory alone, because mapped files look free.
    """
    held: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """By instance, then pool key: all that it holds, mapped files included. Absent if unknown."""
    gpu_error: str = ""
    """Why a GPU's free bytes are unknown."""
    cuda_version: tuple[int, int] | None = None
    """The newest CUDA that the driver runs."""
    compute_capability: tuple[int, int] | None = None
    """The compute capability of the oldest GPU."""
