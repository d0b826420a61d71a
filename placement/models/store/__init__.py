"""The model store: finds, inspects, downloads, converts and verifies a model's files."""

from placement.models.store.disk import verify
from placement.models.store.fetching import fetch
from placement.models.store.inspection import inspect

__all__ = ["fetch", "inspect", "verify"]
