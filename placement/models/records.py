"""The records that the store returns. They travel between nodes and the controller."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fit.launch import Engine
from fit.shape import ModelShape

ConfigReader = Callable[[Mapping[str, Any]], Mapping[str, Any] | None]
"""Asks an installed engine to parse a `config.json`, and returns the language model's keys or None.
It must be hashable, because it is part of a cache key."""


class ModelCard(NamedTuple):
    """What the model lists show beyond a model's shape. A field that is not known is empty."""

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
    """`ModelFiles.lora_faults` for each engine that has any."""
    on_disk: frozenset[Engine] = frozenset()
    """The engines whose files need no further download or conversion."""
    fingerprint: str = ""
    """Changes when the model's bytes do. Measurements are kept under it."""
    likeness: str = ""
    """Equal on machines that hold the same files. `fingerprint` is not, as it covers file times."""
    card: ModelCard = field(default_factory=ModelCard)

    @property
    def unservable_entries(self) -> dict[str | None, str]:
        """The entries whose adapters no engine can apply, each with the reason."""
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
    """Why an entry's adapters cannot be loaded, by its key in `ModelSpec.loras`."""
    sha256: str | None = None
