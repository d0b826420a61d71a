"""Gives each Ray node a name that survives its restarts, and reads its `roost/` labels."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from placement.config.quantities import parse_size
from placement.errors import InputError
from serve_apps.addresses import is_loopback
from serve_apps.settings import NodeSettings

HEAD = "node:__internal_head__"
"""A resource that Ray gives only to the head."""
EVERY_INTERFACE = ("", "0.0.0.0", "::")

SAME_ADDRESS_WAIT_S = 12.0
"""Longer than the controller takes to give up on a node."""

GatewayAddress = tuple[str, str]
"""A node's IP address and its `roost/port` label, if any. A restart changes neither."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RayNode:
    id: str
    hostname: str
    ip: str
    resources: Mapping[str, float]
    labels: Mapping[str, str]

    @classmethod
    def of(cls, node: Mapping[str, Any]) -> "RayNode":
        """From an entry of `ray.nodes()`."""
        return cls(
            id=node["NodeID"],
            hostname=node["NodeManagerHostname"],
            ip=node["NodeManagerAddress"],
            resources=node["Resources"],
            labels=node.get("Labels", {}),
        )

    @property
    def address(self) -> GatewayAddress:
        return self.ip, self.labels.get("roost/port", "")

    def settings(self, common: NodeSettings) -> NodeSettings:
        """`common`, with this node's labels applied. Raises `InputError` for a bad label."""
        ram, gpus = self.labels.get("roost/ram"), self.labels.get("roost/gpus")
        if gpus is not None and not gpus.isdecimal():
            raise InputError(f"its label roost/gpus: {gpus!r} is not a number of GPUs")
        try:
            ram_limit_bytes = common.ram_limit_bytes if ram is None else parse_size(ram)
        except ValueError as error:
            raise InputError(f"its label roost/ram: {error}") from None
        # If --host is one machine's address, every node listens on its own address instead.
        shared = common.embedded or is_loopback(common.host) or common.host in EVERY_INTERFACE
        return replace(
            common,
            host=common.host if shared else self.ip,
            port=self.port(common.port),
            ram_limit_bytes=ram_limit_bytes,
            gpu_limit=None if gpus is None else int(gpus),
            peer_host=self.ip,
            peer_port=self.port(common.peer_port, "roost/peer-port"),
        )

    def port(self, default: int, label: str = "roost/port") -> int:
        if (text := self.labels.get(label)) is None:
            return default
        if not (text.isdecimal() and 0 < int(text) < 65536):
            raise InputError(f"its label {label}: {text!r} is not a port from 1 to 65535")
        return int(text)


class NodeRegistry:
    def __init__(self) -> None:
        self._names: dict[GatewayAddress, str] = {}
        """A name is remembered while its node is away, so that it gets the same one back."""
        self._first_seen: dict[str, float] = {}

    def settled(
        self,
        live: Collection[RayNode],
        named: Mapping[str, str],
        silent: Collection[str],
        now: float,
    ) -> list[RayNode]:
        """`live`, without new nodes that have the address of a node that still seems to run.

        Such a node may be the old one, restarted before its silence was noticed. It is held back
        for `SAME_ADDRESS_WAIT_S`, so that it is not given a second name.
        """
        self._first_seen = {node.id: self._first_seen.get(node.id, now) for node in live}
        taken = {n.address for n in live if n.id in named and named[n.id] not in silent}
        return [
            n
            for n in live
            if n.id in named
            or n.address not in taken
            or now - self._first_seen[n.id] > SAME_ADDRESS_WAIT_S
        ]

    def update(
        self,
        live: Collection[RayNode],
        named: Mapping[str, str],
        silent: Collection[str] = (),
        leaving: Collection[str] = (),
    ) -> dict[str, RayNode]:
        """The nodes that should have a runner, by name. `named` has those that do, by node id.

        Ray takes a while to notice a death. So a new node at the address of a `silent` one is taken
        to be that node, restarted. For a while both have a runner of that name, and the name goes
        to the one whose id is not in `leaving`.
        """
        staying_last = sorted(live, key=lambda node: node.id not in leaving)
        by_name = {named[node.id]: node for node in staying_last if node.id in named}
        for name, node in by_name.items():
            self._names.setdefault(node.address, name)
        new = (node for node in live if node.id not in named)
        for node in sorted(new, key=lambda n: (HEAD not in n.resources, n.address, n.id)):
            base = node.labels.get("roost/name") or node.hostname
            full = "-".join(filter(None, (base, *node.address)))
            former = self._names.get(node.address)
            for name in (full if former == full else base, full, f"{base}-{node.id[-6:]}"):
                rival = by_name.get(name)
                if rival is None or (
                    name in silent and rival.address == node.address and rival.id in named
                ):
                    break
            by_name[name] = node
            self._names.setdefault(node.address, name)
        return by_name
