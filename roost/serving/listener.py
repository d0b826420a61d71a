"""The host and port that Roost listens on, and the keys that it requires there."""

import socket
from dataclasses import dataclass, replace

from placement.errors import InputError, RoostError
from placement.storage.home import roost_state
from placement.storage.named_keys import KeyStore, digest
from roost import keys
from roost.client import Client
from serve_apps.addresses import is_loopback, local_url
from serve_apps.gateway.access import Keys


@dataclass(frozen=True, slots=True)
class Listener:
    host: str
    port: int

    @property
    def url(self) -> str:
        return local_url(self.host, self.port)

    def client(self) -> Client:
        """A client on the same machine. It ignores HTTP proxies, which may not reach this host."""
        return Client(self.url, direct=True)

    def on_free_port(self) -> "Listener":
        """Checks that the port is free, and replaces port 0 with a real one."""
        host, port = self.host, self.port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            with socket.create_server((host, port), family=family) as probe:
                return replace(self, port=probe.getsockname()[1])
        except OverflowError:
            raise InputError(f"--port: {port} is not between 0 and 65535") from None
        except OSError as error:
            reason = (error.strerror or str(error)).partition(" (while")[0]
            raise RoostError(
                f"cannot listen on {host} port {port}: {reason}. Choose another with --host or "
                "--port, or stop a running Roost with `roost down`."
            ) from None

    def require_keys(self) -> None:
        if not has_network_keys() and not is_loopback(self.host):
            raise InputError(
                f"--host {self.host} is beyond loopback. Set ROOST_API_KEY for clients, or give "
                "them keys with `roost keys add NAME`. Set a different ROOST_ADMIN_KEY for "
                "operations."
            )

    def keys(self) -> Keys:
        api, admin = keys.api_key(), keys.chosen_admin_key()
        return Keys(
            api=digest(api) if api else None,
            admin=digest(admin or keys.make_admin_key(self.port)),
            admin_operates=admin is not None,
            named={} if _has_named_keys() else None,  # The controller gives the list.
        )


def has_network_keys() -> bool:
    """Whether Roost may answer beyond loopback: clients have a key, and operators another."""
    api, admin = keys.api_key(), keys.chosen_admin_key()
    return bool((_has_named_keys() or api) and admin and api != admin)


def _has_named_keys() -> bool:
    """Raises `InputError` if their file is damaged."""
    return KeyStore(roost_state()).keys() is not None
