"""Ray's nodes as Roost knows them: each with a lasting name, and settings from its labels."""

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

DOUBT_S = 12.0
"""Longer than the controller takes to give up on a node."""

Seat = tuple[str, str]
"""Where a node's gateway is: its address, and the port if a label gives one."""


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
    def seat(self) -> Seat:
        return self.ip, self.labels.get("roost/port", "")

    @property
    def gpu_limit(self) -> int | None:
        """Raises `InputError`."""
        text = self.labels.get("roost/gpus")
        if text is not None and not text.isdecimal():
            raise InputError(f"its label roost/gpus: {text!r} is not a number of GPUs")
        return None if text is None else int(text)

    def settings(self, common: NodeSettings) -> NodeSettings:
        """Raises `InputError`."""
        ram = self.labels.get("roost/ram")
        try:
            ram_limit_bytes = common.ram_limit_bytes if ram is None else parse_size(ram)
        except ValueError as error:
            raise InputError(f"its label roost/ram: {error}") from None
        # An address of one machine means nothing on another.
        shared = common.embedded or is_loopback(common.host) or common.host in EVERY_INTERFACE
        return replace(
            common,
            host=common.host if shared else self.ip,
            port=self.port(common.port),
            ram_limit_bytes=ram_limit_bytes,
            gpu_limit=self.gpu_limit,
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
        self._names: dict[Seat, str] = {}
        """Kept while a node is away, unless another needs the name."""
        self._first_seen: dict[str, float] = {}

    def settled(
        self,
        live: Collection[RayNode],
        named: Mapping[str, str],
        silent: Collection[str],
        now: float,
    ) -> list[RayNode]:
        """Leaves out, for a while, a newcomer in the seat of a node that still seems to run.

        It may be that node, restarted so quickly that its silence has not been noticed yet.
        """
        self._first_seen = {member.id: self._first_seen.get(member.id, now) for member in live}
        taken = {m.seat for m in live if m.id in named and named[m.id] not in silent}
        return [
            m
            for m in live
            if m.id in named or m.seat not in taken or now - self._first_seen[m.id] > DOUBT_S
        ]

    def update(
        self,
        live: Collection[RayNode],
        named: Mapping[str, str],
        silent: Collection[str] = (),
        leaving: Collection[str] = (),
    ) -> dict[str, RayNode]:
        """The nodes that should have a runner, by name. `named` has those that do, by node id.

        Ray takes a while to notice a death. So a newcomer in the seat of a node whose name is
        `silent` is taken for that node, restarted. Both then have a runner of that name for a
        while, and the name goes to the one whose id is not in `leaving`.
        """
        staying_last = sorted(live, key=lambda member: member.id not in leaving)
        roster = {named[member.id]: member for member in staying_last if member.id in named}
        for name, member in roster.items():
            self._names.setdefault(member.seat, name)
        new = (member for member in live if member.id not in named)
        for member in sorted(new, key=lambda m: (HEAD not in m.resources, m.seat, m.id)):
            base = member.labels.get("roost/name") or member.hostname
            full = "-".join(filter(None, (base, *member.seat)))
            former = self._names.get(member.seat)
            for name in (full if former == full else base, full, f"{base}-{member.id[-6:]}"):
                holder = roster.get(name)
                if holder is None or (
                    name in silent and holder.seat == member.seat and holder.id in named
                ):
                    break
            roster[name] = member
            self._names.setdefault(member.seat, name)
        return roster
