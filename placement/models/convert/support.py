"""Decides from `config.json` alone whether a model can be converted to GGUF exactly."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from placement.errors import ModelError

VERSION = 1
"""Part of each converted file's name. Raise it when the output changes, to convert models again."""

Config = Mapping[str, Any]

_FAMILIES = {"LlamaForCausalLM": "llama", "MistralForCausalLM": "llama", "BertModel": "bert"}
_REQUIRED_SETTINGS: dict[str, dict[str, object]] = {
    "llama": {
        "hidden_act": "silu",
        "partial_rotary_factor": 1,
        "rope_interleaved": False,
        "sliding_window": None,
    },
    "bert": {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False},
}


class NotConvertibleError(ModelError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} cannot be converted to GGUF exactly; use a GGUF build of the model "
            "(hf://org/repo-GGUF:Q4_K_M) or `engine: vllm`"
        )


def family_of(config: Config) -> str:
    """The GGUF architecture that the model becomes. Raises NotConvertibleError."""
    listed = config.get("architectures")
    name = str(listed[0] if listed and isinstance(listed, list) else config.get("model_type"))
    if (family := _FAMILIES.get(name)) is None:
        raise NotConvertibleError(f"the architecture {name}")
    if config.get("quantization_config"):
        raise NotConvertibleError("a model that is already quantised (quantization_config)")
    if config.get("auto_map"):
        raise NotConvertibleError("a model that brings its own code (auto_map)")
    for key, required in _REQUIRED_SETTINGS[family].items():
        if config.get(key) not in (None, required):
            raise NotConvertibleError(f"{name} with {key} = {config[key]}")
    if (scaling := rope_of(config)["rope_type"]) not in ("default", "linear", "llama3"):
        raise NotConvertibleError(f"the rope scaling {scaling!r}")
    return family


def rope_of(config: Config) -> dict[str, Any]:
    """The rope settings, which `transformers` writes as `rope_parameters` or `rope_scaling`."""
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(given, dict):
        raise NotConvertibleError(f"the rope scaling {given!r}")
    theta = config.get("rope_theta") or 10_000.0
    return {"rope_theta": theta, "rope_type": given.get("type", "default")} | given


def parse_json(content: bytes, name: object) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON: {error}") from None


def read_json(path: Path) -> Any:
    return parse_json(path.read_bytes(), path)
