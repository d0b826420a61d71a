"""Writes stand-in models: loadable GGUF files with real tensor sizes and meaningless weights.

Memory use and speed depend on a tensor's size and type, not on its values, so `roost selftest` and
`roost doctor` use these in place of downloads. An unfilled file is sparse and takes almost no disk.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFWriter, TokenType
from gguf import GGMLQuantizationType as Q

from placement.hardware.named_models import NAMED_MODELS
from placement.headers.config import Config

Tensor = tuple[str, tuple[int, ...]]  # dimensions in ggml order: the row length comes first


@dataclass(frozen=True)
class StandinSpec:
    arch: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    context: int
    tied: bool = False
    keys: dict[str, int] = field(default_factory=dict)
    weight_type: str = "Q4_K"
    """Q4_K or Q4_0."""


def moe(count: int, used: int, ffn: int) -> dict[str, int]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": ffn}


MLA = {
    "leading_dense_block_count": 1,
    "attention.q_lora_rank": 0,
    "expert_shared_count": 2,
    "attention.kv_lora_rank": 512,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "rope.dimension_count": 64,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
}
DELTA_NET = {
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 4096,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
}
WINDOW = "attention.sliding_window"


def named(name: str, arch: str) -> StandinSpec:
    """One of `NAMED_MODELS`, as llama.cpp's architecture `arch`."""
    config = Config(NAMED_MODELS[name])
    dims, tied = config.dims, bool(config.keys.get("tie_word_embeddings"))
    keys = moe(dims.experts, dims.experts_used, dims.expert_ffn) if dims.experts else {}
    return StandinSpec(
        *(arch, config.layers, dims.width, dims.heads, dims.kv_heads, dims.key_length),
        *(config.dense_ffn(), dims.vocab, config.layout().train_context, tied),
        keys=keys | ({WINDOW: dims.window} if dims.window else {}),
    )


SHAPES = {
    "llama3.2-1b": named("llama-3.2-1b", "llama"),
    "llama3.2-3b": named("llama-3.2-3b", "llama"),
    "llama3.1-8b": named("llama-3.1-8b", "llama"),
    "llama3.3-70b": named("llama-3.3-70b", "llama"),
    "qwen2.5-32b": replace(named("qwen2.5-32b", "qwen2"), context=131072),  # The base model's.
    "qwen3-30b-a3b": named("qwen3-30b-a3b", "qwen3moe"),
    "gemma3-12b": named("gemma-3-12b", "gemma3"),
    "gpt-oss-20b": named("gpt-oss-20b", "gpt-oss"),
    "deepseek-v2-lite": StandinSpec(
        "deepseek2", 27, 2048, 16, 1, 192, 10944, 102400, 163840, keys=moe(64, 6, 1408) | MLA
    ),
    "qwen3.5-9b": StandinSpec(
        "qwen35", 32, 4096, 16, 4, 256, 12288, 248320, 262144, keys=DELTA_NET
    ),
    "tiny": StandinSpec("llama", 4, 256, 4, 2, 64, 1024, 2048, 8192),
}


def attention(s: StandinSpec, layer: int) -> Iterator[Tensor]:
    d, q, kv = s.width, s.heads * s.head_dim, s.kv_heads * s.head_dim
    if s.arch == "deepseek2":
        yield "attn_q.weight", (d, q)
        yield "attn_kv_a_norm.weight", (512,)
        yield "attn_kv_a_mqa.weight", (d, 576)
        yield "attn_k_b.weight", (128, 512, s.heads)
        yield "attn_v_b.weight", (512, 128, s.heads)
        yield "attn_output.weight", (128 * s.heads, d)
        return
    if s.arch == "qwen35" and (layer + 1) % 4:
        yield from [("attn_qkv.weight", (d, 8192)), ("attn_gate.weight", (d, 4096))]
        yield from [("ssm_conv1d.weight", (4, 8192)), ("ssm_dt.bias", (32,)), ("ssm_a", (32,))]
        yield from [("ssm_beta.weight", (d, 32)), ("ssm_alpha.weight", (d, 32))]
        yield from [("ssm_norm.weight", (128,)), ("ssm_out.weight", (4096, d))]
        return
    yield "attn_q.weight", (d, 2 * q if s.arch == "qwen35" else q)
    yield from [("attn_k.weight", (d, kv)), ("attn_v.weight", (d, kv))]
    yield "attn_output.weight", (q, d)
    if s.arch in ("qwen2", "gpt-oss"):
        yield from [("attn_q.bias", (q,)), ("attn_k.bias", (kv,)), ("attn_v.bias", (kv,))]
    if s.arch in ("qwen3moe", "gemma3", "qwen35"):
        yield from [("attn_q_norm.weight", (s.head_dim,)), ("attn_k_norm.weight", (s.head_dim,))]
    if s.arch == "gpt-oss":
        yield from [("attn_output.bias", (d,)), ("attn_sinks.weight", (s.heads,))]


