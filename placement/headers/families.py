"""The model families that Roost knows, their default values, and their names for config keys."""

from placement.headers.fields import Fields, HeaderError

BERTS = frozenset({"bert", "camembert", "roberta", "xlm-roberta"})
KNOWN = BERTS | {
    "chatglm", "deepseek_v2", "deepseek_v3", "deepseek_v32", "gemma", "gemma2", "gemma3", "gemma4",
    "glm4", "glm4_moe", "glm_moe_dsa", "gpt_oss", "granite", "kimi_k2", "llama", "minimax_m2",
    "ministral3", "mistral", "mixtral", "nemotron_h", "olmo2", "phi3", "qwen2", "qwen2_5_vl",
    "qwen2_moe", "qwen2_vl", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_next",
    "qwen3_vl", "qwen3_vl_moe", "smollm3",
}  # fmt: skip
"""The families whose tensors and caches Roost can work out from a config. For any other it asks the
installed engine, or else guesses on the high side."""

_GEMMA = {"head_dim": 256, "vocab_size": 256_000, "max_position_embeddings": 8192}
DEFAULTS: dict[str, dict[str, object]] = {
    "gemma": _GEMMA | {"tie_word_embeddings": True},
    "gemma2": _GEMMA
    | {"tie_word_embeddings": True, "sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3": {
        "head_dim": 256,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {"sliding_window_pattern": 2},
    "qwen3_next": {"full_attention_interval": 4},
}
"""By family, the default values that `transformers` omits when it writes a config."""
NESTED_DEFAULTS: dict[str, dict[str, object]] = {
    "llama": {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "intermediate_size": 11008,
        "vocab_size": 32000,
    }
}
"""Used in place of `DEFAULTS` inside a multimodal config, where `transformers` omits more."""

TEXT_SECTIONS = ("thinker_config", "text_config", "language_config", "llm_config")
"""Where a multimodal config keeps its language model, outermost first."""

LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
LAYER_KINDS = ("layer_types", "layers_block_type", "hybrid_override_pattern")
WIDTH = ("hidden_size", "n_embd", "d_model", "dim", "n_embed", "model_dim")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
KV_HEADS = (
    *("num_key_value_heads", "multi_query_group_num", "num_kv_heads", "n_head_kv", "kv_n_heads"),
    "num_attention_groups",
)
HEAD_SIZE = ("head_dim", "attention_head_dim", "kv_channels")
VOCAB = ("vocab_size", "padded_vocab_size")
FFN = (
    *("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "ff_intermediate_size"),
    "hidden_dim",
)
SHARED_FFN = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    "shared_intermediate_size",
)
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
EXPERTS_USED = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k")
CONTEXT = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_sequence_length", "model_max_length"),
)
PER_LAYER = (*HEADS, *KV_HEADS, *FFN, *EXPERTS, *EXPERTS_USED, "moe_intermediate_size")
"""Keys that some families give as a list, with a value for each layer."""

_SPEECH_KEYS = ("num_mel_bins", "num_feat_extract_layers", "input_feat_per_channel", "mel_bins")
_OTHER_SERVER = "; Roost's own engines run models that generate, embed or rank text"


class OtherKindError(HeaderError):
    """The config is valid, but describes something other than a language model."""


def refuse_other_kinds(keys: Fields, family: str) -> None:
    """Raises `OtherKindError` for a speech, encoder-decoder or image model."""
    architectures = str(keys.get("architectures"))
    if any(map(keys.get, _SPEECH_KEYS)) or "ForCTC" in architectures or "Speech" in architectures:
        raise OtherKindError(f"{family} is a speech model{_OTHER_SERVER}")
    if any(map(keys.get, ("is_encoder_decoder", "decoder_layers", "num_decoder_layers"))):
        raise OtherKindError(f"{family} is an encoder-decoder model{_OTHER_SERVER}")
    if keys.get("num_channels") and not any(map(keys.get, VOCAB)):
        raise OtherKindError(f"{family} is an image model{_OTHER_SERVER}")


def is_bidirectional(keys: Fields, family: str) -> bool:
    """Whether every token attends to the whole text, so that the model keeps no cache."""
    return (
        ("bert" in family and not keys.get("is_decoder"))
        or family in BERTS
        or keys.get("type_vocab_size") is not None
        or "ForMaskedLM" in str(keys.get("architectures"))
        or keys.get("is_causal") is False
        or keys.get("use_bidirectional_attention") is True
    )
