"""Works out a checkpoint's shape as vLLM loads it, from its safetensors headers or its config."""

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
from placement.headers.config import Config, Mixer
from placement.headers.config_tensors import (
    GUESS_MARGIN,
    TOWER_WIDTH,
    implied_tensors,
    tower_values,
)
from placement.headers.families import BERTS
from placement.headers.fields import MAX_TENSORS, HeaderError
from placement.headers.layout import End, Weight, assemble
from placement.headers.quantization import Quantization

MAX_HEADER_BYTES = 100 * MiB

_LAYER = re.compile(r"\.([0-9]{1,6})\.")
_NOT_LOADED = ("mtp.", "talker.", "token2wav.", "code2wav.")
"""Modules for multi-token prediction and for speech output, which vLLM does not load."""
_TOWER = re.compile(r"vision|visual|audio|multi_modal_projector")
_EMBEDDING = re.compile(r"embed|wte|wpe")
_Offset = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct):
    dtype: str
    data_offsets: tuple[_Offset, _Offset]
    shape: tuple[int, ...] = ()


def read_safetensors(
    config: Mapping[str, Any],
    files: Sequence[BinaryIO],
    from_engine: Mapping[str, Any] | None = None,
) -> ModelShape:
    """With no `files`, weights are estimated from the config. `Config` explains `from_engine`."""
    model = Config(config, from_engine)
    quantization = Quantization(model)
    guessed = not files and (quantization.guessed or not model.known)
    if files:
        weights, tower_bytes = _stored_weights(model, files)
    else:
        margin = GUESS_MARGIN if guessed else 1
        weights = [
            Weight(t.place, int(prod(t.dims) * quantization.bits(t) * margin) // 8, t.expert)
            for t in implied_tensors(model)
        ]
        tower_bytes = int(2 * tower_values(model) * margin)
    return replace(
        assemble(model.layout(), weights),
        weights_from="files" if files else "guess" if guessed else "config",
        quantization=quantization.method,
        rotary_bytes=_rotary_bytes(model),
        projector=_tower(model, tower_bytes) if tower_bytes else None,
    )


def _stored_weights(model: Config, files: Sequence[BinaryIO]) -> tuple[list[Weight], int]:
    """The language model's weights, and the bytes of its image and audio encoders."""
    tied = bool(model.keys.get("tie_word_embeddings")) and model.generates
    # Layers beyond the config's count are for multi-token prediction, and are not loaded.
    drops_later = model.known or model.size("num_nextn_predict_layers") > 0
    weights: list[Weight] = []
    tower_bytes = 0
    for file in files:
        for name, size in _loaded_sizes(file):
            if name.startswith(_NOT_LOADED) or (tied and "lm_head" in name):
                continue
            if _TOWER.search(name):
                tower_bytes += size
            elif match := _LAYER.search(name):
                if (layer := int(match[1])) < model.layers or not drops_later:
                    weights.append(Weight(layer % model.layers, size, ".experts." in name))
            elif _EMBEDDING.search(name):
                shared = tied and "per_layer" not in name
                weights.append(Weight(End.TIED if shared else End.INPUT, size))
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
    """Returns a file's tensors by name, and the file offset at which their data starts."""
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


def _rotary_bytes(model: Config) -> int:
    if model.family in BERTS or model.family == "nemotron_h":
        return 0
    positions = model.size("max_position_embeddings")
    scaling = model.keys.section("rope_scaling")
    factor = scaling.get("factor")
    tables = 2 if model.family in ("gemma3", "gemma4") else 1
    linear = scaling.get("rope_type") == "linear"
    if linear and isinstance(factor, int | float) and 1 < factor < 1e3:
        tables += int(factor) - 1
    return 2 * tables * positions * (model.size("qk_rope_head_dim") or model.heads(Mixer.WINDOW)[1])


def _tower(model: Config, weight_bytes: int) -> Projector:
    vision = model.tower("vision_config")
    return image_encoder(
        weight_bytes,
        side=vision.number("image_size", default=0),
        patch=vision.number("patch_size", default=0),
        width=vision.number(*TOWER_WIDTH, default=1024),
        ffn=vision.number("intermediate_size", default=0),
        heads=vision.number("num_attention_heads", "num_heads", default=16),
    )
