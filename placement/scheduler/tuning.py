"""The figures of the scheduler's timing, which the simulator tunes and its baselines replace."""

from collections.abc import Callable
from dataclasses import dataclass

from fit import plan_fit
from fit.plan import Plan, Refusal
from fit.request import FitPolicy, FitRequest
from fit.snapshot import Snapshot

Planner = Callable[[Snapshot, FitRequest, FitPolicy], Plan | Refusal]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    plan: Planner = plan_fit
    slice_per_swap: float = 0.25
    """A busy model keeps its place for this many times what its return would cost."""
    patience: float = 1.0
    """Scales the pressure that waiters need before a busy model is drained for them."""
    overdue_share: float = 0.5
    """Of `queue_timeout`. Past it a model counts for more, has no patience and holds its GPUs."""
    by_arrival: bool = False
    """Serve the model that has waited longest, whatever its waiters and its cost."""
    loads_ahead: bool = True
    shares_ram: bool = True
    """Decide in advance which instances may keep their weights in RAM when they are parked."""
