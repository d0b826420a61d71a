"""Loopback hosts and local ports. The command line imports this, so keep its imports light."""

import ipaddress
import socket

LOOPBACK = "127.0.0.1"

DEFAULT_PORT = 8000


def local_url(host: str, port: int) -> str:
    """The URL at which a server bound to this host and port is reached from its own machine."""
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])
