"""The options of a Roost on a cluster, from `roost serve --address` or from Serve's config."""

import secrets
from dataclasses import astuple, dataclass, replace
from hashlib import sha256
from pathlib import Path

from placement.config.catalogue import Catalogue
from placement.storage.named_keys import digest
from roost import keys
from roost.serving.listener import Listener, has_network_keys
from serve_apps.addresses import DEFAULT_PORT
from serve_apps.settings import NodeSettings, RunSettings, StartedFrom


@dataclass(frozen=True, slots=True)
class ClusterOptions:
    host: str
    port: int | None
    """None if it was not chosen."""
    ram_limit_bytes: int | None
    autoscale: bool | None

    def digest(self) -> str:
        port = DEFAULT_PORT if self.port is None else self.port
        chosen = (*astuple(replace(self, port=port)), keys.api_key(), keys.chosen_admin_key())
        return sha256(ascii(chosen).encode()).hexdigest()

    def run(self, catalogue: Catalogue, listener: Listener, file: Path | None) -> RunSettings:
        """The settings of a new run. Call it on a node: it may write that node's admin key."""
        from serve_apps.ray.fleet import this_node

        handle_key = secrets.token_urlsafe(32)
        accepted = replace(listener, port=this_node().port(listener.port)).keys()
        settings = NodeSettings(
            host=listener.host,
            port=listener.port,
            keys=replace(accepted, handles=digest(handle_key)),
            ram_limit_bytes=self.ram_limit_bytes,
            started_from=StartedFrom.of(file),
            secret=secrets.token_urlsafe(32),
        )
        return RunSettings(
            catalogue=catalogue,
            settings=settings,
            autoscale=self.autoscale,
            options=self.digest(),
            keyed=has_network_keys(),
            handle_key=handle_key,
        )
