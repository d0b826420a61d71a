"""Reads the JSON files of a Hugging Face model: `config.json`, and its pooling settings."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from fit.shape import Dimensions
from placement.headers import families
from placement.headers.fields import MAX_LAYERS, Fields, HeaderError
from placement.headers.layout import Cache, Layout


class Mixer(Enum):
    """How a layer combines tokens: by full or windowed attention, by a state, or not at all."""

    FULL = auto()
    WINDOW = auto()
    RECURRENT = auto()
    NONE = auto()


_LAYER_TYPES = {
    "sliding_attention": Mixer.WINDOW,
    **dict.fromkeys(("linear_attention", "mamba", "M"), Mixer.RECURRENT),
    **dict.fromkeys(("mlp", "-", "moe", "E"), Mixer.NONE),
}


class Config:
    """The language model that a `config.json` describes, with its family's defaults filled in.

    `from_engine` is the same config as an installed engine parsed it, and overrides the file.
    """

    def __init__(
        self, config: Mapping[str, Any], from_engine: Mapping[str, Any] | None = None
    ) -> None:
        self.top = Fields(config, "config.json")
        given, self.nested = _flattened(self.top)
        self.family = Fields(given, "config.json").text("model_type").removesuffix("_text")
        if not self.family:
            raise HeaderError("config.json has no model_type; is it a model's config?")
        defaults = families.DEFAULTS.get(self.family, {})
        if self.nested:
            defaults = families.NESTED_DEFAULTS.get(self.family, defaults)
        else:
            families.refuse_other_kinds(self.top, self.family)
        self.keys = Fields(defaults | given | _usable(from_engine or {}), "config.json")
        self.known = self.family in families.KNOWN
        self.bidirectional = families.is_bidirectional(self.keys, self.family)
        self._kinds_key = next((key for key in families.LAYER_KINDS if self.keys.get(key)), None)
        self.layers = self._count_layers()
        self.mixers = self._mixers(trusted=self.known or from_engine is not None)
        self.dims = self._dimensions()

    def size(self, *keys: str) -> int:
        """The value of the first of `keys` that is set, or 0."""
        return self.keys.number(*keys, default=0)

    def tower(self, name: str) -> Fields:
        """The config section of an image or audio encoder, such as `vision_config`."""
        thinker = self.top.section("thinker_config")
        return (thinker if thinker.values else self.top).section(name)

    @property
    def ranks(self) -> bool:
        architectures = str(self.top.get("architectures"))
        return "SequenceClassification" in architectures or "RewardModel" in architectures

    @property
    def generates(self) -> bool:
        """Whether the model has an output layer. `Qwen2ForCausalLM` has; `Qwen2Model` has not."""
        bare = f"['{self.family.replace('_', '')}model']"
        headless = str(self.top.get("architectures")).lower().replace("_", "") == bare
        # ChatGLM calls itself `ChatGLMModel` although it has an output layer.
        headless = headless and not self.nested and self.family != "chatglm"
        return not (self.bidirectional or self.ranks or headless)

    def layout(self) -> Layout:
        context = min(filter(None, map(self.size, families.CONTEXT)), default=2048)
        if self.bidirectional and context % 64 == 2 and context > 2:
            context -= 2  # As in RoBERTa, positions start after the padding token's.
        with_cache = self.layers - self.size("num_kv_shared_layers")
        return Layout(
            architecture=self.family,
            known=self.known,
            encoder=not self.generates,
            pooling="rank" if self.ranks else "",
            train_context=context,
            dims=self.dims,
            caches=tuple(
                self._cache(mixer) if layer < with_cache else Cache()
                for layer, mixer in enumerate(self.mixers)
            ),
        )

    def heads(self, mixer: Mixer) -> tuple[int, int]:
        """The number and the size of a layer's KV heads."""
        count = self.size(*families.KV_HEADS) or self._query_heads()
        size = self.size(*families.HEAD_SIZE) or self._width() // self._query_heads()
        if mixer is Mixer.FULL:
            count = self.size("num_global_key_value_heads") or count
            size = self.size("global_head_dim") or size
        return count, size

    def recurrent(self) -> tuple[int, int, int]:
        """A recurrent layer's inner width, its convolution's channels, and its state's size."""
        if size := self.size("linear_key_head_dim"):
            inner = self.size("linear_num_value_heads") * self.size("linear_value_head_dim")
            return inner, inner + 2 * self.size("linear_num_key_heads") * size, size
        size = self.size("ssm_state_size", "mamba_d_state", "state_size")
        inner = self.size("mamba_num_heads") * self.size("mamba_head_dim")
        inner = inner or (self.size("mamba_expand", "expand") * self._width() if size else 0)
        return inner, inner + 2 * self.size("n_groups", "mamba_n_groups") * size, size

    def conv_kernel(self) -> int:
        return self.size("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv")

    def is_sparse(self, layer: int) -> bool:
        """Whether the layer has routed experts."""
        if self.family == "nemotron_h" and self._kinds_key:
            return self.keys.items(self._kinds_key, self.layers)[layer] in ("E", "moe")
        dense, flags = self.keys.get("mlp_only_layers"), self.keys.get("moe_layer_freq")
        period = self.size("decoder_sparse_step", "interleave_moe_layer_step") or 1
        return (
            self.size(*families.EXPERTS) > 0
            and layer >= self.size("first_k_dense_replace")
            and (layer + 1) % period == 0
            and not (isinstance(dense, list) and layer in dense)
            and not (isinstance(flags, list) and flags[layer : layer + 1] == [0])
        )

    def dense_ffn(self) -> int:
        return self.size("dense_intermediate_size", "intermediate_size_mlp") or self._ffn()

    def shared_ffn(self) -> int:
        """The width of the feed-forward network that runs beside the routed experts."""
        if self.keys.get("enable_moe_block"):
            return self.dense_ffn()
        count = self.size("n_shared_experts", "num_shared_experts")
        return self.size(*families.SHARED_FFN) or count * self.size("moe_intermediate_size")

    def _ffn(self) -> int:
        return self.size(*families.FFN) or 4 * self._width()

    def _width(self) -> int:
        return self.keys.number(*families.WIDTH)

    def _query_heads(self) -> int:
        return 1 if self._is_state_space() else self.keys.number(*families.HEADS)

    def _is_state_space(self) -> bool:
        """Whether the model has no attention layers at all, like Mamba."""
        return self.size("state_size") > 0 and not self.size(*families.HEADS[:3])

    def _count_layers(self) -> int:
        kinds = self.keys.get(self._kinds_key) if self._kinds_key else None
        listed = min(len(kinds), MAX_LAYERS + 1) if isinstance(kinds, list | str) else None
        keys = Fields({"num_layers": listed, **self.keys.values}, "config.json")
        return keys.number(*families.LAYERS, limit=MAX_LAYERS)

    def _mixers(self, trusted: bool) -> list[Mixer]:
        """Each layer's kind. One in doubt counts as full attention, which needs most memory."""
        layers = range(self.layers)
        if self._is_state_space():
            return [Mixer.RECURRENT for _ in layers]
        if trusted and self._kinds_key:
            names = self.keys.items(self._kinds_key, self.layers)
            mixers = [_LAYER_TYPES.get(str(name), Mixer.FULL) for name in names]
        elif self.known:
            period = self.size("full_attention_interval", "sliding_window_pattern") or 1
            other = Mixer.RECURRENT if self.size("full_attention_interval") else Mixer.WINDOW
            mixers = [other if (layer + 1) % period else Mixer.FULL for layer in layers]
        else:
            return [Mixer.FULL for _ in layers]
        sized = {Mixer.WINDOW: self.size("sliding_window"), Mixer.RECURRENT: self.recurrent()[0]}
        return [mixer if sized.get(mixer, 1) else Mixer.FULL for mixer in mixers]

    def _dimensions(self) -> Dimensions:
        kv_heads, head_size = map(max, self.heads(Mixer.FULL), self.heads(Mixer.WINDOW))
        rank = self.size("kv_lora_rank")
        sparse = [self.is_sparse(layer) for layer in range(self.layers)]
        experts = self.size(*families.EXPERTS)
        return Dimensions(
            width=self._width(),
            vocab=self.keys.number(*families.VOCAB),
            heads=self._query_heads(),
            kv_heads=1 if rank else kv_heads,
            key_length=rank + self.size("qk_rope_head_dim") if rank else head_size,
            value_length=rank or head_size,
            latent=rank > 0,
            index_length=self.size("index_head_dim"),
            window=self.size("sliding_window") if Mixer.WINDOW in self.mixers else 0,
            ffn=max(self.shared_ffn(), 0 if all(sparse) else self.dense_ffn()),
            experts=experts,
            experts_used=self.size(*families.EXPERTS_USED),
            expert_ffn=(self.size("moe_intermediate_size") or self._ffn()) if experts else 0,
            state_width=self.recurrent()[1],
        )

    def _cache(self, mixer: Mixer) -> Cache:
        if mixer is Mixer.NONE or self.bidirectional:
            return Cache()
        if mixer is Mixer.RECURRENT:
            inner, channels, size = self.recurrent()
            return Cache(state=max(0, self.conv_kernel() - 1) * channels + inner * size)
        if self.dims.latent:
            return Cache(keys=self.dims.key_length)
        count, size = self.heads(mixer)
        return Cache(keys=count * size, values=count * size, windowed=mixer is Mixer.WINDOW)


