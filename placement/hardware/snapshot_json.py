"""Encodes a live cluster's nodes and catalogue as JSON, so that a client can plan against them."""

from typing import Any

import msgspec

from fit.snapshot import NodeView, Snapshot
from placement.config.catalogue import Catalogue
from placement.errors import RoostError

VERSION = 1
PRIVATE_KEYS: Any = {"engines": True, "profiles": True, "models": {"__all__": {"env", "args"}}}
"""Left out of the catalogue: these keys may hold secrets, and no plan depends on them."""


def encode(snapshot: Snapshot, catalogue: Catalogue, time_s: float) -> dict[str, Any]:
    config = catalogue.model_dump(mode="json", exclude_defaults=True, exclude=PRIVATE_KEYS)
    nodes = msgspec.to_builtins(snapshot.nodes)
    return {"version": VERSION, "time_s": time_s, "nodes": nodes, "config": config}


def decode(document: dict[str, Any]) -> tuple[tuple[NodeView, ...], dict[str, Any], float]:
    """The nodes, the catalogue as plain data, and the time on the clock of the recorded trace."""
    if document.get("version") != VERSION:
        raise RoostError("The cluster runs another version of Roost; install the same one here.")
    nodes = msgspec.convert(document["nodes"], tuple[NodeView, ...])
    return nodes, document["config"], document["time_s"]
