"""Sharing a cluster with Serve's HTTP proxy, which belongs to every application on it.

Roost and the proxy both default to port 8000. Whichever starts first keeps it.
"""

import socket
from collections.abc import Collection
from itertools import count

from ray import serve

from placement.errors import InputError
from serve_apps.addresses import DEFAULT_PORT, local_url
from serve_apps.ray.internals import proxy_address, serve_controller
from serve_apps.ray.node_registry import EVERY_INTERFACE

ROUTE_PREFIX = "/llm"


def ensure_serve(host: str, gateway_ports: Collection[str | None]) -> None:
    """Starts Serve unless it is running, with its proxy on a port that no gateway uses."""
    if serve_controller() is None:
        proxy_host = (host or "0.0.0.0") if host in EVERY_INTERFACE else "127.0.0.1"
        port = next(p for p in count(DEFAULT_PORT) if str(p) not in gateway_ports and _is_free(p))
        serve.start(http_options={"host": proxy_host, "port": port})


def gateway_port(chosen: int | None) -> int:
    """Roost's own port: `chosen`, else the default, else the next if the proxy has the default."""
    proxy = proxy_address()
    port = DEFAULT_PORT if chosen is None else chosen
    if proxy is None or proxy[1] != port:
        return port
    if chosen is None:
        return port + 1
    raise InputError(
        f"Serve's proxy listens on port {port} of this cluster's nodes. Give Roost another port; "
        f"it is then also served through the proxy, under {ROUTE_PREFIX}."
    )


def describe() -> str:
    if proxy := proxy_address():
        return f"Serve's proxy has it too, at {local_url(*proxy)}{ROUTE_PREFIX}/v1"
    return f"Serve was started without a proxy on this cluster, so there is no {ROUTE_PREFIX}."


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("", port)).close()
    except OSError:
        return False
    return True
