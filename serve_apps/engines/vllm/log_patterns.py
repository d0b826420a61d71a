"""What vLLM prints when it fails, beyond what every engine may."""

from placement.protocol.failures import Cause
from serve_apps.engines.process.diagnosis import DRIVER_ADVICE, SIGNS, LogPattern

TORCH_ADVICE = "Run `roost doctor`, which prints the command that puts the right torch back."
_REMEMBERED = "Roost remembers its figure, and plans the next start with it."

VLLM_SIGNS = (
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
    *SIGNS,
)
