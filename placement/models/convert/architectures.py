"""What the GGUF file of a Llama decoder or a BERT encoder must hold.

Each architecture has a `describe_*` function, which writes its metadata and tokenizer, and a
`*_recipe` function, which maps its safetensors names to GGUF's. Neither reads any weights.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from placement.headers.config import read_pooling
from placement.models.convert.support import Config, NotConvertibleError, read_json, rope_of
from placement.models.convert.tokenizer import add_byte_pairs, add_word_pieces


@dataclass(frozen=True, slots=True)
class TargetTensor:
    name: str
    shape: tuple[int, ...]
    rotary_rows: int = 0
    """Rows per attention head, if llama.cpp needs each head's two halves interleaved; else 0."""
    keep_float32: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class GgufRecipe:
    targets: Mapping[str, TargetTensor]
    """By safetensors name. The checkpoint must hold all of these, and otherwise only `unused`."""
    unused: tuple[str, ...] = ()
    """Endings of the names of tensors that take no part in inference."""
    computed: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)


def _add_dimensions(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])


def describe_llama(writer: gguf.GGUFWriter, folder: Path, config: Config) -> None:
    rope = rope_of(config)
    _add_dimensions(writer, config)
    writer.add_head_count_kv(_kv_heads(config))
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_vocab_size(config["vocab_size"])
    add_byte_pairs(writer, folder, config)


def llama_recipe(config: Config, present: Collection[str]) -> GgufRecipe:
    width, inner, head = config["hidden_size"], config["intermediate_size"], _head_size(config)
    queries, keys = config["num_attention_heads"] * head, _kv_heads(config) * head
    vocabulary = (config["vocab_size"], width)
    targets = {"model.embed_tokens.weight": TargetTensor("token_embd.weight", vocabulary)}
    for layer in range(config["num_hidden_layers"]):
        for source, name, shape, rotary_rows in (
            ("input_layernorm", "attn_norm", (width,), 0),
            ("self_attn.q_proj", "attn_q", (queries, width), head),
            ("self_attn.k_proj", "attn_k", (keys, width), head),
            ("self_attn.v_proj", "attn_v", (keys, width), 0),
            ("self_attn.o_proj", "attn_output", (width, queries), 0),
            ("post_attention_layernorm", "ffn_norm", (width,), 0),
            ("mlp.gate_proj", "ffn_gate", (inner, width), 0),
            ("mlp.up_proj", "ffn_up", (inner, width), 0),
            ("mlp.down_proj", "ffn_down", (width, inner), 0),
        ):
            biased = config.get("mlp_bias" if source.startswith("mlp") else "attention_bias")
            source, name = f"model.layers.{layer}.{source}", f"blk.{layer}.{name}"
            targets[f"{source}.weight"] = TargetTensor(f"{name}.weight", shape, rotary_rows)
            if biased and len(shape) == 2:
                targets[f"{source}.bias"] = TargetTensor(f"{name}.bias", shape[:1], rotary_rows)
    targets["model.norm.weight"] = TargetTensor("output_norm.weight", (width,))
    if "lm_head.weight" in present or not config.get("tie_word_embeddings"):
        targets["lm_head.weight"] = TargetTensor("output.weight", vocabulary)
    stretched = rope_of(config)["rope_type"] == "llama3"
    return GgufRecipe(
        targets=targets,
        unused=("rotary_emb.inv_freq",),
        computed={"rope_freqs.weight": _wavelength_stretch(config)} if stretched else {},
    )


def _head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _kv_heads(config: Config) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def _wavelength_stretch(config: Config) -> NDArray[np.float32]:
    """Llama 3's rope scaling: long wavelengths are multiplied by `factor`, short ones are kept, and
    those between are interpolated."""
    rope, head = rope_of(config), _head_size(config)
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head, 2) / head)
    rotations = rope["original_max_position_embeddings"] / wavelengths
    band = [rope["low_freq_factor"], rope["high_freq_factor"]]
    return np.asarray(1 / np.interp(rotations, band, [1 / rope["factor"], 1]), dtype=np.float32)


_POOLING = {
    "mean": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "last": gguf.PoolingType.LAST,
}


def describe_bert(writer: gguf.GGUFWriter, folder: Path, config: Config) -> None:
    writer.add_pooling_type(_pooling(folder))
    describe_encoder(writer, folder, config)


def describe_encoder(writer: gguf.GGUFWriter, folder: Path, config: Config) -> None:
    _add_dimensions(writer, config)
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    add_word_pieces(writer, folder, config)


def bert_recipe(config: Config, present: Collection[str]) -> GgufRecipe:
    width, inner = config["hidden_size"], config["intermediate_size"]
    prefix = "bert." if any(name.startswith("bert.") for name in present) else ""
    targets = {
        f"{prefix}embeddings.{source}_embeddings.weight": TargetTensor(
            f"{name}.weight", (rows, width), keep_float32=source != "word"
        )
        for source, name, rows in (
            ("word", "token_embd", config["vocab_size"]),
            ("position", "position_embd", config["max_position_embeddings"]),
            ("token_type", "token_types", config.get("type_vocab_size", 2)),
        )
    }
    biased: list[tuple[str, str, tuple[int, ...]]] = [
        ("embeddings.LayerNorm", "token_embd_norm", (width,))
    ]
    biased += [
        (f"encoder.layer.{layer}.{source}", f"blk.{layer}.{name}", shape)
        for layer in range(config["num_hidden_layers"])
        for source, name, shape in (
            ("attention.self.query", "attn_q", (width, width)),
            ("attention.self.key", "attn_k", (width, width)),
            ("attention.self.value", "attn_v", (width, width)),
            ("attention.output.dense", "attn_output", (width, width)),
            ("attention.output.LayerNorm", "attn_output_norm", (width,)),
            ("intermediate.dense", "ffn_up", (inner, width)),
            ("output.dense", "ffn_down", (width, inner)),
            ("output.LayerNorm", "layer_output_norm", (width,)),
        )
    ]
    for source, name, shape in biased:
        targets[f"{prefix}{source}.weight"] = TargetTensor(f"{name}.weight", shape)
        targets[f"{prefix}{source}.bias"] = TargetTensor(f"{name}.bias", shape[:1])
    return GgufRecipe(
        targets=targets, unused=("position_ids", "pooler.dense.weight", "pooler.dense.bias")
    )


def _pooling(folder: Path) -> gguf.PoolingType:
    pooling = read_pooling(
        lambda name: read_json(path) if (path := folder / name).is_file() else None
    )
    if pooling.other_modules:
        raise NotConvertibleError(f"the sentence-transformers module {pooling.other_modules[0]}")
    if not pooling.mode:
        raise NotConvertibleError("an encoder with no pooling rule in modules.json")
    if pooling.mode not in _POOLING:
        raise NotConvertibleError(f"the pooling {pooling.mode!r}")
    return _POOLING[pooling.mode]
