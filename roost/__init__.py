"""Roost: serve more models than fit in memory behind one endpoint.

This is the Python API, described in docs/reference/python-api.md. Tables and plots need the extra
`notebooks`.
"""

from functools import cache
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


@cache
def _exports() -> dict[str, str]:
    """Each public name's module, read from the imports above so that names are listed once."""
    import ast
    from pathlib import Path

    nodes = ast.walk(ast.parse(Path(__file__).read_bytes()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.asname: str(i.module) for i in imports for name in i.names if name.asname}


def __getattr__(name: str) -> Any:
    """Imports a name on first use, because every command would otherwise pay for all of them."""
    if name == "__all__":
        return __dir__()
    if name in _exports():
        return getattr(import_module(_exports()[name]), name)
    raise AttributeError(f"module 'roost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(_exports())
