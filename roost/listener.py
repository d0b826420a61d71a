"""Where Roost listens, and the keys that this takes."""

from dataclasses import dataclass

from placement.errors import InputError
from roost import keys
from roost.client import Client
from serve_apps.addresses import is_loopback
from serve_apps.gateway.access import Keys, digest


@dataclass(frozen=True, slots=True)
class Listener:
    host: str
    port: int

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def client(self) -> Client:
        """For the machine that listens, which a proxy may not be able to reach."""
        return Client(self.url, direct=True)

    def require_keys(self) -> None:
        api, admin = keys.api_key(), keys.chosen_admin_key()
        if not is_loopback(self.host) and not (api and admin and api != admin):
            raise InputError(
                f"--host {self.host} is beyond loopback. Set ROOST_API_KEY for clients, and a "
                "different ROOST_ADMIN_KEY for operations."
            )

    def keys(self) -> Keys:
        api, admin = keys.api_key(), keys.chosen_admin_key()
        return Keys(
            api=digest(api) if api else None,
            admin=digest(admin or keys.make_admin_key(self.port)),
            admin_operates=admin is not None,
        )
