"""Works out why an engine died, from its last log lines and its return code."""

import re
import signal
from dataclasses import dataclass

from placement.protocol.failures import Cause, Failure


@dataclass(frozen=True, slots=True)
class LogPattern:
    """A message that an engine prints when it fails, with its cause and advice for the user."""

    cause: Cause
    pattern: str
    """A regex. It must not match free text: matches are logged even when they could quote a prompt.
    """
    meaning: str
    advice: str


_LESS_MEMORY = "Lower the model's `context` or `slots`, or raise `policy.{}` in models.yaml."
_REINSTALL = "Run `roost doctor`, which prints the command that reinstalls the engine."
DRIVER_ADVICE = "Check `nvidia-smi` and `roost doctor`. After a driver update, reboot."

LOG_PATTERNS = (
    LogPattern(
        Cause.UNDEFINED_SYMBOL,
        r"undefined symbol|version `[A-Z]+_[\d.]+' not found",
        "was built against other libraries than those installed",
        _REINSTALL,
    ),
    LogPattern(
        Cause.MISSING_ENGINE,
        r"ModuleNotFoundError|cannot open shared object file",
        "is not fully installed",
        _REINSTALL,
    ),
    LogPattern(
        Cause.OUT_OF_MEMORY,
        r"cudaMalloc failed|CUDA error: out of memory|CUDA out of memory|CUBLAS_STATUS_ALLOC_FAILED"
        r"|failed to allocate CUDA\d+ buffer",
        "ran out of GPU memory",
        _LESS_MEMORY.format("gpu_headroom"),
    ),
    LogPattern(
        Cause.OUT_OF_MEMORY,
        r"std::bad_alloc|MemoryError|Cannot allocate memory|insufficient memory"
        r"|(?:failed|unable) to allocate",
        "ran out of memory",
        _LESS_MEMORY.format("ram_headroom"),
    ),
    LogPattern(
        Cause.UNSUPPORTED_ARCHITECTURE,
        r"unknown model architecture|unsupported model architecture|unknown pre-tokenizer type"
        r"|unknown projector type",
        "does not know this model's architecture",
        "Upgrade the engine, name a newer build under `engines`, or choose another `engine`.",
    ),
    LogPattern(
        Cause.BAD_FILE,
        r"invalid magic|not within the file bounds|failed to read (?:magic|header|key-value|tensor)"
        r"|failed to open GGUF|missing tensor|wrong number of tensors|has wrong shape"
        r"|key not found in model|error loading model|failed to load multimodal model",
        "cannot read the model's file",
        "The file is damaged, incomplete or of another kind. Replace it, or fetch it again.",
    ),
    LogPattern(
        Cause.BAD_ARGUMENT,
        r"invalid argument: -|error while handling argument|unrecognized arguments"
        r"|chat template parsing error|requires flash_attn",
        "refused an argument",
        "Correct the model's settings or `args`. A named binary may be too old for Roost.",
    ),
)


def diagnose(
    subject: str,
    returncode: int,
    log_tail: str,
    log_patterns: tuple[LogPattern, ...],
    *,
    loaded: bool,
) -> Failure:
    """Explain why `subject` (such as "llama.cpp for chat") ended. The first pattern match wins."""

    def failure(cause: Cause, meaning: str, advice: str) -> Failure:
        return Failure(
            cause=cause, message=f"{subject} {meaning}.", advice=advice, log_tail=log_tail
        )

    if returncode == -signal.SIGKILL:
        return failure(
            Cause.OOM_KILLED,
            "was killed from outside without a message, as the kernel does when RAM runs out",
            "`dmesg` shows whether it was the OOM killer. " + _LESS_MEMORY.format("ram_headroom"),
        )
    if returncode == -signal.SIGBUS:
        return failure(
            Cause.BAD_FILE,
            "lost its mapped file, which was cut short or rewritten in use",
            "Replace a model's file by renaming a new one over it, never by writing into it.",
        )
    if returncode == -signal.SIGILL:
        return failure(
            Cause.CRASHED,
            "was built for instructions that this CPU lacks",
            "`roost doctor --fix` builds one for this machine.",
        )
    lines = log_tail.splitlines()
    for known in log_patterns:
        if line := next((line for line in lines if re.search(known.pattern, line)), None):
            return failure(known.cause, f"{known.meaning} ({line.strip()[-300:]})", known.advice)
    if returncode in (126, 127) and not loaded:
        return failure(
            Cause.MISSING_ENGINE,
            "cannot be run: its program is missing or not executable",
            "Check `binary` under `engines` in models.yaml, or run `roost doctor`.",
        )
    how = f"with status {returncode}"
    if returncode < 0:
        how = f"on signal {-returncode} ({signal.strsignal(-returncode)})"
    return failure(
        Cause.CRASHED,
        f"ended {how} while {'serving' if loaded else 'loading'}",
        "Read the log's tail. `roost doctor` checks the installation.",
    )
