"""Sharing a cluster with Serve's HTTP proxy, which belongs to every application on it.

Roost and the proxy both default to port 8000. Whichever starts first keeps it.
"""

import socket
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray
from ray import serve

from placement.errors import InputError
from serve_apps.addresses import DEFAULT_PORT, local_url
from serve_apps.ray.node_registry import EVERY_INTERFACE

ROUTE_PREFIX = "/llm"


@dataclass(frozen=True, slots=True)
class Proxy:
    host: str
    port: int


def ensure_serve(host: str, gateway_ports: Collection[str | None]) -> None:
    """Start Serve, with a proxy that keeps off Roost's ports. One that runs is left as it is."""
    if _serve_controller() is None:
        proxy_host = (host or "0.0.0.0") if host in EVERY_INTERFACE else "127.0.0.1"
        serve.start(http_options={"host": proxy_host, "port": _spare_port(gateway_ports)})


def running_proxy() -> Proxy | None:
    """None if Serve was started without one. No public call gives its address."""
    controller = _serve_controller()
    if controller is None:
        return None
    options, location = ray.get(
        [controller.get_http_config.remote(), controller.get_proxy_location.remote()]
    )
    return None if location in (None, "Disabled") else Proxy(options.host, options.port)


def gateway_port(chosen: int | None) -> int:
    """Roost's own port. It leaves the default only if the proxy has that already."""
    proxy = running_proxy()
    port = DEFAULT_PORT if chosen is None else chosen
    if proxy is None or proxy.port != port:
        return port
    if chosen is None:
        return port + 1
    raise InputError(
        f"Serve's proxy listens on port {port} of this cluster's nodes. Give Roost another port; "
        f"it is then also served through the proxy, under {ROUTE_PREFIX}."
    )


def describe() -> str:
    if proxy := running_proxy():
        return f"Serve's proxy has it too, at {local_url(proxy.host, proxy.port)}{ROUTE_PREFIX}/v1"
    return f"Serve was started without a proxy on this cluster, so there is no {ROUTE_PREFIX}."


def _serve_controller() -> Any:
    try:
        return ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve")
    except ValueError:
        return None


def _spare_port(taken: Collection[str | None]) -> int:
    return next(port for port in count(DEFAULT_PORT) if str(port) not in taken and _is_free(port))


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("", port)).close()
    except OSError:
        return False
    return True
