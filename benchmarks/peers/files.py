"""The models that every system serves: variants of SmolLM2-135M-Instruct as Q8_0."""

import re
from pathlib import Path

import gguf

from tests.support.models import smol_gguf

LAYERS = {
    "m": (30, 30, 30, 30, 30, 30),
    "x": (30, 15, 40, 20, 30, 12),
}
"""Six models of one size, and six of mixed sizes, by the first letter of their names."""


def names(family: str) -> list[str]:
    return [f"{family}{number}" for number in range(len(LAYERS[family]))]


def write_models(folder: Path) -> None:
    """Each differs in its bytes, or Ollama would take them for one model."""
    folder.mkdir(parents=True, exist_ok=True)
    reader = None
    for family, depths in LAYERS.items():
        for name, layers in zip(names(family), depths, strict=True):
            if not (path := folder / f"{name}.gguf").exists():
                reader = reader or gguf.GGUFReader(smol_gguf())
                _write(reader, name, layers, path)


def _write(reader: gguf.GGUFReader, name: str, layers: int, path: Path) -> None:
    """Another depth drops or repeats blocks evenly. The text suffers; the work is real."""
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), "llama")
    own = {"general.architecture", "general.name", "llama.block_count"}
    for key, field in reader.fields.items():
        if key not in own and not key.startswith("GGUF."):
            kind, *item = field.types
            writer.add_key_value(key, field.contents(), kind, item[0] if item else None)
    writer.add_name(name)
    writer.add_block_count(layers)
    depth = reader.fields["llama.block_count"].contents()
    sources = [round(layer * (depth - 1) / (layers - 1)) for layer in range(layers)]
    tensors = {}
    for tensor in reader.tensors:
        if block := re.fullmatch(r"blk\.(\d+)\.(.+)", tensor.name):
            copies = (layer for layer, source in enumerate(sources) if source == int(block[1]))
            tensors |= {(layer, f"blk.{layer}.{block[2]}"): tensor for layer in copies}
        else:
            tensors[-1, tensor.name] = tensor
    for (_, target), tensor in sorted(tensors.items(), key=lambda item: item[0]):
        writer.add_tensor(target, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".partial").rename(path)
