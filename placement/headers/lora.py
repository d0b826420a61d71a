"""Reads a LoRA adapter's size in each layer, and checks that it was made for the base model."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

from fit.shape import LoraWeights, ModelShape
from placement.headers.fields import Fields, HeaderError
from placement.headers.gguf_file import read_header
from placement.headers.safetensors import read_entries

MAX_PEFT_RANK = 512
_LAYER = re.compile(r"(?:blk|layers|layer|h)\.([0-9]{1,6})\.")
_ROW_IS_MODEL_WIDTH = re.compile(
    r"blk\.\d+\.(attn_[qkv]|ffn_(up|gate))\.weight\.lora_a"
    r"|layers\.\d+\.(self_attn\.[qkv]|mlp\.(up|gate))_proj\.lora_A"
)
_TOWER = re.compile(r"vis(ion|ual)|audio")
_UNSUPPORTED_PEFT_KEYS = ("use_dora", "modules_to_save", "alora_invocation_tokens")
_OTHER_BASE = "it was made for another base model"


def read_gguf_lora(file: BinaryIO, base: ModelShape) -> LoraWeights:
    header = read_header(file)
    keys = header.fields()
    if keys.text("general.type") != "adapter" or keys.text("adapter.type") != "lora":
        raise HeaderError("this GGUF file is not a LoRA adapter")
    if keys.get("adapter.alora.invocation_tokens"):
        raise HeaderError("it is an activated LoRA, which only `args: {lora: FILE}` can load")
    architecture = keys.text("general.architecture")
    # An unconverted model has its config's name for the architecture, which may not be GGUF's.
    if base.weights_from == "files" and architecture != base.architecture:
        raise HeaderError(f"{_OTHER_BASE}, a {architecture}, and this is a {base.architecture}")
    return _summed(((t.name, t.dims[0], t.kind.size_bytes(t.dims)) for t in header.tensors), base)


def read_peft_lora(config: Any, file: BinaryIO, base: ModelShape) -> LoraWeights:
    keys = Fields(config, "adapter_config.json")
    if keys.text("peft_type").upper() not in ("", "LORA"):
        raise keys.wrong("peft_type", "LORA")
    if key := next(filter(keys.get, _UNSUPPORTED_PEFT_KEYS), None):
        raise HeaderError(f"adapter_config.json sets {key}, and only a plain LoRA can be applied")
    tensors = (
        (name, (0, *entry.shape)[-1], max(0, entry.data_offsets[1] - entry.data_offsets[0]))
        for name, entry in read_entries(file)[0].items()
    )
    return replace(_summed(tensors, base), rank=keys.number("r", limit=MAX_PEFT_RANK))


def together(loras: Sequence[LoraWeights]) -> LoraWeights:
    return LoraWeights(
        count=sum(lora.count for lora in loras),
        rank=max(lora.rank for lora in loras),
        layer_bytes=tuple(map(sum, zip(*(lora.layer_bytes for lora in loras), strict=True))),
    )


def _summed(tensors: Iterable[tuple[str, int, int]], base: ModelShape) -> LoraWeights:
    """Sums (name, row length, bytes) tensors by layer. The last sum is for those in no layer."""
    sizes = [0] * (base.layers + 1)
    for name, row, size in tensors:
        match = None if _TOWER.search(name) else _LAYER.search(name)
        if match and int(match[1]) >= base.layers:
            raise HeaderError(f"{_OTHER_BASE}, with more layers than this one's {base.layers}")
        if match and _ROW_IS_MODEL_WIDTH.search(name) and row != base.dims.width:
            raise HeaderError(f"{_OTHER_BASE}, of width {row}, and this one's is {base.dims.width}")
        sizes[int(match[1]) if match else base.layers] += size
    if not any(sizes):
        raise HeaderError("the adapter holds no weights")
    return LoraWeights(count=1, rank=0, layer_bytes=tuple(sizes))
