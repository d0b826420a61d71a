"""An HTTP client for a running Roost. It uses urllib, because the commands must start fast."""

import argparse
import json
import os
from http.client import HTTPException
from pathlib import Path
from typing import Any, cast
from urllib.error import HTTPError
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from placement.errors import InputError, RoostError
from placement.protocol.status import ClusterStatus
from roost.keys import api_key, chosen_admin_key, stored_admin_key
from serve_apps.addresses import is_loopback

DEFAULT_URL = "http://127.0.0.1:8000"
QUICK_TIMEOUT_S = 60.0
HEALTH_TIMEOUT_S = 2.0
DOWN_TIMEOUT_S = 9.0
APPLY_TIMEOUT_S = 240.0
EXIT_CODES = {"does_not_fit": 3, "model_not_found": 2, "invalid_request": 2}


class NotRunning(RoostError):
    """No Roost answers at the URL."""


class Refused(RoostError):
    """Roost answered with an error. `error` is the `error` object of its reply."""

    def __init__(self, error: dict[str, Any]) -> None:
        tail = error.get("load_failure", {}).get("log_tail")
        super().__init__(error["message"] + (f"\nThe engine's last lines:\n{tail}" if tail else ""))
        self.error = error
        self.exit_code = EXIT_CODES.get(error["code"], 1)


def add_url_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"of the running Roost (ROOST_URL, else {DEFAULT_URL})")


def _query(values: dict[str, object]) -> str:
    return urlencode(values, errors="surrogateescape")


class Client:
    def __init__(
        self, url: str | None = None, key: str | None = None, direct: bool = False
    ) -> None:
        """Uses the environment's HTTP proxy, unless `direct` is set or the host is this machine."""
        url = url or os.environ.get("ROOST_URL") or DEFAULT_URL
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            port = parts.port
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
        except ValueError:
            raise InputError(f"{url!r} is not a URL like {DEFAULT_URL}") from None
        self._key = key or chosen_admin_key() or api_key()
        local = is_loopback(parts.hostname)
        self._local_port = port if local else None
        self._opener = build_opener(ProxyHandler({} if local or direct else None))

    def healthy(self) -> bool:
        return self.trouble() is None

    def trouble(self) -> NotRunning | Refused | None:
        """The error that /health gives, or None while Roost can load models."""
        try:
            self._call("/health", timeout_s=HEALTH_TIMEOUT_S)
        except (NotRunning, Refused) as error:
            return error
        return None

    def listening(self) -> bool:
        return not isinstance(self.trouble(), NotRunning)

    def status(self) -> ClusterStatus:
        return cast(ClusterStatus, self._call("/roost/status"))

    def plan(self, model: str) -> dict[str, Any]:
        return self._call("/roost/plan", {"model": model})

    def load(self, model: str) -> dict[str, Any]:
        return self._call("/roost/load", {"model": model}, timeout_s=None)

    def unload(self, model: str) -> dict[str, Any]:
        return self._call("/roost/unload", {"model": model})

    def apply(
        self, catalogue: dict[str, Any], *, dry_run: bool = False, **query: object
    ) -> dict[str, Any]:
        """docs/reference/http-api.md lists the parameters that `query` may hold."""
        path = "/roost/apply/dry-run" if dry_run else "/roost/apply"
        return self._call(f"{path}?{_query(query)}", catalogue, timeout_s=APPLY_TIMEOUT_S)

    def undo(self, *, dry_run: bool = False) -> dict[str, Any]:
        path = "/roost/undo/dry-run" if dry_run else "/roost/undo"
        return self._call(path, {}, timeout_s=APPLY_TIMEOUT_S)

    def served_file(self) -> Path | None:
        """The file that a Roost on this machine was started with, if one runs and will say."""
        try:
            file = self._call("/roost/file")["file"] if self.local else None
        except (NotRunning, Refused):
            return None
        return Path(file) if file else None

    @property
    def local(self) -> bool:
        return self._local_port is not None

    def logs(self, model: str, lines: int) -> dict[str, Any]:
        return self._call(f"/roost/logs?{_query({'model': model, 'lines': lines})}")

    def drain(self, node: str, action: str) -> str:
        """Starts the action and does not wait. Returns the node's name, even for an address."""
        return str(self._call("/roost/drain", {"node": node, "action": action})["node"])

    def keys(self) -> dict[str, Any]:
        return self._call("/roost/keys")

    def change_key(self, action: str, name: str) -> dict[str, Any]:
        """`action` is `add` or `revoke`."""
        return self._call(f"/roost/keys/{action}", {"name": name})

    def down(self) -> None:
        self._call("/roost/down", {}, timeout_s=DOWN_TIMEOUT_S)

    def model(self, name: str) -> dict[str, Any]:
        return self._call(f"/v1/models/{quote(name, safe='')}")

    def snapshot(self) -> dict[str, Any]:
        return self._call("/roost/snapshot")

    def trace(self) -> bytes:
        return self._fetch("/roost/trace")

    def complete(self, request: dict[str, Any]) -> bytes:
        return self._fetch("/v1/completions", request, timeout_s=None)

    def chat(self, request: dict[str, Any]) -> dict[str, Any]:
        return self._call("/v1/chat/completions", request, timeout_s=None)

    def _call(
        self, path: str, body: dict[str, Any] | None = None, **options: Any
    ) -> dict[str, Any]:
        try:
            return dict(json.loads(self._fetch(path, body, **options)))
        except (ValueError, TypeError):
            raise self._not_roost() from None

    def _fetch(
        self,
        path: str,
        body: dict[str, Any] | None = None,
        *,
        timeout_s: float | None = QUICK_TIMEOUT_S,
    ) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if self._key:
            # The gateway checks UTF-8, and urllib writes a header as Latin-1.
            bearer = f"Bearer {self._key}".encode(errors="surrogateescape").decode("latin-1")
            request.add_unredirected_header("Authorization", bearer)
        if self._local_port and (stored := stored_admin_key(self._local_port)):
            request.add_unredirected_header("x-api-key", stored)
        try:
            try:
                with self._opener.open(request, timeout=timeout_s) as response:
                    return bytes(response.read())
            except HTTPError as error:
                raise Refused(json.load(error)["error"]) from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            advice = "Start one with `roost serve`, or give --url."
            raise NotRunning(f"No Roost answers at {self.url} ({cause}). {advice}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._not_roost() from None

    def _not_roost(self) -> NotRunning:
        return NotRunning(f"What answers at {self.url} is not Roost.")
