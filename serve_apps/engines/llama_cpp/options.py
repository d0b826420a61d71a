"""Validates a model's `args` for llama.cpp, and turns them into command-line options."""

import difflib
from collections.abc import Mapping

from placement.errors import InputError
from serve_apps.engines.command_lines import Value

# An allow-list, because llama.cpp has several names for most options and gains new ones every week.
# An option that Roost does not know could change memory use, open a port or log prompts.
_VALUED = """
    adaptive-decay adaptive-target cache-reuse chat-template chat-template-file
    chat-template-kwargs checkpoint-min-step control-vector control-vector-scaled
    dry-allowed-length dry-base dry-multiplier dry-penalty-last-n dry-sequence-breaker
    dynatemp-exp dynatemp-range embd-normalize frequency-penalty grammar grammar-file
    image-min-tokens json-schema json-schema-file keep logit-bias lora lora-scaled min-p mirostat
    mirostat-ent mirostat-lr n-predict numa poll pooling predict presence-penalty prio reasoning
    reasoning-budget reasoning-budget-message reasoning-effort reasoning-format repeat-last-n
    repeat-penalty reverse-prompt rope-freq-base rope-freq-scale rope-scale rope-scaling
    sampler-seq samplers seed slot-prompt-similarity spec-draft-n-max spec-draft-n-min
    spec-draft-p-min spec-draft-p-split spec-ngram-mod-n-match spec-ngram-mod-n-max
    spec-ngram-mod-n-min spec-type sse-ping-interval temp temperature threads top-k top-n-sigma
    top-nsigma top-p typical typical-p xtc-probability xtc-threshold yarn-attn-factor
    yarn-beta-fast yarn-beta-slow yarn-ext-factor yarn-orig-ctx
"""
_SWITCHES = "check-tensors ignore-eos lora-init-without-apply special spm-infill"
_NEGATABLE = """
    cache-idle-slots cache-prompt cont-batching jinja prefill-assistant reasoning-preserve
    skip-chat-parsing
"""
_REFUSED = {
    "set `context` instead": "c ctx-size kv-unified kvu kv-unified-per-slot",
    "set `slots` instead": "np parallel",
    "set `kv_type` instead": "ctk ctv cache-type-k cache-type-v",
    "set `flash_attn` instead": "fa flash-attn",
    "set `ubatch` instead": "b ub batch-size ubatch-size",
    "set `repack` instead": "nr repack",
    "set `prompt_cache` instead": "cram cache-ram",
    "set `task` instead": "embedding embeddings rerank reranking",
    "set `source` instead": "m model mu model-url hf hf-repo hf-file hf-token docker-repo",
    "set `projector` instead": "mm mmproj mmproj-url",
    "set `draft` instead": "md model-draft spec-draft-model hf-repo-draft spec-draft-hf",
    "set `aliases` instead": "a alias",
    "set `threads` instead": "t tb threads-batch cpu-mask cpu-range cpu-strict",
    "set `gpu_layers` instead": "ngl gpu-layers n-gpu-layers",
    "set `cpu_moe` instead": "cmoe cpu-moe ncmoe n-cpu-moe",
    "Roost places the model; see `device`, `gpus` and `offload`": """
        dev device ts tensor-split sm split-mode mg main-gpu ot
        override-tensor n-cpu-ffn rpc fit fit-target fit-ctx nkvo
        kv-offload op-offload mmproj-offload ngld gpu-layers-draft
    """,
    "it changes the memory that the plan counted": """
        swa-full ctx-checkpoints swa-checkpoints load-mode lazy-mode mmap mlock override-kv warmup
        sleep-idle-seconds moe-cache-mib image-max-tokens backend-sampling
    """,
    "a prompt over the context must be refused, not cut": "context-shift",
    "only Roost may reach an engine, and an engine may reach nothing": """
        host port path api-key api-key-file api-prefix ui webui tools agent connect offline props
        slots mcp-servers-config mcp-servers-json media-path models-dir models-preset
    """,
    "logs and files must hold no prompts": """
        v verbose lv verbosity log-verbosity log-file log-disable log-prompts-dir slot-save-path
    """,
}
_REASONS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}


def _name(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


def thread_limit(args: Mapping[str, Value]) -> int | None:
    """The model's `threads`: the most cores that it is given."""
    return next((int(value) for key, value in args.items() if _name(key) == "threads"), None)


def resumable(args: Mapping[str, Value]) -> bool:
    """False if `args` make generation stateful, as a grammar does, so that it cannot be resumed."""
    shaping = ("grammar", "json-schema", "mirostat", "n-predict", "predict", "reasoning-budget")
    return not any(_name(key).startswith((*shaping, "seed")) for key in args)


def user_arguments(args: Mapping[str, Value]) -> list[str]:
    """The command line for a model's `args`. Raises `InputError`."""
    return [word for key, value in args.items() for word in _words(key, value)]


def _words(key: str, value: Value) -> list[str]:
    name = _name(key)
    positive = name.removeprefix("no-")
    if name == "threads":
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise InputError(f"args.{key} must be a whole number above 0.")
        return []
    if name in _VALUED.split():
        if "\0" in str(value):
            raise InputError(f"args.{key} holds a NUL character.")
        return [f"--{name}", ("on" if value else "off") if isinstance(value, bool) else str(value)]
    if name in _SWITCHES.split() or positive in _NEGATABLE.split():
        if not isinstance(value, bool):
            raise InputError(f"args.{key} must be true or false.")
        if name in _SWITCHES.split():
            return [f"--{name}"] if value else []
        return [f"--{positive}" if value == (name == positive) else f"--no-{positive}"]
    if reason := _REASONS.get(positive):
        raise InputError(f"args.{key} is refused: {reason}.")
    near = difflib.get_close_matches(name, f"{_VALUED} {_SWITCHES} {_NEGATABLE}".split(), n=1)
    advice = f"Did you mean {near[0]}?" if near else "docs/reference/engines.md says which are."
    raise InputError(f"args.{key} is not an option that Roost passes to llama.cpp. {advice}")
