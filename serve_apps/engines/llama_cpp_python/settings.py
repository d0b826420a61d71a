"""The settings that the adapter passes to the server's process, and validation of `args`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from placement.errors import InputError

NO_GPU = "llama-cpp-python finds no GPU"
SAMPLING_DEFAULTS: dict[str, float] = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "typical_p": 1.0,
    "repeat_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
_ARGS: dict[str, type] = {
    **{name: type(value) for name, value in SAMPLING_DEFAULTS.items()},
    "chat_template": str,
    "last_n_tokens_size": int,
    "pooling_type": int,
    "rope_freq_base": float,
    "rope_freq_scale": float,
    "rope_scaling_type": int,
    "threads": int,
    "yarn_attn_factor": float,
    "yarn_beta_fast": float,
    "yarn_beta_slow": float,
    "yarn_ext_factor": float,
    "yarn_orig_ctx": int,
}
_REFUSED = {
    "set `context` instead": "n_ctx",
    "set `ubatch` instead": "n_batch n_ubatch",
    "set `kv_type` instead": "type_k type_v",
    "set `flash_attn` instead": "flash_attn",
    "set `task` instead": "embedding",
    "set `source` instead": "model model_path hf_model_repo_id",
    "set `threads` instead": "n_threads n_threads_batch",
    "set `chat_template` instead": "chat_format chat_handler",
    "Roost places the model; see `device` and `offload`": """
        n_gpu_layers main_gpu split_mode tensor_split offload_kqv op_offload rpc_servers
    """,
    "it changes the memory that the plan counted": """
        logits_all swa_full use_mmap use_mlock kv_overrides cache cache_size cache_type lora_path
        lora_base draft_model clip_model_path
    """,
    "a request must never cut off another": "interrupt_requests",
    "logs must hold no prompts": "verbose",
}
_REASONS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    name: str
    socket: str
    context: int
    repack: bool
    chat_template: str | None
    sampling: dict[str, float]
    llama: dict[str, Any]
    """Keyword arguments of `Llama`."""


def user_settings(args: Mapping[str, Any]) -> dict[str, Any]:
    """Validate a model's `args` and normalise their names. Raises `InputError`.

    This is an allow-list, because `Llama` silently ignores keywords that it does not know.
    """
    settings = {}
    for key, value in args.items():
        name = key.lstrip("-").replace("-", "_")
        if reason := _REASONS.get(name):
            raise InputError(f"args.{key} is refused: {reason}.")
        if name not in _ARGS:
            raise InputError(
                f"args.{key} is not an option that Roost passes to llama-cpp-python. "
                f"Those are {', '.join(sorted(_ARGS))}."
            )
        kind = _ARGS[name]
        if type(value) not in ((int, float) if kind is float else (kind,)):
            wanted = {str: "text", int: "a whole number", float: "a number"}[kind]
            raise InputError(f"args.{key} must be {wanted}.")
        if name in ("threads", "repeat_penalty") and value <= 0:
            raise InputError(f"args.{key} must be above 0.")
        settings[name] = value
    return settings
