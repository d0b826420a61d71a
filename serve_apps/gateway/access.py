"""Access control: API keys, each route's permission, and which web pages may call (CORS)."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import urlsplit

from aiohttp import web

from placement.storage.named_keys import ADMIN_KEY_NAME, API_KEY_NAME, HANDLE_KEY_NAME, digest
from serve_apps.addresses import is_loopback
from serve_apps.apis import APIS
from serve_apps.calls import ApiError
from serve_apps.gateway.errors import OLLAMA_PREFIX, error_response

APP_SCHEMES = ("app", "capacitor", "file", "tauri", "vscode-file", "vscode-webview")
"""The origin schemes of programs installed on the user's machine. No web site can have one."""
_FOREIGN = (
    "A page of another origin may call only inference, and only if Roost has an API key or "
    "`policy.allowed_origins` lists it."
)


class Permission(Enum):
    NOTHING = auto()
    USE = auto()
    """Inference and status. Any key will do."""
    OPERATE = auto()
    """Commands such as `roost unload`: the admin key, or see `Keys.admin_operates`."""
    CONFIGURE = auto()
    """Needs the admin key even on loopback, since a catalogue names programs to run."""


Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Endpoint = tuple[str, str, Permission, Handler]
Origins = Callable[[], Collection[str]]


@dataclass(slots=True)
class RequestInfo:
    """What is known of a request so far, for the log line that is written if it is refused."""

    key: str = ""
    """The name of its key. Empty if it needed none."""
    model: str | None = None
    recorded: bool = False
    """The request has a `RequestOutcome`, and is logged from that instead."""


REQUEST_INFO = web.RequestKey("info", RequestInfo)


@dataclass(slots=True, kw_only=True)
class Keys:
    """The accepted keys. Only digests are held, so the keys themselves never travel through Ray."""

    api: bytes | None
    admin: bytes
    admin_operates: bool
    """The user chose the admin key, so OPERATE routes need it and not just the API key."""
    handles: bytes | None = None
    """The key that the Serve ingress sends for calls made through a handle."""
    named: Mapping[str, str] | None = None
    """Key names from `roost keys`, by hex digest. Unless None, a key is required, even if empty."""

    @property
    def required(self) -> bool:
        return self.api is not None or self.named is not None

    def check(self, request: web.Request, need: Permission, origins: Collection[str]) -> str:
        """Returns the name of the request's key, or raises `ApiError`."""
        if need is Permission.NOTHING:
            return ""
        self._check_site(request, origins)
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        names = [name for key in keys if key and (name := self._name_of(digest(key.strip())))]
        if self.required and not names:
            message = "Send one of Roost's keys as a bearer token or in x-api-key."
            raise ApiError("invalid_api_key", message)
        operates = not self.admin_operates and (API_KEY_NAME in names or not self.required)
        if (
            need is Permission.USE
            or ADMIN_KEY_NAME in names
            or (need is Permission.OPERATE and operates)
        ):
            return names[0] if names else ""
        raise ApiError("forbidden", "This needs the admin key (ROOST_ADMIN_KEY).")

    def _name_of(self, offered: bytes) -> str | None:
        """Digests are compared and not keys, so the time taken reveals nothing about a key."""
        own = {self.handles: HANDLE_KEY_NAME, self.api: API_KEY_NAME, self.admin: ADMIN_KEY_NAME}
        return own.get(offered) or (self.named or {}).get(offered.hex())

    def allows_origin(self, request: web.Request, origins: Collection[str]) -> bool:
        """Whether a page of another origin may make this request: inference, and nothing else."""
        origin, path = request.headers.get("Origin", "").lower(), request.path
        inference = path in APIS or f"{path}/".startswith(("/v1/models/", OLLAMA_PREFIX))
        if not origin or not inference:
            return False
        if self.required or origin in origins:
            return True
        scheme, _, site = origin.partition("://")
        name = _host_name(site)
        return scheme in APP_SCHEMES or is_loopback(name) or name.endswith(".localhost")

    def _check_site(self, request: web.Request, origins: Collection[str]) -> None:
        """Refuse web pages of another origin, and those that reach us by DNS rebinding."""
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        foreign = origin is not None and origin.partition("://")[2].lower() != host.lower()
        if foreign and not self.allows_origin(request, origins):
            raise ApiError("forbidden", _FOREIGN)
        if not self.required and not is_loopback(_host_name(host)):
            message = "Without an API key, Roost answers only under a loopback name."
            raise ApiError("forbidden", message)


def _host_name(site: str) -> str:
    try:
        return urlsplit(f"//{site}").hostname or ""
    except ValueError:
        return ""


def add_cors(app: web.Application, keys: Keys, origins: Origins) -> None:
    """Answer preflights and add CORS headers. Call this before adding a catch-all route."""

    async def preflight(request: web.Request) -> web.Response:
        if not keys.allows_origin(request, origins()):
            return error_response(ApiError("forbidden", _FOREIGN), request.path)
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": asked,
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        if "Origin" in request.headers and keys.allows_origin(request, origins()):
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = "*"
            response.headers["Vary"] = "Origin"

    app.router.add_route("OPTIONS", "/{path:.*}", preflight)
    app.on_response_prepare.append(add_headers)
