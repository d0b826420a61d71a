"""Lists the tensors that a `config.json` implies, and works out their sizes as a GGUF file.

This lets Roost plan for a model whose weights are absent, or not converted yet.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fit.shape import ModelShape
from placement.headers.config import Config, Mixer
from placement.headers.families import BERTS
from placement.headers.fields import HeaderError
from placement.headers.gguf_file import BY_NAME, GgmlType
from placement.headers.layout import End, Weight, assemble

GUESS_MARGIN = 1.15
"""The factor by which weights are overestimated when a config is not fully understood."""
TOWER_WIDTH = ("embed_dim", "hidden_size", "vt_hidden_size", "width")

_RolesAndDims = Iterator[tuple[str, tuple[int, ...]]]


class ImpliedTensor(NamedTuple):
    place: int | End
    role: str
    """The tensor's GGUF name, such as `attn_v`. Norms and biases are all called `vectors`."""
    dims: tuple[int, ...]
    """The row length comes first."""

    @property
    def expert(self) -> bool:
        return self.role.endswith("_exps")


def implied_tensors(config: Config) -> Iterator[ImpliedTensor]:
    width, vocab = config.dims.width, config.dims.vocab
    bert = config.family in BERTS
    tied = config.generates and config.keys.get("tie_word_embeddings")
    if not tied:
        yield ImpliedTensor(End.INPUT, "token_embd", (width, vocab))
    if config.generates:
        yield ImpliedTensor(End.TIED if tied else End.OUTPUT, "output", (width, vocab))
    if bert:
        positions = config.size("max_position_embeddings")
        yield ImpliedTensor(End.INPUT, "vectors", (width * (positions + 4),))
    if extra := config.size("hidden_size_per_layer_input"):
        # Gemma's small models look up one more embedding for each layer.
        rows = config.size("vocab_size_per_layer_input") + 3 * width
        yield ImpliedTensor(End.INPUT, "token_embd", (extra * config.layers, rows))
    yield ImpliedTensor(End.OUTPUT, "vectors", (width,))
    for layer, mixer in enumerate(config.mixers):
        parts = [("vectors", (width * (9 if bert else 2),)), *_mixer(config, mixer)]
        # Nemotron-H's layers either mix tokens or feed forward.
        if config.family != "nemotron_h" or mixer is Mixer.NONE:
            parts += _feed_forward(config, layer)
        yield from (ImpliedTensor(layer, role, dims) for role, dims in parts)


def tower_values(config: Config) -> int:
    """The parameter count of the image and audio encoders, with their output projections."""
    values = 0
    if (vision := config.tower("vision_config")).values:
        width = vision.number(*TOWER_WIDTH, default=1024)
        ffn = vision.number("intermediate_size", "vt_intermediate_size", default=4 * width)
        matrices = 3 if config.family in ("gemma4", "qwen2_5_vl", "mistral") else 2
        block = 4 * width * width + matrices * width * ffn
        merged = width * vision.number("spatial_merge_size", default=1) ** 2
        deep = vision.get("deepstack_visual_indexes")
        projections = 1 + (len(deep) if isinstance(deep, list) else 0)
        layers = vision.number(
            "num_hidden_layers", "depth", "vt_num_hidden_layers", "layers", default=24
        )
        values += layers * block + projections * merged * (merged + config.dims.width)
    if (audio := config.tower("audio_config")).values:
        # Assume a conformer, whose block is twice the size of a transformer's.
        block = 24 * audio.number("hidden_size", "d_model", default=1280) ** 2
        keys = ("num_hidden_layers", "encoder_layers", "conf_num_hidden_layers")
        values += audio.number(*keys, default=32) * block
    return values


def _mixer(config: Config, mixer: Mixer) -> _RolesAndDims:
    width, heads = config.dims.width, config.dims.heads
    if mixer is Mixer.RECURRENT:
        inner, channels, _ = config.recurrent()
        gates = 2 * config.size("linear_num_value_heads") or config.size("mamba_num_heads")
        yield "ssm_in", (width, channels + inner + gates)
        yield "ssm_out", (inner, width)
        yield "vectors", (channels * config.conv_kernel(),)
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


