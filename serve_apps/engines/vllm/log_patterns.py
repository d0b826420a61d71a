"""Reads vLLM's start-up log: the causes of its failures, and the sizes that it says it needs."""

import re
from dataclasses import replace

from fit.engines.vllm import vllm_kv_bytes
from fit.launch import Measured
from fit.units import GiB
from placement.protocol.failures import Cause
from serve_apps.engines.interface import EngineOrder
from serve_apps.engines.process.diagnosis import DRIVER_ADVICE, LOG_PATTERNS, LogPattern

TORCH_ADVICE = "Run `roost doctor`, which prints the command that puts the right torch back."
_REMEMBERED = "Roost remembers its figure, and plans the next start with it."

VLLM_LOG_PATTERNS = (
    LogPattern(
        Cause.CPU_ONLY_BUILD,
        r"Torch not compiled with CUDA enabled|lib(?:torch|c10)_cuda\.so: cannot open",
        "runs on a torch that has no CUDA",
        TORCH_ADVICE,
    ),
    LogPattern(
        Cause.MISPLACED,
        r"Failed to infer device type|No CUDA GPUs are available|Found no NVIDIA driver"
        r"|NVIDIA driver on your system is too old|CUDA driver version is insufficient",
        "finds no GPU that it can use",
        DRIVER_ADVICE,
    ),
    LogPattern(
        Cause.OUT_OF_MEMORY,
        r"Free memory on device cuda:\d+ \([\d./]+ GiB\) on startup|CUDA Error: out of memory",
        "ran out of GPU memory",
        "Lower the model's `context`, or raise `policy.gpu_headroom` in models.yaml.",
    ),
    LogPattern(
        Cause.OUT_OF_MEMORY,
        r"larger than the available KV cache memory",
        "needs a larger KV cache than was planned",
        _REMEMBERED,
    ),
    LogPattern(
        Cause.BAD_ARGUMENT,
        r"is larger than max_num_batched_tokens",
        "needs a larger batch than was planned",
        _REMEMBERED,
    ),
    LogPattern(
        Cause.BAD_ARGUMENT,
        r"cannot be used with the tokenizer of|invalid (?:tool call|reasoning) parser",
        "cannot use its tool-call or reasoning parser",
        "Name another in `args` as `tool-call-parser` or `reasoning-parser`, or '' for none.",
    ),
    LogPattern(
        Cause.MISSING_ENGINE,
        r"Failed to find C compiler|Python\.h: No such file",
        "cannot compile its Triton kernels",
        "Run `roost doctor`, which names the package to install.",
    ),
    LogPattern(
        Cause.UNSUPPORTED_ARCHITECTURE,
        r"are not supported for now|Transformers does not recognize this architecture",
        "does not know this model's architecture",
        "Upgrade vLLM, or choose another `engine`.",
    ),
    LogPattern(
        Cause.UNSUPPORTED_ARCHITECTURE,
        r"Pipeline parallelism is not supported for this model",
        "cannot split this model into pipeline stages",
        "Lower its `context` or `slots`, so that it fits on fewer GPUs.",
    ),
    LogPattern(
        Cause.BAD_FILE,
        r"SafetensorError|Cannot find any model weights|weights were not initialized from",
        "cannot read the model's files",
        "A file is damaged or missing. Replace the folder, or fetch it again.",
    ),
    LogPattern(
        Cause.BAD_ARGUMENT,
        r"error: argument --|error: ambiguous option|validation errors? for \w{1,20}Config\b",
        "refused an argument",
        "Correct the model's settings or `args`. The log's tail has vLLM's reason.",
    ),
    *LOG_PATTERNS,
)


_KV = re.compile(
    r"\((\d{1,9}\.\d{1,9}) GiB KV cache is needed, which is larger than the available KV cache "
    r"memory \((-?\d{1,9}\.\d{1,9}) GiB\)"
)
_BATCH = re.compile(r"max_tokens_per_mm_item \((\d{1,7})\) is larger than max_num_batched_tokens")
_ROUNDING_BYTES = 0.01 * GiB
"""vLLM prints both sizes in GiB to two decimals."""


def stated_need(line: str, order: EngineOrder) -> Measured | None:
    """The larger batch or KV cache that a log line asks for, if any."""
    if match := _BATCH.search(line):
        return Measured(ubatch=int(match[1]))
    if match := _KV.search(line):
        shape, launch = order.files.shape, order.placement.launch
        # Add the shortfall, since neither printed size includes the page that vLLM reserves.
        short_bytes = (float(match[1]) - float(match[2])) * GiB + _ROUNDING_BYTES
        needed_bytes = vllm_kv_bytes(shape, launch) + short_bytes
        estimated_bytes = vllm_kv_bytes(shape, replace(launch, pool=0, kv_scale=1.0))
        return Measured(kv_scale=needed_bytes / max(1, estimated_bytes))
    return None
