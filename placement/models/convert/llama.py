"""Llama-architecture decoders."""

from collections.abc import Collection
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from placement.models.convert.recipe import GgufRecipe, TargetTensor, add_dimensions
from placement.models.convert.support import Config, rope_of
from placement.models.convert.tokenizer import add_byte_pairs


def describe(writer: gguf.GGUFWriter, folder: Path, config: Config) -> None:
    rope = rope_of(config)
    add_dimensions(writer, config)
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


def recipe(config: Config, present: Collection[str]) -> GgufRecipe:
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
    """Llama 3 slows the long rotary waves by `factor`, spares the short, and blends between."""
    rope, head = rope_of(config), _head_size(config)
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head, 2) / head)
    turns = rope["original_max_position_embeddings"] / wavelengths
    band = [rope["low_freq_factor"], rope["high_freq_factor"]]
    return np.asarray(1 / np.interp(turns, band, [1 / rope["factor"], 1]), dtype=np.float32)
