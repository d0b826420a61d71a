"""A Hugging Face checkpoint as vLLM loads it: from its safetensors headers, or its config alone."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Annotated, Any, BinaryIO

import msgspec

from fit.shape import ModelShape, Projector
from fit.units import MiB, format_size
from placement.headers.companions import image_encoder
from placement.headers.config import ENCODERS, Config, Mixer
from placement.headers.config_tensors import Implied, implied_tensors, vision_values
from placement.headers.fields import MAX_TENSORS, Fields, HeaderError
from placement.headers.layout import End, Weight, assemble

MAX_HEADER_BYTES = 100 * MiB

_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks)\.([0-9]{1,6})\.")
_TOWER = re.compile(r"vision|visual|audio|multi_modal_projector")
_EMBEDDING = re.compile(r"embed|wte|wpe")
_Offset = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct):
    dtype: str
    data_offsets: tuple[_Offset, _Offset]
    shape: tuple[int, ...] = ()


def read_safetensors(config: Mapping[str, Any], files: Sequence[BinaryIO]) -> ModelShape:
    """With no files, the weights are worked out from the config."""
    model = Config(config)
    quantization = model.keys.section("quantization_config")
    if files:
        weights, tower_bytes = _stored_weights(model, files)
    else:
        weights = [
            Weight(t.place, int(prod(t.dims) * _bits(quantization, t)) // 8, t.expert)
            for t in implied_tensors(model)
        ]
        tower_bytes = 2 * vision_values(model)
    return replace(
        assemble(model.layout(), weights),
        quantization=quantization.text("quant_method"),
        rotary_bytes=_rotary_bytes(model),
        projector=_tower(model, tower_bytes) if tower_bytes else None,
    )


def _stored_weights(model: Config, files: Sequence[BinaryIO]) -> tuple[list[Weight], int]:
    """The language model's weights, and the bytes of its image and audio encoders."""
    tied = bool(model.keys.get("tie_word_embeddings")) and model.family not in ENCODERS
    weights: list[Weight] = []
    tower_bytes = 0
    for file in files:
        for name, size in _loaded_sizes(file):
            if _TOWER.search(name):
                tower_bytes += size
            elif name.startswith("mtp.") or (tied and "lm_head" in name):
                continue
            elif match := _LAYER.search(name):
                # Layers past the last predict extra tokens, and are not loaded.
                if (layer := int(match[1])) < model.layers:
                    weights.append(Weight(layer, size, ".experts." in name))
            elif _EMBEDDING.search(name):
                weights.append(Weight(End.TIED if tied else End.INPUT, size))
            else:
                weights.append(Weight(End.OUTPUT, size))
        if len(weights) > MAX_TENSORS:
            raise HeaderError(f"the model has over {MAX_TENSORS:,} tensors, the limit")
    return weights, tower_bytes


def _loaded_sizes(file: BinaryIO) -> Iterator[tuple[str, int]]:
    for name, entry in read_entries(file)[0].items():
        begin, end = entry.data_offsets
        if end < begin:
            raise HeaderError(f"tensor {name[:80]!r} ends before it begins")
        # vLLM runs float32 checkpoints in 16 bits, but keeps quantisation scales as they are.
        halved = entry.dtype == "F32" and "scale" not in name
        yield name, (end - begin) // (2 if halved else 1)


def read_entries(file: BinaryIO) -> tuple[dict[str, Entry], int]:
    """A file's tensors, and the place from which their offsets count."""
    file_bytes = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(9)
    length = int.from_bytes(start[:8], "little")
    if start.startswith(b"version "):
        raise HeaderError("not a safetensors file but a Git LFS pointer; run `git lfs pull`")
    if start[8:] != b"{" or length == 0:
        raise HeaderError("not a safetensors file: it does not start with a JSON header")
    if length > MAX_HEADER_BYTES:
        raise HeaderError(
            f"the safetensors header is over {format_size(MAX_HEADER_BYTES)}, the limit"
        )
    needed = 8 + length
    entries: dict[str, Entry] = {}
    if needed <= file_bytes:
        entries = _entries(b"{" + file.read(length - 1))
        needed += max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if needed > file_bytes:
        raise HeaderError(
            f"the safetensors file is truncated: it has {file_bytes:,} bytes of {needed:,}"
        )
    return entries, 8 + length


def _entries(header: bytes) -> dict[str, Entry]:
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        decode = msgspec.json.Decoder(Entry).decode
        return {name: decode(entry) for name, entry in raw.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HeaderError(f"the safetensors header is corrupt: {error}") from error


def _bits(quantization: Fields, tensor: Implied) -> float:
    """The bits for each value, with scales and zero points. An unknown method saves nothing."""
    method = quantization.text("quant_method")
    if len(tensor.dims) == 1 or isinstance(tensor.place, End):
        return 16
    if method == "mxfp4":
        return 4.25 if tensor.expert else 16
    if method in ("fp8", "fbgemm_fp8"):
        return 8
    if method == "compressed-tensors":
        groups = quantization.section("config_groups")
        quantization = groups.section(next(iter(groups.values), "")).section("weights")
    elif method not in ("awq", "gptq"):
        return 16
    bits = quantization.number("bits", "num_bits", "w_bit", default=16, limit=16)
    group = quantization.get("group_size")
    if not isinstance(group, int) or group <= 0:
        return bits
    scale_bits = 8 if quantization.get("type") == "float" else 16
    return bits + (scale_bits + (bits if method == "awq" else 0)) / group


def _rotary_bytes(model: Config) -> int:
    if model.family in ENCODERS or model.family == "nemotron_h":
        return 0
    positions = model.size("max_position_embeddings")
    scaling = model.keys.section("rope_scaling")
    factor = scaling.get("factor")
    tables = 2 if model.family in ("gemma3", "gemma4") else 1
    if (
        scaling.get("rope_type") == "linear"
        and isinstance(factor, int | float)
        and 1 < factor < 1e3
    ):
        tables += int(factor) - 1
    return 2 * tables * positions * (model.size("qk_rope_head_dim") or model.heads(Mixer.WINDOW)[1])


def _tower(model: Config, weight_bytes: int) -> Projector:
    vision = model.top.section("vision_config")
    return image_encoder(
        weight_bytes,
        side=vision.number("image_size", default=0),
        patch=vision.number("patch_size", default=0),
        width=vision.number("embed_dim", "hidden_size", default=1024),
        ffn=vision.number("intermediate_size", default=0),
        heads=vision.number("num_attention_heads", "num_heads", default=16),
    )
