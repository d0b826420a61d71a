"""The model store: finds, inspects, downloads, converts and verifies a model's files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from placement.models.store.disk import verify

if TYPE_CHECKING:
    from placement.models.store.fetching import fetch
    from placement.models.store.inspection import inspect

__all__ = ["fetch", "inspect", "verify"]

_MODULES = {"fetch": "fetching", "inspect": "inspection"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `roost list` and `roost rm` load no header readers."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
