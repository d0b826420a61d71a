"""The selftest's report. Safe to share: it has no path, host or user name, GPU UUID or log."""

from dataclasses import dataclass, field

from fit.launch import Launch
from fit.snapshot import Speeds
from fit.units import MiB

TOLERANCE_BYTES = 100 * MiB
"""How far an engine may exceed its estimate before the estimate counts as wrong."""


@dataclass(slots=True, kw_only=True)
class MemoryCheck:
    pool: str
    """RAM, or a GPU by its index."""
    estimate_bytes: int
    measured_bytes: int | None = None


@dataclass(slots=True, kw_only=True)
class Trial:
    """One launch of one stand-in. Speeds are the best of its rounds."""

    model: str
    launch: Launch
    gpus: tuple[str, ...]
    """The cards' names."""
    memory: list[MemoryCheck] = field(default_factory=list)
    start_s: float | None = None
    prefill_tokens_s: float = 0.0
    decode_tokens_s: float = 0.0
    skipped: str = ""
    """Why it was not tried."""
    failure: str = ""
    """Why it failed, or how its estimate was wrong."""


@dataclass(slots=True, kw_only=True)
class Report:
    version: int = 1
    engine: str
    build: str
    machine: dict[str, object]
    trials: list[Trial] = field(default_factory=list)
    swap_s: dict[str, float] = field(default_factory=dict)
    """By "cpu" or "gpu": from the order to stop one model to another's first token."""
    speeds: Speeds | None = None
    """What was stored for the planner."""

    @property
    def ok(self) -> bool:
        ran = any(trial.decode_tokens_s for trial in self.trials)
        return ran and not any(trial.failure for trial in self.trials)
