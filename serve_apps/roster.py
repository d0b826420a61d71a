"""Ray's nodes as Roost knows them: each with a lasting name, and settings from its labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from placement.errors import InputError
from placement.quantities import parse_size
from serve_apps.gateway.access import is_loopback
from serve_apps.settings import NodeSettings

HEAD = "node:__internal_head__"
"""A resource that Ray gives only to the head."""
EVERY_INTERFACE = ("", "0.0.0.0", "::")


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    id: str
    hostname: str
    ip: str
    resources: Mapping[str, float]
    labels: Mapping[str, str]

    @classmethod
    def of(cls, node: Mapping[str, Any]) -> "Member":
        """From an entry of `ray.nodes()`."""
        return cls(
            id=node["NodeID"],
            hostname=node["NodeManagerHostname"],
            ip=node["NodeManagerAddress"],
            resources=node["Resources"],
            labels=node.get("Labels", {}),
        )

    @property
    def seat(self) -> tuple[str, str]:
        """Only one runner can listen here, so a node that takes it is the old one, restarted."""
        return self.ip, self.labels.get("roost/port", "")

    def settings(self, common: NodeSettings) -> NodeSettings:
        """Raises `InputError`."""
        ram = self.labels.get("roost/ram")
        try:
            ram_limit_bytes = common.ram_limit_bytes if ram is None else parse_size(ram)
        except ValueError as error:
            raise InputError(f"its label roost/ram: {error}") from None
        # An address of one machine means nothing on another.
        shared = common.secret is None or is_loopback(common.host) or common.host in EVERY_INTERFACE
        return replace(
            common,
            host=common.host if shared else self.ip,
            port=self.port(common.port),
            ram_limit_bytes=ram_limit_bytes,
            peer_host=self.ip,
            peer_port=self.port(common.peer_port, "roost/peer-port"),
        )

    def port(self, default: int, label: str = "roost/port") -> int:
        if (text := self.labels.get(label)) is None:
            return default
        if not (text.isdecimal() and 0 < int(text) < 65536):
            raise InputError(f"its label {label}: {text!r} is not a port from 1 to 65535")
        return int(text)


class Roster:
    def __init__(self) -> None:
        self._members: dict[str, Member] = {}
        """The live ones, in the order in which they were first seen."""
        self._names: dict[tuple[str, str], str] = {}
        """By seat, kept while a node is away unless another needs the name."""

    def update(self, live: Iterable[Member], named: Mapping[str, str]) -> dict[str, Member]:
        """The nodes that should have a runner, by name. `named` has those that do, by node id.

        Ray takes a while to notice a death, so of two nodes in one seat the later counts.
        """
        found = {member.id: member for member in live}
        self._members = {id: old for id, old in self._members.items() if id in found}
        new = (member for id, member in found.items() if id not in self._members)
        for member in sorted(new, key=lambda m: (m.id not in named, HEAD not in m.resources, m.ip)):
            self._members[member.id] = member
            if member.id in named:
                self._names[member.seat] = named[member.id]
        seated = {member.seat: member for member in self._members.values()}
        roster: dict[str, Member] = {}
        for seat, member in sorted(seated.items(), key=lambda pair: pair[1].id not in named):
            base = member.labels.get("roost/name") or member.hostname
            full = "-".join(filter(None, (base, *seat)))
            former = self._names.get(seat)
            choices = (former if former in (base, full) else base, full)
            name = self._names[seat] = next(c for c in choices if c and c not in roster)
            roster[name] = member
        return roster
