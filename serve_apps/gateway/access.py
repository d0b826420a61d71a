"""Who may call what."""

import hashlib
import hmac
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import urlsplit

from aiohttp import web

from serve_apps.addresses import is_loopback
from serve_apps.calls import ApiError


class Need(Enum):
    NOTHING = auto()
    USE = auto()
    OPERATE = auto()
    CONFIGURE = auto()
    """A catalogue names programs to run, so this needs a key even on loopback."""


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


@dataclass(frozen=True, slots=True, kw_only=True)
class Keys:
    """Digests, so that the keys themselves never travel through Ray."""

    api: bytes | None
    admin: bytes
    admin_operates: bool
    """The admin key was chosen by the user, and then guards every operation."""

    def check(self, request: web.Request, need: Need) -> None:
        if need is Need.NOTHING:
            return
        self._check_site(request)
        for_admin = need is Need.CONFIGURE or (need is Need.OPERATE and self.admin_operates)
        if self.api is None and not for_admin:
            return
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        offered = [digest(key.strip()) for key in keys if key]
        if any(hmac.compare_digest(key, self.admin) for key in offered):
            return
        known = self.api is None or any(hmac.compare_digest(key, self.api) for key in offered)
        if not known:
            message = "Send Roost's API key as a bearer token or in x-api-key."
            raise ApiError("invalid_api_key", message)
        if for_admin:
            raise ApiError("forbidden", "This needs the admin key (ROOST_ADMIN_KEY).")

    def _check_site(self, request: web.Request) -> None:
        """Keep out web pages: those of another origin, and those whose name was rebound to us."""
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise ApiError("forbidden", "Requests from a page of another origin are refused.")
        try:
            local = self.api is not None or is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            local = False
        if not local:
            message = "Without an API key, Roost answers only under a loopback name."
            raise ApiError("forbidden", message)
