"""What the store knows of a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fit.launch import Engine
from fit.shape import ModelShape

ConfigReader = Callable[[Mapping[str, Any]], Mapping[str, Any] | None]
"""Gives the language model's keys in a `config.json` as an installed engine reads them, or None.
It is hashable, so that what was worked out with it can be remembered."""


class ModelCard(NamedTuple):
    """What clients' lists show of a model, beyond its shape. Empty where it is not known."""

    file_format: str = ""
    parameters: int = 0
    quantization: str = ""
    """The type in which most weights are stored."""
    abilities: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Inspection:
    """A model as read from its headers, before any download or conversion."""

    shapes: Mapping[Engine, ModelShape]
    unusable: Mapping[Engine, str] = field(default_factory=dict)
    """Why each engine missing from `shapes` cannot run it."""
    lora_faults: Mapping[Engine, Mapping[str | None, str]] = field(default_factory=dict)
    """As in `ModelFiles`, for each engine that would have some."""
    on_disk: frozenset[Engine] = frozenset()
    """The engines for which `fetch` has nothing slow left to do."""
    fingerprint: str = ""
    """Changes when the model's bytes do. Measurements are kept under it."""
    likeness: str = ""
    """The same on every machine that holds the same files, whatever its CPU or their times."""
    card: ModelCard = field(default_factory=ModelCard)

    @property
    def unservable_entries(self) -> dict[str | None, str]:
        """Those of `lora_faults` that no engine could serve."""
        first, *others = [self.lora_faults.get(engine, {}) for engine in self.shapes] or [{}]
        return {key: why for key, why in first.items() if all(key in each for each in others)}


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFiles:
    """Local, verified files, ready for one engine."""

    path: Path
    """A GGUF file (the first shard), or a safetensors folder."""
    weights: tuple[Path, ...]
    """Every file that holds weights."""
    shape: ModelShape
    projector: Path | None = None
    draft: Path | None = None
    loras: Mapping[str, Path] = field(default_factory=dict)
    """The adapters to load, by source: each a GGUF file or a PEFT folder."""
    lora_faults: Mapping[str | None, str] = field(default_factory=dict)
    """Why an entry's adapters are not among them, by its key in `ModelSpec.loras`."""
    sha256: str | None = None
