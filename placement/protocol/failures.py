"""Why an engine did not load, or stopped working."""

from dataclasses import dataclass
from enum import StrEnum

from fit.launch import Measured


class Cause(StrEnum):
    OUT_OF_MEMORY = "out_of_memory"
    OOM_KILLED = "oom_killed"
    BAD_FILE = "bad_file"
    BAD_ARGUMENT = "bad_argument"
    UNSUPPORTED_ARCHITECTURE = "unsupported_architecture"
    MISSING_ENGINE = "missing_engine"
    CPU_ONLY_BUILD = "cpu_only_build"
    UNDEFINED_SYMBOL = "undefined_symbol"
    MISPLACED = "misplaced"
    STALLED = "stalled"
    CRASHED = "crashed"


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    cause: Cause
    message: str
    advice: str = ""
    log_tail: str = ""
    """The engine's last lines. Never holds a prompt or a reply."""
    learned: Measured | None = None
    """What later plans for the model must respect, so as not to fail in the same way."""