def _latent_attention(config: Config) -> _RolesAndDims:
    width, heads, rank = config.dims.width, config.dims.heads, config.dims.value_length
    plain, value = config.size("qk_nope_head_dim"), config.size("v_head_dim", "qk_nope_head_dim")
    if query_rank := config.size("q_lora_rank"):
        yield "attn_q_a", (width, query_rank)
    yield "attn_q", (query_rank or width, heads * (plain + config.size("qk_rope_head_dim")))
    yield "attn_kv_a_mqa", (width, config.dims.key_length)
    yield "attn_kv_b", (rank, heads * (plain + value))
    yield "attn_output", (heads * value, width)
    if index := config.dims.index_length:
        yield "indexer", (query_rank or width, index * config.size("index_n_heads"))


def _feed_forward(config: Config, layer: int) -> _RolesAndDims:
    dims = config.dims

    def network(suffix: str, size: int, width: int = dims.width, *experts: int) -> _RolesAndDims:
        if config.family != "nemotron_h" and config.family not in BERTS:
            yield f"ffn_gate{suffix}", (width, size, *experts)
        yield f"ffn_up{suffix}", (width, size, *experts)
        yield f"ffn_down{suffix}", (size, width, *experts)

    if not config.is_sparse(layer):
        shares_kv = layer >= config.layers - config.size("num_kv_shared_layers")
        doubled = shares_kv and config.keys.get("use_double_wide_mlp")
        yield from network("", config.dense_ffn() * (2 if doubled else 1))
        return
    yield "vectors", (dims.width * dims.experts,)
    # Latent experts work on a narrower projection of each token.
    if latent := config.size("moe_latent_size", "routed_expert_hidden_size"):
        yield "ffn_latent", (dims.width, 2 * latent)
    yield from network("_exps", dims.expert_ffn, latent or dims.width, dims.experts)
    if shared := config.shared_ffn():
        yield from network("_shexp", shared)
    if config.family == "gpt_oss":
        yield "bias_exps", ((2 * dims.expert_ffn + dims.width) * dims.experts,)


WEIGHT_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")
_SMALL_BLOCKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
"""The type that `llama-quantize` falls back on when a row's length is not a multiple of 256."""


def shape_as_gguf(
    config: Mapping[str, Any], weight_type: str, from_engine: Mapping[str, Any] | None = None
) -> ModelShape:
    """The shape that llama.cpp would see if the model were converted to `weight_type`."""
    if weight_type.upper() not in WEIGHT_TYPES:
        raise HeaderError(f"no weight type {weight_type!r}; use one of {', '.join(WEIGHT_TYPES)}")
    model = Config(config, from_engine)
    weights = []
    for tensor in implied_tensors(model):
        kind = _tensor_type(model, tensor, weight_type.upper())
        repacks = kind.repacks(tensor.dims) and tensor.role != "token_embd"
        size = int(kind.size_bytes(tensor.dims) * (1 if model.known else GUESS_MARGIN))
        weights.append(Weight(tensor.place, size, tensor.expert, repacks, kind.tiled))
    # A config omits the tokenizer, so assume the largest common kind: two merges a token.
    merges = 0 if model.family in BERTS else 2 * model.dims.vocab
    unigram = model.family in ("camembert", "xlm-roberta")
    shape = replace(assemble(model.layout(), weights), merges=merges, unigram=unigram)
    return replace(shape, weights_from="config" if model.known else "guess")


def _tensor_type(model: Config, tensor: ImpliedTensor, weight_type: str) -> GgmlType:
    if len(tensor.dims) == 1:
        return BY_NAME["F32"]
    if tensor.expert and model.family == "gpt_oss":
        return BY_NAME["MXFP4"]
    name = weight_type.removesuffix("_M")
    mixed = name != weight_type and tensor.role.startswith(("attn_v", "ffn_down"))
    if name.startswith(("Q4", "Q5")) and (
        tensor.role == "output" or (mixed and _gets_more_bits(tensor, model.layers))
    ):
        name = "Q6_K"
    if tensor.dims[0] % BY_NAME[name].block_values:
        name = _SMALL_BLOCKS.get(name, name)
    return BY_NAME["F16" if tensor.dims[0] % BY_NAME[name].block_values else name]


def _gets_more_bits(tensor: ImpliedTensor, layers: int) -> bool:
    """The `_M` types give more bits to the outer eighths of the layers and every third between."""
    layer, eighth = tensor.place, layers // 8
    return isinstance(layer, int) and (
        layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    )
