"""Works out a model's shape from its GGUF headers, following how llama.cpp loads it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import BinaryIO

from fit.shape import Dimensions, ModelShape
from placement.headers.fields import MAX_LAYERS, Fields, HeaderError
from placement.headers.gguf_file import GgufHeader, GgufTensor, read_header
from placement.headers.layout import Cache, End, Layout, Weight, assemble

_CACHELESS = frozenset({
    "bert", "eurobert", "gemma-embedding", "jina-bert-v2", "jina-bert-v3", "modern-bert",
    "neo-bert", "nomic-bert", "nomic-bert-moe", "t5encoder",
})  # fmt: skip
_WINDOW_PERIODS = {
    "afmoe": 4, "cohere2": 4, "exaone4": 4, "gemma2": 2, "gemma3": 6, "gemma3n": 5, "gemma4": 6,
    "gpt-oss": 2, "llama4": 4, "olmo2": 4,
}  # fmt: skip
"""By architecture, N such that every Nth layer has full attention and the rest a sliding window.
llama.cpp ignores the window of an architecture that is not listed."""
_DEFAULT_WINDOWS = {"gemma2": 4096, "llama4": 8192}
_KNOWN = _CACHELESS | _WINDOW_PERIODS.keys() | {
    "apertus", "arcee", "baichuan", "bailingmoe", "bailingmoe2", "bloom", "chatglm", "command-r",
    "dbrx", "deci", "deepseek", "deepseek2", "dots1", "ernie4_5", "ernie4_5-moe", "exaone",
    "falcon", "falcon-h1", "gemma", "glm4", "glm4moe", "gpt2", "gptneox", "granite",
    "granitehybrid", "granitemoe", "hunyuan-dense", "hunyuan-moe", "internlm2", "jamba", "lfm2",
    "lfm2moe", "llama", "mamba", "mamba2", "minicpm", "minimax-m2", "mistral3", "mpt", "nemotron",
    "nemotron_h", "nemotron_h_moe", "olmo", "olmoe", "phi2", "phi3", "phimoe", "qwen", "qwen2",
    "qwen2moe", "qwen2vl", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3next", "qwen3vl",
    "qwen3vlmoe", "seed_oss", "smollm3", "stablelm", "starcoder", "starcoder2",
}  # fmt: skip

_POOLINGS = {0: "none", 1: "mean", 2: "cls", 3: "last", 4: "rank"}
_BLOCK = re.compile(r"(?:enc\.|dec\.)?blk\.([0-9]{1,6})\.(\w+)")
_EXPERTS = re.compile(r"ffn_(up|down|gate|gate_up)_(ch)?exps")
_INPUTS = ("token_embd.", "token_types.", "position_embd.", "per_layer_token_embd.")


def read_gguf(shards: Sequence[BinaryIO]) -> ModelShape:
    """The shape of a model from all of its shards, in order."""
    headers = [read_header(shard) for shard in shards]
    declared = headers[0].fields().number("split.count", default=1) or 1
    if declared != len(headers):
        raise HeaderError(f"the model has {declared} shards, and {len(headers)} were found")
    tensors = [tensor for header in headers for tensor in header.tensors]
    layout = _layout(headers[0], tensors)
    weights = list(_weights(tensors, layout))
    ends = (*takewhile(_is_copied, weights), *takewhile(_is_copied, reversed(weights)))
    end_bytes = sum(weight.size_bytes for weight in ends) if len(ends) < len(weights) else 0
    merges = _length(headers[0].values.get("tokenizer.ggml.merges"))
    unigram = headers[0].values.get("tokenizer.ggml.model") == "t5"
    shape = assemble(layout, weights)
    return replace(shape, repack_end_bytes=end_bytes, merges=merges, unigram=unigram)


def _is_copied(weight: Weight) -> bool:
    """Whether llama.cpp keeps only a repacked copy. Tied embeddings are also read in place."""
    return weight.repacks and weight.place is not End.TIED


def _weights(tensors: list[GgufTensor], layout: Layout) -> Iterator[Weight]:
    tied = layout.architecture not in _CACHELESS and all(t.name != "output.weight" for t in tensors)
    for name, dims, kind in tensors:
        size, repacks = kind.size_bytes(dims), kind.repacks(dims)
        if match := _BLOCK.match(name):
            yield Weight(int(match[1]), size, bool(_EXPERTS.match(match[2])), repacks, kind.tiled)
        elif tied and name == "token_embd.weight":
            yield Weight(End.TIED, size, repacks=repacks)
        elif name.startswith(_INPUTS):
            yield Weight(End.INPUT, size)
        else:
            yield Weight(End.OUTPUT, size, repacks=repacks)


def _layout(header: GgufHeader, tensors: list[GgufTensor]) -> Layout:
    architecture = header.fields().text("general.architecture")
    if not architecture:
        raise HeaderError("the GGUF header names no architecture; is it a model's first shard?")
    if architecture == "clip":
        raise HeaderError("this GGUF file is a projector; list it as a model's `projector`")
    if header.fields().text("general.type") == "adapter":
        raise HeaderError("this GGUF file is a LoRA adapter; list it as a model's `lora`")
    keys = header.fields(f"{architecture}.")
    layers = keys.number("block_count", limit=MAX_LAYERS)
    dims = _dimensions(header, keys, architecture, tensors)
    parts: dict[int, set[str]] = defaultdict(set)
    for tensor in tensors:
        if match := _BLOCK.match(tensor.name):
            parts[int(match[1])].add(match[2])
    cacheless = architecture in _CACHELESS
    pooling = _POOLINGS.get(keys.number("pooling_type", default=-1), "")
    if any(tensor.name.startswith("cls.") for tensor in tensors):
        pooling = "rank"
    return Layout(
        architecture=architecture,
        known=architecture in _KNOWN,
        encoder=cacheless or pooling not in ("", "none"),
        pooling=pooling,
        train_context=keys.number("context_length"),
        dims=dims,
        caches=tuple([Cache()] * layers if cacheless else _caches(keys, architecture, dims, parts)),
    )


def _dimensions(
    header: GgufHeader, keys: Fields, architecture: str, tensors: list[GgufTensor]
) -> Dimensions:
    layers, width = keys.number("block_count"), keys.number("embedding_length")
    heads = max(1, *keys.per_layer("attention.head_count", layers, 0))
    ffn = max(keys.per_layer("feed_forward_length", layers, 4 * width))
    experts = keys.number("expert_count", default=0)
    if experts:
        # `feed_forward_length` may match no tensor here, so measure the dense and shared ones.
        dense = [t.dims[-1] for t in tensors if t.name.endswith(("up.weight", "up_shexp.weight"))]
        expert_ffn = max(keys.per_layer("expert_feed_forward_length", layers, 0)) or ffn
        ffn = max(dense, default=0)
    window = keys.number("attention.sliding_window", default=_DEFAULT_WINDOWS.get(architecture, 0))
    groups = keys.number("ssm.group_count", default=0)
    state = keys.number("ssm.state_size", default=0)
    return Dimensions(
        width=width,
        vocab=_length(header.values.get("tokenizer.ggml.tokens"))
        or keys.number("vocab_size", default=0),
        heads=heads,
        kv_heads=max(1, *keys.per_layer("attention.head_count_kv", layers, heads)),
        key_length=keys.number("attention.key_length", default=width // heads),
        value_length=keys.number("attention.value_length", default=width // heads),
        latent=keys.number("attention.key_length_mla", default=0) > 0,
        window=window if architecture in _WINDOW_PERIODS else 0,
        ffn=ffn,
        experts=experts,
        experts_used=max(keys.per_layer("expert_used_count", layers, 0)),
        expert_ffn=expert_ffn if experts else 0,
        state_width=keys.number("ssm.inner_size", default=0) + 2 * groups * state,
    )


def _caches(
    keys: Fields, architecture: str, dims: Dimensions, parts: dict[int, set[str]]
) -> Iterator[Cache]:
    layers = keys.number("block_count")
    kv_heads = keys.per_layer("attention.head_count_kv", layers, dims.heads)
    windowed = _windowed(keys, architecture, layers) if dims.window else [False] * layers
    state = _state_values(keys, dims)
    # The last blocks have no cache if they are for multi-token prediction, which is not run, or if
    # they share an earlier block's cache.
    with_cache = layers - keys.number("nextn_predict_layers", default=0)
    with_cache -= keys.number("attention.shared_kv_layers", default=0)
    for index in range(layers):
        recurrent = any(part.startswith(("ssm_", "shortconv", "time_mix")) for part in parts[index])
        attends = not recurrent or architecture == "falcon-h1" or "attn_output" in parts[index]
        heads = kv_heads[index] if attends and index < with_cache else 0
        suffix = "_swa" if windowed[index] else ""
        key_length = keys.number(f"attention.key_length{suffix}", default=dims.key_length)
        value_length = keys.number(f"attention.value_length{suffix}", default=dims.value_length)
        yield Cache(
            keys=heads * key_length,
            values=0 if dims.latent else heads * value_length,
            windowed=windowed[index],
            state=state if recurrent else 0,
        )


def _windowed(keys: Fields, architecture: str, layers: int) -> list[bool]:
    key = "attention.sliding_window_pattern"
    if isinstance(keys.get(key), list):
        return [bool(flag) for flag in keys.items(key, layers)]
    period = keys.number(key, default=_WINDOW_PERIODS[architecture])
    return [period == 0 or (index + 1) % period > 0 for index in range(layers)]


def _state_values(keys: Fields, dims: Dimensions) -> int:
    if head := keys.number("wkv.head_size", default=0):
        return dims.width * (head + keys.number("token_shift_count", default=2))
    if history := keys.number("shortconv.l_cache", default=0):
        return dims.width * (history - 1)
    history = max(0, keys.number("ssm.conv_kernel", default=0) - 1)
    inner, size = keys.number("ssm.inner_size", default=0), keys.number("ssm.state_size", default=0)
    if not inner:
        # Linear attention of an unknown kind: a square state for each head.
        return dims.heads * dims.key_length * (dims.key_length + 9)
    return history * dims.state_width + inner * size


def _length(value: object) -> int:
    return len(value) if isinstance(value, range) else 0