def feed_forward(s: StandinSpec, layer: int) -> Iterator[Tensor]:
    def mlp(suffix: str, size: int, *experts: int) -> Iterator[Tensor]:
        for name in ("gate", "up", "down"):
            dims = (size, s.width) if name == "down" else (s.width, size)
            yield f"ffn_{name}{suffix}.weight", dims + experts
            if s.arch == "gpt-oss":
                yield f"ffn_{name}{suffix}.bias", dims[1:] + experts

    count = s.keys.get("expert_count", 0)
    if not count or layer < s.keys.get("leading_dense_block_count", 0):
        yield from mlp("", s.ffn)
        return
    size = s.keys["expert_feed_forward_length"]
    yield "ffn_gate_inp.weight", (s.width, count)
    if s.arch == "gpt-oss":
        yield "ffn_gate_inp.bias", (count,)
    yield from mlp("_exps", size, count)
    if shared := s.keys.get("expert_shared_count"):
        yield from mlp("_shexp", size * shared)


def tensors(s: StandinSpec) -> Iterator[Tensor]:
    yield from [("token_embd.weight", (s.width, s.vocab)), ("output_norm.weight", (s.width,))]
    if not s.tied:
        yield "output.weight", (s.width, s.vocab)
    norms = {
        "gemma3": ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"),
        "gpt-oss": ("attn_norm", "post_attention_norm"),
        "qwen35": ("attn_norm", "post_attention_norm"),
    }.get(s.arch, ("attn_norm", "ffn_norm"))
    for layer in range(s.layers):
        block = [(f"{norm}.weight", (s.width,)) for norm in norms]
        for name, dims in (*block, *attention(s, layer), *feed_forward(s, layer)):
            yield f"blk.{layer}.{name}", dims


def quantization(s: StandinSpec, name: str, dims: tuple[int, ...]) -> Q:
    if len(dims) == 1 or name.endswith("bias") or "gate_inp" in name or "conv1d" in name:
        return Q.F32
    return Q[s.weight_type] if dims[0] % 256 == 0 else Q.Q4_0


def weights(name: str, kind: Q, size: int, rng: np.random.Generator) -> bytes:
    """Small zero-mean values, so that activations stay finite through every layer."""
    if kind == Q.F32:
        centre = 1.0 if "norm" in name else -1.0 if name.endswith("ssm_a") else 0.0
        return rng.normal(centre, 0.02, size // 4).astype(np.float32).tobytes()
    block = GGML_QUANT_SIZES[kind][1]
    blocks = rng.integers(0, 256, (min(size // block, 30011), block), dtype=np.uint8)
    scales = np.array([1e-4, 7.5e-4] if kind == Q.Q4_K else [4e-3], np.float16).view(np.uint8)
    blocks[:, : len(scales)] = scales
    if kind == Q.Q4_0:
        blocks[::2, 1] |= 0x80  # alternate the sign of the scale
    return (blocks.tobytes() * math.ceil(size / blocks.size))[:size]


def add_metadata(writer: GGUFWriter, s: StandinSpec) -> None:
    keys = {
        "block_count": s.layers,
        "context_length": s.context,
        "embedding_length": s.width,
        "feed_forward_length": s.ffn,
        "vocab_size": s.vocab,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "rope.dimension_count": s.head_dim,
    }
    for key, value in (keys | s.keys).items():
        writer.add_uint32(f"{s.arch}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    if s.arch == "qwen35":
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    special = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]
    types = [TokenType.UNKNOWN] + [TokenType.CONTROL] * 2 + [TokenType.BYTE] * 256
    words = s.vocab - len(special)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(special + [f"\u2581w{i}" for i in range(words)])
    writer.add_token_types(types + [TokenType.NORMAL] * words)
    writer.add_token_scores([0.0] * s.vocab)


def write(s: StandinSpec, path: Path, fill: bool) -> None:
    writer = GGUFWriter(path, s.arch)
    add_metadata(writer, s)
    layout = []
    for name, dims in tensors(s):
        kind = quantization(s, name, dims)
        per_block, block_bytes = GGML_QUANT_SIZES[kind]
        size = math.prod(dims) // per_block * block_bytes
        writer.add_tensor_info(name, dims[::-1], np.dtype(np.float32), size, raw_dtype=kind)
        layout.append((name, kind, size))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    rng = np.random.default_rng(0)
    with path.open("r+b") as file:
        offset = GGUFWriter.ggml_pad(path.stat().st_size, 32)
        for name, kind, size in layout:
            if fill:
                file.seek(offset)
                file.write(weights(name, kind, size, rng))
            offset += GGUFWriter.ggml_pad(size, 32)
        file.truncate(offset)
