"""Roost: serve more models than fit in memory behind one endpoint.

This is the Python API, described in docs/reference/python-api.md. Tables and plots need the extra
`notebooks`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fit.cards import NAMED_GPUS as NAMED_GPUS
    from placement.errors import RoostError as RoostError
    from placement.hardware.named_models import NAMED_MODELS as NAMED_MODELS
    from placement.simulator import POLICIES as POLICIES
    from placement.simulator import Traits as Traits
    from placement.simulator import workloads as workloads
    from roost.api.estimates import Estimate as Estimate
    from roost.api.estimates import estimate as estimate
    from roost.api.live import Cluster as Cluster
    from roost.api.live import start as start
    from roost.api.measured import measured_speeds as measured_speeds
    from roost.api.measured import measured_traits as measured_traits
    from roost.api.plans import Plan as Plan
    from roost.api.plans import Refusal as Refusal
    from roost.api.plans import plan as plan
    from roost.api.simulations import Simulation as Simulation
    from roost.api.simulations import compare as compare
    from roost.api.simulations import read_trace as read_trace
    from roost.api.simulations import simulate as simulate
    from roost.api.sizing import Sizing as Sizing
    from roost.api.sizing import size as size
    from roost.api.snapshots import Snapshot as Snapshot


_EXPORTS = {
    "fit.cards": ("NAMED_GPUS",),
    "placement.errors": ("RoostError",),
    "placement.hardware.named_models": ("NAMED_MODELS",),
    "placement.simulator": ("POLICIES", "Traits", "workloads"),
    "roost.api.estimates": ("Estimate", "estimate"),
    "roost.api.live": ("Cluster", "start"),
    "roost.api.measured": ("measured_speeds", "measured_traits"),
    "roost.api.plans": ("Plan", "Refusal", "plan"),
    "roost.api.simulations": ("Simulation", "compare", "read_trace", "simulate"),
    "roost.api.sizing": ("Sizing", "size"),
    "roost.api.snapshots": ("Snapshot",),
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> Any:
    """Imports a name on first use, because every command would otherwise pay for all of them."""
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'roost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
