"""How Roost is to run: as a whole, and on one node."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from placement.config.catalogue import Catalogue
from serve_apps.gateway.access import Keys


@dataclass(frozen=True, slots=True)
class StartedFrom:
    """Where the first catalogue was read. Paths in one from another machine mean the same."""

    file: Path | None = None
    """None if the models were named on the command line."""
    folder: Path = field(default_factory=Path.cwd)
    home: Path = field(default_factory=Path.home)

    @classmethod
    def of(cls, file: Path | None) -> "StartedFrom":
        return cls(file.absolute(), file.absolute().parent) if file else cls()


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeSettings:
    host: str
    port: int
    keys: Keys
    ram_limit_bytes: int | None = None
    gpu_limit: int | None = None
    started_from: StartedFrom = field(default_factory=StartedFrom)
    secret: str | None = field(default=None, repr=False)
    """What gateways show other nodes' runners. None on one machine, which opens no such port."""
    peer_host: str = "127.0.0.1"
    peer_port: int = 0
    owner: int | str = ""
    """What `roost down` ends: the process of `roost serve`, or on a cluster a Serve application."""

    @property
    def embedded(self) -> bool:
        """Roost started this Ray, for one machine."""
        return self.secret is None


@dataclass(frozen=True, slots=True, kw_only=True)
class RunSettings:
    """One life of Roost, from `roost serve` to `roost down`."""

    catalogue: Catalogue
    settings: NodeSettings
    """For the nodes whose labels do not say otherwise."""
    autoscale: bool | None = None
    """None leaves it to the file that `ray up` was given."""
    options: str = ""
    """A digest of the options and keys that only a new start can change."""
    follows_file: bool = False
    """Its file is on the head, and is read again whenever Serve's config is deployed."""
    keyed: bool = False
    """It has the keys that it needs in order to answer beyond loopback."""
    handle_key: str = field(default="", repr=False)
    """What the ingress shows the head's gateway for a call that came by a Serve handle."""
    id: str = field(default_factory=lambda: secrets.token_hex(3))
