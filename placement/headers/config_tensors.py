"""The tensors that a config implies, for a model whose files are not at hand."""

from collections.abc import Iterator
from typing import NamedTuple

from placement.headers.config import ENCODERS, Config, Mixer
from placement.headers.layout import End

_Named = Iterator[tuple[str, tuple[int, ...]]]


class Implied(NamedTuple):
    place: int | End
    role: str
    """As in GGUF, such as `attn_v` or `ffn_down_exps`. Norms and biases are one `vectors`."""
    dims: tuple[int, ...]
    """The row length comes first."""

    @property
    def expert(self) -> bool:
        return self.role.endswith("_exps")


def implied_tensors(config: Config) -> Iterator[Implied]:
    width, vocab = config.dims.width, config.dims.vocab
    if config.family in ENCODERS:
        yield Implied(End.INPUT, "token_embd", (width, vocab))
        yield Implied(End.INPUT, "vectors", (width * (config.size("max_position_embeddings") + 4),))
    elif config.keys.get("tie_word_embeddings"):
        yield Implied(End.TIED, "output", (width, vocab))
    else:
        yield Implied(End.INPUT, "token_embd", (width, vocab))
        yield Implied(End.OUTPUT, "output", (width, vocab))
    yield Implied(End.OUTPUT, "vectors", (width,))
    for layer, mixer in enumerate(config.mixers):
        parts = [
            ("vectors", (width * (9 if config.family in ENCODERS else 2),)),
            *_mixer(config, mixer),
        ]
        # Nemotron-H's layers either mix tokens or feed forward.
        if config.family != "nemotron_h" or mixer is Mixer.NONE:
            parts += _feed_forward(config, layer)
        yield from (Implied(layer, role, dims) for role, dims in parts)


def vision_values(config: Config) -> int:
    """The parameters of the image encoder and of its link to the language model."""
    vision = config.top.section("vision_config")
    if not vision.values:
        return 0
    width = vision.number("embed_dim", "hidden_size", default=1024)
    ffn = vision.number("intermediate_size", default=4 * width)
    matrices = 3 if config.family in ("gemma4", "qwen2_5_vl", "mistral") else 2
    block = 4 * width * width + matrices * width * ffn
    merged = width * vision.number("spatial_merge_size", default=1) ** 2
    link = merged * (merged + config.dims.width)
    return vision.number("num_hidden_layers", "depth", default=24) * block + link


def _mixer(config: Config, mixer: Mixer) -> _Named:
    width, heads = config.dims.width, config.dims.heads
    if mixer is Mixer.RECURRENT:
        inner, channels, _ = config.recurrent()
        gates = 2 * config.size("linear_num_value_heads") or config.size("mamba_num_heads")
        yield "ssm_in", (width, channels + inner + gates)
        yield "ssm_out", (inner, width)
        yield "vectors", (channels * config.size("linear_conv_kernel_dim", "conv_kernel"),)
    elif config.dims.latent:
        yield from _latent_attention(config)
    elif mixer is not Mixer.NONE:
        count, size = config.heads(mixer)
        gated = Mixer.RECURRENT in config.mixers and config.family != "nemotron_h"
        yield "attn_q", (width, heads * size * (2 if gated else 1))
        yield "attn_k", (width, count * size)
        if not (mixer is Mixer.FULL and config.keys.get("attention_k_eq_v")):
            yield "attn_v", (width, count * size)
        yield "attn_output", (heads * size, width)


def _latent_attention(config: Config) -> _Named:
    width, heads, rank = config.dims.width, config.dims.heads, config.dims.value_length
    plain, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    if query_rank := config.size("q_lora_rank"):
        yield "attn_q_a", (width, query_rank)
    yield "attn_q", (query_rank or width, heads * (plain + config.size("qk_rope_head_dim")))
    yield "attn_kv_a_mqa", (width, config.dims.key_length)
    yield "attn_kv_b", (rank, heads * (plain + value))
    yield "attn_output", (heads * value, width)


def _feed_forward(config: Config, layer: int) -> _Named:
    dims = config.dims

    def network(suffix: str, size: int, *experts: int) -> _Named:
        if config.family != "nemotron_h" and config.family not in ENCODERS:
            yield f"ffn_gate{suffix}", (dims.width, size, *experts)
        yield f"ffn_up{suffix}", (dims.width, size, *experts)
        yield f"ffn_down{suffix}", (size, dims.width, *experts)

    if not config.is_sparse(layer):
        yield from network("", config.dense_ffn())
        return
    yield "vectors", (dims.width * dims.experts,)
    yield from network("_exps", dims.expert_ffn, dims.experts)
    if shared := config.shared_ffn():
        yield from network("_shexp", shared)
    if config.family == "gpt_oss":
        yield "bias_exps", ((2 * dims.expert_ffn + dims.width) * dims.experts,)
