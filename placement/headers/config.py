"""A Hugging Face `config.json`: the model's dimensions, and what each layer remembers."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from fit.shape import Dimensions
from placement.headers.fields import MAX_LAYERS, Fields, HeaderError
from placement.headers.layout import Cache, Layout

_GEMMA = {"head_dim": 256, "vocab_size": 256_000, "max_position_embeddings": 8192}
_DEFAULTS: dict[str, dict[str, object]] = {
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
"""Values that `transformers` leaves out of the files that it writes."""
ENCODERS = frozenset({"bert", "camembert", "roberta", "xlm-roberta"})
_KNOWN = ENCODERS | {
    "deepseek_v2", "deepseek_v3", "gemma", "gemma2", "gemma3", "gemma4", "glm4", "glm4_moe",
    "gpt_oss", "granite", "kimi_k2", "llama", "ministral3", "mistral", "mixtral", "nemotron_h",
    "olmo2", "phi3", "qwen2", "qwen2_5_vl", "qwen2_moe", "qwen2_vl", "qwen3", "qwen3_5",
    "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe", "smollm3",
}  # fmt: skip


class Mixer(Enum):
    """How a layer mixes tokens."""

    FULL = auto()
    WINDOW = auto()
    RECURRENT = auto()
    NONE = auto()


_LAYER_TYPES = {
    "sliding_attention": Mixer.WINDOW,
    "linear_attention": Mixer.RECURRENT,
    "M": Mixer.RECURRENT,
    "-": Mixer.NONE,
    "E": Mixer.NONE,
}


class Config:
    """The language model in a config, with its family's defaults filled in."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if not isinstance(config, Mapping):
            raise HeaderError("config.json must hold a JSON object")
        self.top = Fields(config, "config.json")
        nested = self.top.section("text_config")
        self.family = (nested.text("model_type") or self.top.text("model_type")).removesuffix(
            "_text"
        )
        if not self.family:
            raise HeaderError("config.json has no model_type; is it a model's config?")
        given = {k: v for k, v in {**config, **nested.values}.items() if v is not None}
        self.keys = Fields(_DEFAULTS.get(self.family, {}) | given, "config.json")
        self.layers = self.keys.number("num_hidden_layers", "n_layer", "n_layers", limit=MAX_LAYERS)
        self.known = self.family in _KNOWN
        self.mixers = self._mixers()
        self.dims = self._dimensions()

    def size(self, *keys: str) -> int:
        """The first of the keys that is set, or 0."""
        return self.keys.number(*keys, default=0)

    def layout(self) -> Layout:
        ranks = "SequenceClassification" in str(self.top.get("architectures"))
        context = self.keys.number("max_position_embeddings", "n_positions", default=0) or 2048
        # RoBERTa's positions start after the padding token's.
        context -= 2 if self.family in ENCODERS and self.family != "bert" and context > 2 else 0
        return Layout(
            architecture=self.family,
            known=self.known,
            encoder=self.family in ENCODERS or ranks,
            pooling="rank" if ranks else "",
            train_context=context,
            dims=self.dims,
            caches=tuple(self._cache(mixer) for mixer in self.mixers),
        )

    def heads(self, mixer: Mixer) -> tuple[int, int]:
        """The number and the size of a layer's KV heads."""
        count = self.size("num_key_value_heads") or self._query_heads()
        size = self.size("head_dim", "attention_head_dim") or self._width() // self._query_heads()
        if mixer is Mixer.FULL:
            count = self.size("num_global_key_value_heads") or count
            size = self.size("global_head_dim") or size
        return count, size

    def recurrent(self) -> tuple[int, int, int]:
        """A recurrent layer's inner width, its convolution's channels, and its state's size."""
        if size := self.size("linear_key_head_dim"):
            inner = self.size("linear_num_value_heads") * self.size("linear_value_head_dim")
            return inner, inner + 2 * self.size("linear_num_key_heads") * size, size
        inner = self.size("mamba_num_heads") * self.size("mamba_head_dim")
        size = self.size("ssm_state_size")
        return inner, inner + 2 * self.size("n_groups") * size, size

    def is_sparse(self, layer: int) -> bool:
        """Whether the layer has routed experts."""
        if pattern := self.keys.get("hybrid_override_pattern"):
            return isinstance(pattern, str) and pattern[layer : layer + 1] == "E"
        dense = self.keys.get("mlp_only_layers")
        return (
            self.size("num_local_experts", "num_experts", "n_routed_experts") > 0
            and layer >= self.size("first_k_dense_replace")
            and (layer + 1) % (self.size("decoder_sparse_step") or 1) == 0
            and not (isinstance(dense, list) and layer in dense)
        )

    def dense_ffn(self) -> int:
        return self.size("intermediate_size", "n_inner", "ffn_dim") or 4 * self._width()

    def shared_ffn(self) -> int:
        """The width of the feed-forward network that runs beside the routed experts."""
        if self.keys.get("enable_moe_block"):
            return self.dense_ffn()
        return self.size(
            "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"
        ) or self.size("n_shared_experts") * self.size("moe_intermediate_size")

    def _width(self) -> int:
        return self.keys.number("hidden_size", "n_embd", "d_model")

    def _query_heads(self) -> int:
        return self.keys.number("num_attention_heads", "n_head", "n_heads")

    def _mixers(self) -> list[Mixer]:
        layers = range(self.layers)
        if not self.known:
            return [Mixer.FULL for _ in layers]
        for key in ("layer_types", "hybrid_override_pattern"):
            if self.keys.get(key) is not None:
                names = self.keys.items(key, self.layers)
                return [_LAYER_TYPES.get(str(name), Mixer.FULL) for name in names]
        period = self.size("full_attention_interval", "sliding_window_pattern") or 1
        other = Mixer.RECURRENT if self.size("full_attention_interval") else Mixer.WINDOW
        return [other if (layer + 1) % period else Mixer.FULL for layer in layers]

    def _dimensions(self) -> Dimensions:
        kv_heads, head_size = map(max, self.heads(Mixer.FULL), self.heads(Mixer.WINDOW))
        rank = self.size("kv_lora_rank")
        sparse = [self.is_sparse(layer) for layer in range(self.layers)]
        experts = self.size("num_local_experts", "num_experts", "n_routed_experts")
        return Dimensions(
            width=self._width(),
            vocab=self.keys.number("vocab_size"),
            heads=self._query_heads(),
            kv_heads=1 if rank else kv_heads,
            key_length=rank + self.size("qk_rope_head_dim") if rank else head_size,
            value_length=rank or head_size,
            latent=rank > 0,
            window=self.keys.number("sliding_window") if Mixer.WINDOW in self.mixers else 0,
            ffn=max(self.shared_ffn(), 0 if all(sparse) else self.dense_ffn()),
            experts=experts,
            experts_used=self.size("num_experts_per_tok", "top_k_experts"),
            expert_ffn=(self.size("moe_intermediate_size") or self.dense_ffn()) if experts else 0,
            state_width=self.recurrent()[1],
        )

    def _cache(self, mixer: Mixer) -> Cache:
        if mixer is Mixer.NONE or self.family in ENCODERS:
            return Cache()
        if mixer is Mixer.RECURRENT:
            inner, channels, size = self.recurrent()
            history = max(0, self.size("linear_conv_kernel_dim", "conv_kernel") - 1)
            return Cache(state=history * channels + inner * size)
        if self.dims.latent:
            return Cache(keys=self.dims.key_length)
        count, size = self.heads(mixer)
        return Cache(keys=count * size, values=count * size, windowed=mixer is Mixer.WINDOW)
