"""Translates between vLLM's options and a model's keys.

`args` and `env` go to vLLM unchanged, except those that would break the plan. `read_command` goes
the other way, for `roost import`.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from fit.launch import Engine
from placement.errors import InputError
from serve_apps.engines.command_lines import Entry, Note, Value, full_path, options, positive

_PLACES = "Roost places the model; see `device` and `offload`"
_MEMORY = "it changes the memory that the plan counted"
_PRIVATE = "only Roost may reach an engine, and an engine may reach nothing"
_LOGS = "logs and files must hold no prompts"
_RUNS = "Roost starts, watches and parks the engine through it"

# A trailing * matches every option with that prefix.
_REFUSED = {
    "set `context` instead": """
        max-model-len kv-cache-memory-bytes num-gpu-blocks-override gpu-memory-utilization
        device-memory-utilization enable-extensible-kv-cache
    """,
    "set `slots` instead": "max-num-seqs",
    "set `kv_type` instead": "kv-cache-dtype*",
    "set `ubatch` instead": "max-num-batched-tokens",
    "set `task` instead": "runner convert",
    "set `source` instead": "model hf-config-path hf-token revision download-dir",
    "set `aliases` instead": "served-model-name",
    "give its options one by one instead": "config",
    _PLACES: """
        tp pp dp tensor-parallel-size pipeline-parallel-size data-parallel-* nnodes node-rank
        master-* decode-context-parallel-size prefill-context-parallel-size device-ids headless
        distributed-executor-backend enable-elastic-ep enable-eplb cpu-offload-gb offload-*
    """,
    _MEMORY: """
        speculative-config spec-* enable-lora lora-modules kv-offloading-*
        mm-processor-cache-gb mm-ipc-gpu-memory-gb disable-hybrid-kv-cache-manager api-server-count
    """,
    _PRIVATE: """
        host port uds api-key ssl-* root-path grpc* kv-transfer-config kv-events-config ec-*
        weight-transfer-config otlp-traces-endpoint tool-server allowed-local-media-path
        allowed-media-domains
    """,
    _LOGS: "enable-log-* log-error-stack log-level log-config-file logging-config",
    _RUNS: "enable-sleep-mode disable-log-stats",
}
REFUSED_ENV = {
    r"VLLM_PP_LAYER_PARTITION|VLLM_DP_\w+|VLLM_RAY_\w+|VLLM_CPU_KVCACHE_SPACE": _PLACES,
    r"VLLM_API_KEY|VLLM_HOST_IP|VLLM_RPC_BASE_PATH|VLLM_NO_USAGE_STATS|DO_NOT_TRACK": _PRIVATE,
    r"VLLM_DEBUG_LOG_\w+|VLLM_LOGGING_\w+|VLLM_CONFIGURE_LOGGING": _LOGS,
    r"VLLM_SERVER_DEV_MODE|VLLM_USE_RUST_FRONTEND|VLLM_KEEP_ALIVE_ON_ENGINE_DEATH"
    r"|VLLM_SKIP_MODEL_NAME_VALIDATION": _RUNS,
}
_TWO_BYTE_TYPES = ("auto", "half", "float16", "bfloat16")
_SET_BY_ROOST = {"host", "port", "served-model-name"}


def option_name(key: str) -> str:
    """A key of `args` in vLLM's usual spelling, without any dotted part."""
    return key.lstrip("-").partition(".")[0].replace("_", "-")


def user_arguments(args: Mapping[str, Value]) -> list[str]:
    """The command line for a model's `args`. Raises `InputError`."""
    words = []
    for key, value in args.items():
        name, (_, dot, field) = option_name(key), key.partition(".")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name) or re.search(r"[=\s\0]", field):
            raise InputError(f"args.{key} is not the long name of an option.")
        if "\0" in str(value):
            raise InputError(f"args.{key} holds a NUL character.")
        if reason := _reason(name.removeprefix("no-"), value):
            raise InputError(f"args.{key} is refused: {reason}.")
        if isinstance(value, bool) and not dot:
            positive = name.removeprefix("no-")
            words.append(f"--{positive}" if value == (name == positive) else f"--no-{positive}")
        else:
            # Joined with "=", so that a value is never mistaken for an option.
            text = str(value).lower() if isinstance(value, bool) else value
            words.append(f"--{name}{dot}{field}={text}")
    return words


def _reason(name: str, value: object) -> str | None:
    """Why an option is refused, if it is. vLLM accepts abbreviations, so prefixes count too."""
    if "dtype".startswith(name) and value not in _TWO_BYTE_TYPES:
        return _MEMORY
    for reason, names in _REFUSED.items():
        for refused in names.split():
            if refused.startswith(name) or (refused[-1] == "*" and name.startswith(refused[:-1])):
                return reason
    return None


def read_command(command: list[str], folder: Path, note: Note) -> Entry | None:
    if Path(command[0]).name != "vllm" or command[1:2] != ["serve"]:
        return None
    words = command[2:]
    words = words if not words or words[0].startswith("-") else ["--model", *words]
    given = dict(options(words, note))
    if not isinstance(model := given.pop("model", None), str):
        raise InputError("its command names no model")
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not (folder / model).exists()
    revision = f"@{given.pop('revision')}" if on_hub and "revision" in given else ""
    cache = given.pop("kv-cache-dtype", "auto")
    return {
        "source": f"hf://{model}{revision}" if on_hub else full_path(model, folder),
        "engine": str(Engine.VLLM),
        "context": positive(given.pop("max-model-len", 0)),
        "slots": given.pop("max-num-seqs", None),
        "kv_type": None if cache == "auto" else cache,
        "args": {name: given[name] for name in given if name not in _SET_BY_ROOST},
    }
