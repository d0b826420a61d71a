"""Settings of a joined Ray cluster that Roost has to refuse or allow for."""

import os

import ray
from ray._private.authentication.authentication_utils import is_token_auth_enabled

from placement.errors import RoostError


def require_token() -> None:
    """Every Serve replica listens on all interfaces, and only Ray's token guards that port."""
    if not is_token_auth_enabled():
        raise RoostError(
            "Ray's token authentication is off, so anyone who can reach a node could run code on "
            "it. Run `ray get-auth-token --generate`, copy ~/.ray/auth_token to every node, and "
            "start Ray again with RAY_AUTH_MODE=token."
        )


def monitored_ram_share() -> float:
    """The share of this node's RAM that must stay free, or Ray kills workers, the runner too."""
    config = ray._private.state.state.get_system_config()

    def setting(name: str, default: float) -> float:
        return float(config.get(name, os.environ.get(f"RAY_{name}", default)))

    watching = setting("memory_monitor_refresh_ms", 250) > 0
    return 1 - setting("memory_usage_threshold", 0.95) if watching else 0.0
