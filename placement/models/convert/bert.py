"""BERT encoders that sentence-transformers has given a pooling rule."""

from collections.abc import Collection
from pathlib import Path

import gguf

from placement.headers.pooling import read_pooling
from placement.models.convert.recipe import GgufRecipe, TargetTensor, add_dimensions
from placement.models.convert.support import Config, NotConvertibleError, read_json
from placement.models.convert.tokenizer import add_word_pieces

_POOLING = {
    "mean": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "last": gguf.PoolingType.LAST,
}


def describe(writer: gguf.GGUFWriter, folder: Path, config: Config) -> None:
    writer.add_pooling_type(_pooling(folder))
    describe_encoder(writer, folder, config)


def describe_encoder(writer: gguf.GGUFWriter, folder: Path, config: Config) -> None:
    add_dimensions(writer, config)
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    add_word_pieces(writer, folder, config)


def recipe(config: Config, present: Collection[str]) -> GgufRecipe:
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
