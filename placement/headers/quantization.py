"""Works out the bits per weight of each tensor from a checkpoint's `quantization_config`.

That section lists modules by name, glob or regular expression, and every family names its modules
differently. With only a config there are no real names to match, so each pattern is searched for a
layer number and for words that identify a part of a layer.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from placement.headers.config import Config
from placement.headers.config_tensors import ImpliedTensor
from placement.headers.fields import Fields
from placement.headers.layout import End

UNQUANTIZED_BITS = 16.0
_MXFP4_BITS = 4.25
_MODELOPT_BITS = (("NVFP4", 4.5), ("MXFP4", _MXFP4_BITS), ("MXFP8", 8.25), ("4", 4.25), ("8", 8.0))
"""Bits per weight, by the first of these words that occurs in `quant_algo`."""
_UNQUANTIZED_LISTS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")

_ATTENTION = ("attn_q", "attn_q_a", "attn_k", "attn_v", "attn_output", "attn_kv_a_mqa", "attn_kv_b")
_DENSE, _SHARED, _EXPERTS = (
    tuple(f"ffn_{matrix}{suffix}" for matrix in ("gate", "up", "down"))
    for suffix in ("", "_shexp", "_exps")
)
_FEED_FORWARD = (*_DENSE, *_SHARED, *_EXPERTS)
_LINEAR = (*_ATTENTION, "ssm_in", "ssm_out", *_FEED_FORWARD)
_PARTS = tuple(
    (re.compile(words), roles)
    for words, roles in (
        (r"vis(ion|ual)|audio|mtp|projector|patch_|embed|norm|conv1d|index|router|bias", ()),
        (r"gate[$*]?$|in_proj_(a|b|ba)\b", ()),
        (r"head\b", ("output",)),
        (r"shared_expert", _SHARED),
        (r"experts", _EXPERTS),
        (r"in_proj", ("ssm_in",)),
        (r"out_proj", ("ssm_out",)),
        (r"linear_attn", ("ssm_in", "ssm_out")),
        (r"q_a_proj", ("attn_q_a",)),
        (r"kv_a_proj", ("attn_kv_a_mqa",)),
        (r"kv_b_proj", ("attn_kv_b",)),
        (r"\bq(_b)?_proj", ("attn_q",)),
        (r"\bk_proj", ("attn_k",)),
        (r"\bv_proj", ("attn_v",)),
        (r"\bo_proj", ("attn_output",)),
        (r"attn|attention", _ATTENTION),
        (r"(gate|up|down)\)?_proj", _DENSE),
        (r"mlp|ffn|feed_forward|moe", _FEED_FORWARD),
        (r"^Linear$|layers\.\d+\.?\*?$", _LINEAR),
    )
)
"""The first expression that is found in a module pattern gives the tensor roles that it covers."""
_LAYER = re.compile(r"layers\\?\.(\d{1,6})\b")
_EXPERT_NUMBER = re.compile(r"experts\.\d+")
_LONGEST_PATTERN = 300


class Quantization:
    def __init__(self, config: Config) -> None:
        settings = config.keys.section("quantization_config")
        # ModelOpt's hf_quant_config.json has its keys one level down.
        if (inner := settings.section("quantization")).values:
            settings = inner
        algorithm = settings.text("quant_algo")
        self.method = settings.text("quant_method") or ("modelopt" if algorithm else "")
        self.guessed = False
        """True if the config says too little, so that the bits are an upper estimate."""
        self._beside_mlp = bool(config.keys.get("enable_moe_block"))
        self._bits: dict[tuple[int | None, str], float] = {}
        if not settings.values:
            return
        groups, layers = settings.section("config_groups"), settings.section("quantized_layers")
        kept = [name for key in _UNQUANTIZED_LISTS for name in _names(settings.get(key))]
        described = bool(groups.values or layers.values)
        if self.method == "modelopt" and not (kept or described):
            # The config lists no modules. Assume only what ModelOpt always quantises: the feed-
            # forward networks.
            self.guessed = True
            self._set(None, _EXPERTS if config.dims.experts else _DENSE, _modelopt_bits(algorithm))
        else:
            self._set_by_method(settings, algorithm, described)
        if config.keys.get("expert_dtype") == "fp4":
            self._set(None, _EXPERTS, _MXFP4_BITS)
        for group in map(groups.section, groups.values):
            targets = _names(group.get("targets")) or ["Linear"]
            self._set_by_pattern(targets, _grouped_bits(group.section("weights")))
        for name in layers.values:
            self._set_by_pattern([name], _modelopt_bits(layers.section(name).text("quant_algo")))
        self._set_by_pattern(kept, UNQUANTIZED_BITS)

    def bits(self, tensor: ImpliedTensor) -> float:
        """Bits per weight, including the weight's share of scales and zero points."""
        if tensor.place in (End.INPUT, End.TIED):
            return UNQUANTIZED_BITS
        layer = tensor.place if isinstance(tensor.place, int) else None
        everywhere = self._bits.get((None, tensor.role), UNQUANTIZED_BITS)
        return self._bits.get((layer, tensor.role), everywhere)

    def _set_by_method(self, settings: Fields, algorithm: str, described: bool) -> None:
        match self.method:
            case "mxfp4":
                self._set(None, _EXPERTS, _MXFP4_BITS)
            case "fp8" | "fbgemm_fp8":
                self._set(None, _LINEAR, 8)
            case "awq" | "gptq" | "auto-round":
                self._set(None, _LINEAR, _grouped_bits(settings, zeros=self.method == "awq"))
            case "modelopt" if not described:
                self._set(None, _LINEAR, _modelopt_bits(algorithm))
            case _:
                self.guessed = not described

    def _set_by_pattern(self, patterns: Iterable[str], bits: float) -> None:
        for pattern in patterns:
            layer, roles = _parse_pattern(_EXPERT_NUMBER.sub("experts", pattern[:_LONGEST_PATTERN]))
            if self._beside_mlp and roles in (_DENSE, _FEED_FORWARD):
                # In Gemma 4, `mlp` is the shared network and does not contain the experts.
                roles = _SHARED
            self._set(layer, roles, bits)

    def _set(self, layer: int | None, roles: Iterable[str], bits: float) -> None:
        for role in roles:
            self._bits[layer, role] = bits


@lru_cache(maxsize=4096)
def _parse_pattern(pattern: str) -> tuple[int | None, tuple[str, ...]]:
    """The layer (None for every one) and the roles of the tensors that a pattern names."""
    layer = _LAYER.search(pattern)
    roles: Iterator[tuple[str, ...]] = (roles for words, roles in _PARTS if words.search(pattern))
    return int(layer[1]) if layer else None, next(roles, ())


def _names(value: object) -> list[str]:
    return [name for name in value if isinstance(name, str)] if isinstance(value, list) else []


def _modelopt_bits(algorithm: str) -> float:
    return next((bits for word, bits in _MODELOPT_BITS if word in algorithm), UNQUANTIZED_BITS)


def _grouped_bits(weights: Fields, zeros: bool = False) -> float:
    bits = weights.number("bits", "num_bits", "w_bit", default=16, limit=16) or 16
    group = weights.get("group_size")
    if not isinstance(group, int) or group <= 0:
        return bits
    scale_bits = 8 if weights.get("type") == "float" else 16
    return bits + (scale_bits + (bits if zeros else 0)) / group
