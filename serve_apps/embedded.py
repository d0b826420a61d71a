"""A private, trimmed Ray for one machine: on loopback, behind a token, silent to the outside."""

import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil

from fit.units import MiB
from placement.home import roost_home
from serve_apps.engines.guard import Guard

QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray, started below `uv run`, uploads the working directory.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
EMBEDDED_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    # Otherwise Ray swaps 127.0.0.1 for the machine's LAN address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray would count the engines' RAM and kill the runner for it. The runner sheds models instead.
    "RAY_memory_monitor_refresh_ms": "0",
    # Otherwise the gateway and every engine run at a niceness of 15.
    "RAY_worker_niceness": "0",
    # Nothing reads Ray's metrics or task history here, and these loops set the idle load.
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_ray_event": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_ray_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_ROTATION_MAX_BYTES": str(16 * MiB),
    "RAY_ROTATION_BACKUP_COUNT": "2",
}
UNSTARTED = ("start_api_server", "start_monitor", "start_log_monitor")
"""Head processes that one machine does not need, and that `ray.init` has no switch for.

The API server probes the cloud metadata services even with usage statistics off.
"""
AGENTS = ("agent.py", "agent/main.py", "DashboardAgent", "RuntimeEnvAgent")
"""Their commands, and the titles that they take later."""
WORKERS = 3
"""Ray starts one ahead for each CPU: for Serve's controller, for Roost's, and for the runner."""
KEPT_SESSIONS = 5


@contextmanager
def embedded_ray() -> Iterator[None]:
    """Must be entered before anything imports Ray, which reads its settings on import."""
    os.environ.update(QUIET_ENVIRONMENT | EMBEDDED_ENVIRONMENT)
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    import ray
    from ray._private.node import Node

    sessions = roost_home() / "ray"
    sessions.mkdir(parents=True, exist_ok=True, mode=0o700)
    _prune(sessions)
    guard = Guard()
    # Ray's sockets live in its folder, and a socket's path is limited to 107 bytes.
    with tempfile.TemporaryDirectory(prefix="roost-", dir="/tmp") as short:
        (link := Path(short, "r")).symlink_to(sessions)
        try:
            with ExitStack() as patches:
                for method in UNSTARTED:
                    patches.enter_context(patch.object(Node, method))
                # As in a minimal install, the node's agent then has no job server or reporter.
                patches.enter_context(patch("ray._private.utils.get_dashboard_dependency_error"))
                ray.init(
                    address="local",
                    num_cpus=WORKERS,
                    include_dashboard=False,
                    object_store_memory=80 * MiB,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(link),
                )
            # Ray's agents outlive a killed head by a minute, trying to report its death.
            for process in psutil.Process().children(recursive=True):
                if any(part.strip().endswith(AGENTS) for part in process.cmdline()[:3]):
                    guard.watch(process.pid)
            yield
        finally:
            ray.shutdown()
            guard.close()


def _prune(sessions: Path) -> None:
    """Remove the logs of old runs. A session's name ends in the pid of the run."""
    for session in sorted(sessions.glob("session_2*"))[:-KEPT_SESSIONS]:
        if not Path("/proc", session.name.rpartition("_")[2]).exists():
            shutil.rmtree(session, ignore_errors=True)
