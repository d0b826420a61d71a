"""The settings of one run of Roost, and of each node in it. They are pickled to the nodes."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from placement.config.catalogue import Catalogue
from placement.protocol.pickling import PROTOCOL
from serve_apps.gateway.access import Keys


@dataclass(frozen=True, slots=True)
class StartedFrom:
    """Where the first catalogue was read. Paths in later catalogues are resolved the same way."""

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
    """The peer servers' shared secret. None on one machine, which runs no peer server."""
    peer_host: str = "127.0.0.1"
    peer_port: int = 0
    owner: int | str = ""
    """What `roost down` ends: the process of `roost serve`, or on a cluster a Serve application."""
    protocol: int = PROTOCOL
    """The protocol of the release that started this run."""

    @property
    def embedded(self) -> bool:
        """Roost started this Ray, for one machine."""
        return self.secret is None


@dataclass(frozen=True, slots=True, kw_only=True)
class RunSettings:
    """One run of Roost, from `roost serve` to `roost down`."""

    catalogue: Catalogue
    settings: NodeSettings
    """The defaults for every node. A node's labels can override them."""
    autoscale: bool | None = None
    """None leaves it to the file that `ray up` was given."""
    options: str = ""
    """A digest of the options and keys that only a new start can change."""
    follows_file: bool = False
    """Started by `serve deploy`, so models.yaml is read again at each deployment."""
    keyed: bool = False
    """Roost has the keys that it needs to answer beyond loopback."""
    handle_key: str = field(default="", repr=False)
    """The key that the ingress sends to the head's gateway for calls made through a handle."""
    id: str = field(default_factory=lambda: secrets.token_hex(3))
