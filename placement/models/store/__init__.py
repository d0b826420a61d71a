"""Model files: found, inspected, downloaded, converted and verified."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from placement.models.store.digests import verify
    from placement.models.store.fetching import fetch
    from placement.models.store.inspection import inspect

__all__ = ["fetch", "inspect", "verify"]

_HOMES = {"fetch": "fetching", "inspect": "inspection", "verify": "digests"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `placement.models.store.records` stays light."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
