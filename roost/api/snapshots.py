"""`roost.Snapshot`: a live cluster's state at one moment, to plan and simulate on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import fit
from fit.snapshot import NodeView
from placement.config.quantities import parse_size
from placement.config.yaml_file import load_record
from placement.errors import InputError
from placement.hardware.file import Hardware
from placement.simulator.experiment import emptied


@dataclass(frozen=True)
class Snapshot:
    nodes: tuple[NodeView, ...] = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    """Its catalogue, without `engines`, `profiles`, and models' `env` and `args`."""
    time_s: float
    """When it was taken, on the clock of the cluster's recorded trace."""

    def config_for(self, models: Iterable[str]) -> dict[str, Any]:
        """`config` with only these and the resident models, so that no other's files are needed."""
        kept = {*models, *(r.placement.model for node in self.nodes for r in node.residents)}
        return self.config | {
            "models": {k: v for k, v in self.config["models"].items() if k in kept}
        }

    def with_ram(self, cap: str | int | None) -> Self:
        """A copy under another `--ram`. It is emptied, since what is loaded now may not fit."""
        try:
            limit = None if cap is None else parse_size(str(cap))
        except ValueError as error:
            raise InputError(f"with_ram: {error}") from None
        nodes = (replace(n, ram=replace(n.ram, limit_bytes=limit)) for n in self.emptied().nodes)
        return replace(self, nodes=tuple(nodes))

    def with_nodes(self, *nodes: Mapping[str, Any]) -> Self:
        """A copy with more nodes, which start empty. Each is written as in a hardware file."""
        hardware = load_record({"nodes": nodes}, Hardware)
        if any(node.running for node in hardware.nodes):
            raise InputError("with_nodes: an added node starts empty; remove `running`")
        added = hardware.views()
        if taken := {node.name for node in added} & {node.name for node in self.nodes}:
            raise InputError(f"with_nodes: the cluster has a node called {min(taken)!r}; rename it")
        return replace(self, nodes=self.nodes + added)

    def emptied(self) -> Self:
        """A copy with every model unloaded."""
        return replace(self, nodes=tuple(map(emptied, self.nodes)))


Config = Mapping[str, Any] | Path | str
"""A `models.yaml`, or what one would hold."""
HardwareLike = Snapshot | Mapping[str, Any] | Path | str
"""A hardware file, what one would hold, or a snapshot."""


def as_hardware(given: HardwareLike) -> fit.Snapshot | Mapping[str, Any] | Path | str:
    return fit.Snapshot(nodes=given.nodes) if isinstance(given, Snapshot) else given
