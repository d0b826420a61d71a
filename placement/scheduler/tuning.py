"""The scheduler's tunable settings. The simulator's baseline policies override them."""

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
    """A busy model's time slice, as a fraction of the time it takes to swap it out and back in."""
    patience: float = 1.0
    """Scales the pressure that waiters need before a busy model is drained for them."""
    by_arrival: bool = False
    """Serve the model that has waited longest, ignoring its waiter count and its load time."""
    loads_ahead: bool = True
    shares_ram: bool = True
    """Decide in advance which instances may keep their weights in RAM when they are parked."""
