"""Roost's one patch of Ray, and its uses of Ray's private names. Check these when Ray is upgraded.

Two other modules need private names: `placement.controller.ray_store` for the key-value store, and
`cluster.launcher` for the autoscaler's ssh commands.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import state
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray._private.node import Node

from placement.errors import RoostError


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keeps `ray.init` from starting Ray's API server. Raises `RoostError` if it cannot.

    That server probes the cloud metadata services even with usage statistics and the dashboard
    off, and no setting prevents it.
    """
    unsupported = RoostError(
        f"Ray {ray.__version__} does not start its API server through Node.start_api_server, so "
        "Roost cannot keep it from calling outside. Install the Ray that constraints.txt names."
    )
    original, calls = vars(Node).get("start_api_server"), []
    if original is None:
        raise unsupported
    Node.start_api_server = lambda *_, **__: calls.append(True)  # type: ignore[method-assign]
    try:
        yield
    finally:
        Node.start_api_server = original  # type: ignore[method-assign]
    if not calls:
        raise unsupported


def require_token() -> None:
    """Every Serve replica listens on all interfaces, and only Ray's token guards that port."""
    if not is_token_auth_enabled():
        raise RoostError(
            "Ray's token authentication is off, so anyone who can reach a node could run code on "
            "it. Run `ray get-auth-token --generate`, copy ~/.ray/auth_token to every node, and "
            "start Ray again with RAY_AUTH_MODE=token."
        )


def monitored_ram_share() -> float:
    """The share of this node's RAM that must stay free, or Ray's memory monitor kills workers."""
    config = state.state.get_system_config()

    def setting(name: str, default: float) -> float:
        return float(config.get(name, os.environ.get(f"RAY_{name}", default)))

    monitored = setting("memory_monitor_refresh_ms", 250) > 0
    return 1 - setting("memory_usage_threshold", 0.95) if monitored else 0.0


def draining_node_ids() -> Collection[str]:
    return state.state.get_draining_nodes().keys()


def free_gpus(node_id: str) -> int:
    return int(state.available_resources_per_node().get(node_id, {}).get("GPU", 0))


def serve_controller() -> Any:
    """None if Serve is not running."""
    try:
        return ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve")
    except ValueError:
        return None


def proxy_address() -> tuple[str, int] | None:
    """The host and port of Serve's HTTP proxy. None if Serve is not running, or has no proxy."""
    if (controller := serve_controller()) is None:
        return None
    options, location = ray.get(
        [controller.get_http_config.remote(), controller.get_proxy_location.remote()]
    )
    return None if location in (None, "Disabled") else (options.host, options.port)


def kill_replicas(application: str) -> None:
    """Serve then starts new ones."""
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["name"].startswith(f"SERVE_REPLICA::{application}#"):
            ray.kill(ray.get_actor(actor["name"], actor["namespace"]))
