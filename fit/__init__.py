"""Pure planning: model shapes, memory estimates, `plan_fit` and refusals. No I/O, no clock."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fit.explain import as_json, describe
    from fit.launch import Engine, Footprint, Launch, Measured, Usage
    from fit.plan import Cost, Part, Placement, Plan, Refusal, Shortfall, Suggestion, Victim
    from fit.planner import already_running, plan_fit
    from fit.request import FitPolicy, FitRequest, ModelRules
    from fit.shape import ModelShape
    from fit.snapshot import RAM, Capabilities, NodeView, Pool, Resident, Snapshot

__all__ = [
    "RAM",
    "Capabilities",
    "Cost",
    "Engine",
    "FitPolicy",
    "FitRequest",
    "Footprint",
    "Launch",
    "Measured",
    "ModelRules",
    "ModelShape",
    "NodeView",
    "Part",
    "Placement",
    "Plan",
    "Pool",
    "Refusal",
    "Resident",
    "Shortfall",
    "Snapshot",
    "Suggestion",
    "Usage",
    "Victim",
    "already_running",
    "as_json",
    "describe",
    "plan_fit",
]

_MODULES = ("launch", "shape", "request", "plan", "snapshot", "planner", "explain")


def __getattr__(name: str) -> Any:
    """Imports on first use, so that a command that needs only `fit.units` starts fast."""
    for module in _MODULES if name in __all__ else ():
        if (found := getattr(import_module(f"fit.{module}"), name, None)) is not None:
            return found
    raise AttributeError(f"module 'fit' has no attribute {name!r}")
