"""Popular models' shapes, for planning without files: `source: named:llama-3.1-8b[:Q4_K_M]`."""

from collections.abc import Mapping
from functools import cache
from pathlib import PurePath
from typing import Any

from fit.engines import BUILT_IN, readers_of
from fit.launch import Engine
from fit.shape import ModelShape
from placement.config.catalogue import ModelSpec
from placement.config.yaml_file import suggest
from placement.errors import ModelError
from placement.headers import read_safetensors, shape_as_gguf
from placement.headers.config_tensors import WEIGHT_TYPES
from placement.models.records import ConfigReader, Inspection
from placement.models.store.inspection import as_launched, inspect
from placement.models.store.lora import LoraParts
from placement.models.store.sources import UnusableError, locate

PREFIX = "named:"
_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "intermediate_size", "vocab_size"),
    "max_position_embeddings",
)


def _config(*figures: str | int, tied: bool = False, **more: Any) -> dict[str, Any]:
    return {**dict(zip(_KEYS, figures, strict=True)), "tie_word_embeddings": tied, **more}


_QWEN_EXPERTS: dict[str, Any] = {"num_experts": 128, "num_experts_per_tok": 8}
_GPT_OSS: dict[str, Any] = {
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "quantization_config": {"quant_method": "mxfp4"},
}
NAMED_MODELS: Mapping[str, Mapping[str, Any]] = {
    "smollm2-135m": _config("llama", 30, 576, 9, 3, 64, 1536, 49152, 8192, tied=True),
    "llama-3.2-1b": _config("llama", 16, 2048, 32, 8, 64, 8192, 128256, 131072, tied=True),
    "llama-3.2-3b": _config("llama", 28, 3072, 24, 8, 128, 8192, 128256, 131072, tied=True),
    "llama-3.1-8b": _config("llama", 32, 4096, 32, 8, 128, 14336, 128256, 131072),
    "llama-3.3-70b": _config("llama", 80, 8192, 64, 8, 128, 28672, 128256, 131072),
    "mistral-nemo-12b": _config("mistral", 40, 5120, 32, 8, 128, 14336, 131072, 131072),
    "mixtral-8x7b": _config(
        *("mixtral", 32, 4096, 32, 8, 128, 14336, 32000, 32768),
        num_local_experts=8,
        num_experts_per_tok=2,
    ),
    "qwen2.5-3b": _config("qwen2", 36, 2048, 16, 2, 128, 11008, 151936, 32768, tied=True),
    "qwen2.5-7b": _config("qwen2", 28, 3584, 28, 4, 128, 18944, 152064, 32768),
    "qwen2.5-32b": _config("qwen2", 64, 5120, 40, 8, 128, 27648, 152064, 32768),
    "qwen2.5-72b": _config("qwen2", 80, 8192, 64, 8, 128, 29568, 152064, 32768),
    "qwen3-8b": _config("qwen3", 36, 4096, 32, 8, 128, 12288, 151936, 40960),
    "qwen3-14b": _config("qwen3", 40, 5120, 40, 8, 128, 17408, 151936, 40960),
    "qwen3-32b": _config("qwen3", 64, 5120, 64, 8, 128, 25600, 151936, 40960),
    "qwen3-30b-a3b": _config(
        *("qwen3_moe", 48, 2048, 32, 4, 128, 6144, 151936, 40960),
        moe_intermediate_size=768,
        **_QWEN_EXPERTS,
    ),
    "qwen3-235b-a22b": _config(
        *("qwen3_moe", 94, 4096, 64, 4, 128, 12288, 151936, 40960),
        moe_intermediate_size=1536,
        **_QWEN_EXPERTS,
    ),
    "gemma-3-4b": _config(
        "gemma3", 34, 2560, 8, 4, 256, 10240, 262208, 131072, tied=True, sliding_window=1024
    ),
    "gemma-3-12b": _config(
        "gemma3", 48, 3840, 16, 8, 256, 15360, 262208, 131072, tied=True, sliding_window=1024
    ),
    "gemma-3-27b": _config(
        "gemma3", 62, 5376, 32, 16, 128, 21504, 262208, 131072, tied=True, sliding_window=1024
    ),
    "gpt-oss-20b": _config(
        "gpt_oss", 24, 2880, 64, 8, 64, 2880, 201088, 131072, num_local_experts=32, **_GPT_OSS
    ),
    "gpt-oss-120b": _config(
        "gpt_oss", 36, 2880, 64, 8, 64, 2880, 201088, 131072, num_local_experts=128, **_GPT_OSS
    ),
}
"""The language models alone, without image encoders."""

_SAFETENSORS_TYPES = {
    "FP8": {"quant_method": "fp8"},
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128},
}


def hypothetical_inspection(spec: ModelSpec, ask: ConfigReader | None = None) -> Inspection:
    """A named shape, or else the source's own headers, as if every node had its files.

    Raises ModelError.
    """
    # The catalogue takes a named source for a path, and has put its own folder in front.
    name = PurePath(spec.source).name.lower()
    if name.startswith(PREFIX):
        model, _, weights = name.removeprefix(PREFIX).partition(":")
        found = _named_inspection(spec, model, weights)
    else:
        found = inspect(spec, ask)
    return Inspection(shapes=found.shapes, unusable=found.unusable, on_disk=frozenset(found.shapes))


def _named_inspection(spec: ModelSpec, model: str, weights: str) -> Inspection:
    weights = weights or spec.quantize or ""
    named = named_shapes(model, weights)
    unusable = {e: f"{e} cannot read {weights.upper()} weights" for e in BUILT_IN if e not in named}
    drafts: Mapping[Engine, ModelShape] = {}
    if spec.draft:
        draft = hypothetical_inspection(ModelSpec(source=spec.draft))
        drafts, unusable = draft.shapes, {**draft.unusable, **unusable}
    projector = locate(spec.projector, "projector") if spec.projector else None
    shapes, loras = {}, LoraParts(spec)
    for engine in [engine for engine in named if engine not in unusable]:
        shape = as_launched(named[engine], engine, spec.task, projector, drafts.get(engine))
        try:
            shapes[engine] = loras.applied(shape, engine).shape
        except UnusableError as error:
            unusable[engine] = str(error)
    return Inspection(shapes=shapes, unusable=unusable)


@cache
def named_shapes(model: str, weights: str = "") -> Mapping[Engine, ModelShape]:
    """`weights` is a GGUF type, FP8 or AWQ for safetensors, or empty for the original."""
    if (config := NAMED_MODELS.get(model.lower())) is None:
        raise ModelError(f"no model shape is named {model!r}; {suggest(model, NAMED_MODELS)}")
    weights = weights.upper()
    if weights in _SAFETENSORS_TYPES:
        quantized = {**config, "quantization_config": _SAFETENSORS_TYPES[weights]}
        return dict.fromkeys(readers_of("safetensors"), read_safetensors(quantized, []))
    if weights and weights not in WEIGHT_TYPES:
        known = ", ".join((*WEIGHT_TYPES, *_SAFETENSORS_TYPES))
        raise ModelError(f"{model}: no weight type is named {weights!r}; use one of: {known}")
    shapes = dict.fromkeys(readers_of("gguf"), shape_as_gguf(config, weights or "BF16"))
    if weights:
        return shapes
    return dict.fromkeys(readers_of("safetensors"), read_safetensors(config, [])) | shapes
