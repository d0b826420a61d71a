"""Pure planning: model shapes, memory estimates, `plan_fit` and refusals. No I/O, no clock."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fit.explain import as_json, describe
    from fit.plan import Plan, Refusal
    from fit.planner import plan_fit
    from fit.request import FitPolicy, FitRequest
    from fit.snapshot import Snapshot

__all__ = [
    "FitPolicy",
    "FitRequest",
    "Plan",
    "Refusal",
    "Snapshot",
    "as_json",
    "describe",
    "plan_fit",
]

_MODULES = ("request", "plan", "snapshot", "planner", "explain")


def __getattr__(name: str) -> Any:
    """Imports on first use, so that a command that needs only `fit.units` starts fast."""
    for module in _MODULES if name in __all__ else ():
        if (found := getattr(import_module(f"fit.{module}"), name, None)) is not None:
            return found
    raise AttributeError(f"module 'fit' has no attribute {name!r}")
