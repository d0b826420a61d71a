"""Reads the autoscaler's limits, and turns the scheduler's need for a node into Ray's terms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from placement.scheduler.commands import AskForNode
from serve_apps.ray.node_registry import RayNode

LAUNCHER_FILE = Path("~/ray_bootstrap_config.yaml")
"""Where `ray up` leaves its file on the head, with every default filled in."""


@dataclass(frozen=True, slots=True)
class Bounds:
    elastic: bool = False
    """The file allows a range of workers."""
    least_workers: int = 0


def launcher_bounds(path: Path = LAUNCHER_FILE) -> Bounds:
    try:
        kinds = yaml.safe_load(path.expanduser().read_text())["available_node_types"].values()
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return Bounds()
    ranges = [(kind.get("min_workers", 0), kind.get("max_workers", 0)) for kind in kinds]
    return Bounds(any(least < most for least, most in ranges), sum(least for least, _ in ranges))


def bundles_for(asks: Iterable[AskForNode], serving: Sequence[RayNode]) -> list[dict[str, float]]:
    """A resource request that needs one more node than are in service. Empty if none is needed.

    Ray reads a request as the capacity that the whole cluster must have. So each node in service
    gets a bundle that fills it, and a node that is still starting already satisfies the last.
    """
    ask = max(asks, key=lambda ask: (ask.gpu, ask.need_bytes), default=None)
    if ask is None:
        return []
    filled = [
        {key: amount for key in ("CPU", "GPU") if (amount := node.resources.get(key))}
        for node in serving
    ]
    if ask.gpu:
        extra = {"GPU": 1.0}
    else:
        # Ray counts less `memory` than a node has RAM, so a larger request might never be met.
        most = max((node.resources.get("memory", 0.0) for node in serving), default=0.0)
        extra = {"CPU": 1.0, "memory": float(min(ask.need_bytes, int(most * 0.9)))}
    return [*filter(None, filled), extra]