def is_understood(config: Mapping[str, Any]) -> bool:
    """Whether Roost can size the model without asking an engine. Raises `OtherKindError`."""
    try:
        return Config(config).known
    except families.OtherKindError:
        raise
    except HeaderError:
        return False


def _flattened(top: Fields) -> tuple[dict[str, object], bool]:
    """Merges the nested sections, the innermost winning. Also says whether the model was nested."""
    given, section = _usable(top.values), top
    for name in families.TEXT_SECTIONS:
        if (inner := section.section(name)).values:
            given, section = given | _usable(inner.values), inner
    for name in ("attn_config", "ffn_config"):
        given = _usable(section.section(name).values) | given
    return given, section is not top


def _usable(values: Mapping[str, object]) -> dict[str, object]:
    """Drops nulls, and replaces each per-layer list of sizes by its largest."""
    found = {key: value for key, value in values.items() if value is not None}
    for key in families.PER_LAYER:
        sizes = found.get(key)
        if isinstance(sizes, list) and sizes and all(isinstance(size, int) for size in sizes):
            found[key] = max(sizes)
    return found


_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}


class Pooling(NamedTuple):
    """How an embedding model pools its tokens, according to its sentence-transformers files."""

    mode: str = ""
    """"mean", "cls", "last", or the file's name for another. Empty if the model does not pool."""
    other_modules: tuple[str, ...] = ()
    """Any steps in `modules.json` other than the model, its pooling and a normalisation."""
    longest_input: int = 0


def read_pooling(read_json: Callable[[str], Any]) -> Pooling:
    """`read_json` gives the content of a file in the model's folder, or None if there is none."""
    modules = read_json("modules.json") or []
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise HeaderError("modules.json must hold a list of objects")
    steps = [Fields(module, "modules.json") for module in modules]
    paths = {step.text("type").rpartition(".")[2]: step.text("path") for step in steps}
    others = tuple(sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}))
    if "Pooling" not in paths:
        return Pooling(other_modules=others)

    def settings(name: str) -> Fields:
        return Fields(read_json(name) or {}, name)

    pooling = settings(f"{paths['Pooling']}/config.json")
    mode = pooling.get("pooling_mode") or "+".join(
        key.removeprefix("pooling_mode_")
        for key, chosen in pooling.values.items()
        if chosen and key.startswith("pooling_mode_")
    )
    longest = settings("sentence_bert_config.json").number("max_seq_length", default=0)
    return Pooling(_MODES.get(str(mode), str(mode)[:80]), others, longest)
