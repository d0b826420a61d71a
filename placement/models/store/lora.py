"""Decides which of a model's LoRA adapters an engine can apply, and adds them to its shape.

Several entries may share one instance. A missing or damaged adapter must fail only the entries that
name it, so its error is returned as a message and not raised.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from fit.engines import DESCRIPTIONS
from fit.engines.description import FileFormat
from fit.launch import Engine
from fit.shape import LoraWeights, ModelShape
from placement.config.catalogue import ModelSpec
from placement.errors import ModelError
from placement.headers.lora import read_gguf_lora, read_peft_lora, together
from placement.models.store.sources import Located, UnusableError, errors_naming, locate

_OTHER_FORMAT = {
    "gguf": "is a PEFT adapter, and this engine reads GGUF; convert it with llama.cpp's "
    "convert_lora_to_gguf.py, or use `engine: vllm` and the base model's safetensors",
    "safetensors": "is a GGUF adapter, and this engine reads PEFT folders; use `engine: llama.cpp`",
}


@dataclass(frozen=True, slots=True)
class AppliedLoras:
    """A model's shape and adapter files, as one engine would load them."""

    shape: ModelShape
    parts: tuple[Located, ...]
    faults: Mapping[str | None, str]
    """Why an entry cannot be served, by its key in `ModelSpec.loras`."""


class LoraParts:
    def __init__(self, spec: ModelSpec) -> None:
        self.wanted = spec.loras
        sources = dict.fromkeys(lora.source for loras in spec.loras.values() for lora in loras)
        self.found = {source: _located(source) for source in sources}
        """By source: the adapter's files, or the error from looking for them."""

    @property
    def located(self) -> list[Located]:
        return [part for part in self.found.values() if isinstance(part, Located)]

    def applied(self, base: ModelShape, engine: Engine) -> AppliedLoras:
        """Raises UnusableError if the engine could serve none of the entries."""
        if not self.found:
            return AppliedLoras(base, (), {})
        description = DESCRIPTIONS[engine]
        read = {
            source: part if isinstance(part, str) else _read(part, base, description.file_format)
            for source, part in self.found.items()
        }
        faults = {}
        for key, loras in self.wanted.items():
            mixed = loras[1:] or any(lora.scale != 1 for lora in loras)
            if mixed and not description.mixes_loras:
                faults[key] = f"{engine} applies one adapter, with no `scale`; use llama.cpp"
            for lora in loras:
                if isinstance(fault := read[lora.source], str):
                    faults[key] = fault
        if len(faults) == len(self.wanted):
            raise UnusableError(f"lora: {faults[None]}")
        used = {lora.source for key in self.wanted.keys() - faults for lora in self.wanted[key]}
        parts = tuple(part for part in self.located if part.source in used)
        weights = [each for part in parts if not isinstance(each := read[part.source], str)]
        return AppliedLoras(
            replace(base, loras=together(weights)) if parts else base, parts, faults
        )


def _located(source: str) -> Located | str:
    try:
        return locate(source, "lora")
    except ModelError as error:
        return str(error)


def _read(part: Located, base: ModelShape, file_format: FileFormat) -> LoraWeights | str:
    if (part.config is None) != (file_format == "gguf"):
        return f"{part.source} {_OTHER_FORMAT[file_format]}"
    try:
        with errors_naming(part.source):
            return _weights(part, base)
    except ModelError as error:
        return str(error)


@lru_cache(maxsize=4096)
def _weights(part: Located, base: ModelShape) -> LoraWeights:
    with part.weights[0].open() as file:
        if part.config is None:
            return read_gguf_lora(file, base)
        return read_peft_lora(part.read_json(part.config.path.name), file, base)
