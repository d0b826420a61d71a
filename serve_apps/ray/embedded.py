"""A private, trimmed Ray for one machine: on loopback, behind a token, silent to the outside."""

import logging
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from fit.units import MiB
from placement.storage.home import roost_home
from serve_apps.engines.process.guard import Guard
from serve_apps.ray.processes import RayProcesses
from serve_apps.sockets import restore_folder, socket_folder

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
    "RAY_ROTATION_MAX_BYTES": str(16 * MiB),
    "RAY_ROTATION_BACKUP_COUNT": "2",
}
ONE_MACHINE_ENVIRONMENT = {
    # Ray counts cards, so it would hide all but one MIG instance of each from the runner.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    # The stand-in for the dashboard's agent ends when this pipe does.
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    # There is no autoscaler, no queue of tasks, and no object to pull, spill or collect.
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_report_worker_backlog_interval_ms": "60000",
    "RAY_io_context_monitor_probe_interval_ms": "10000",
    "RAY_raylet_check_gc_period_milliseconds": "10000",
    "RAY_local_fs_monitor_interval_ms": "60000",
    "RAY_object_manager_timer_freq_ms": "2000",
    "RAY_kill_idle_workers_interval_ms": "2000",
}
UNSTARTED = ("start_api_server", "start_monitor", "start_log_monitor")
"""Head processes that one machine does not need, and that `ray.init` has no switch for.

The API server probes the cloud metadata services even with usage statistics off.
"""
AGENT = ("agent/main.py", "RuntimeEnvAgent")
"""The command of Ray's one remaining agent, and the title that it takes later."""
DASHBOARD_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
WORKERS = 3
"""Ray starts one ahead for each CPU: for Serve's controller, for Roost's, and for the runner."""
KEPT_SESSIONS = 5
BUSY_ROUND_S, IDLE_ROUND_S = 0.1, 1.5
"""Serve's control loop: a runner's start or stop takes three rounds, and each costs CPU."""


@dataclass(frozen=True, slots=True)
class EmbeddedRay:
    processes: RayProcesses
    logs: Path
    link: Path
    """The short way to `logs`, by which Ray finds its sockets."""

    def kill(self) -> None:
        self.processes.kill()
        shutil.rmtree(self.link.parent, ignore_errors=True)

    def fault(self) -> str | None:
        """What only a new start mends."""
        if lost := self.processes.lost():
            return f"Ray's {lost} has died"
        if fault := restore_folder(self.link.parent):
            return fault
        with suppress(OSError):  # It is there already, as a rule.
            self.link.symlink_to(self.logs)
        return None


@contextmanager
def embedded_ray() -> Iterator[EmbeddedRay]:
    """Must be entered before anything imports Ray, which reads its settings on import."""
    os.environ.update(QUIET_ENVIRONMENT | EMBEDDED_ENVIRONMENT | ONE_MACHINE_ENVIRONMENT)
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    import ray
    from ray._private import services
    from ray._private.node import Node

    # Ray opens the folder that it is given to every user, so that lies in a closed one.
    sessions = roost_home() / "ray" / "runs"
    sessions.mkdir(parents=True, exist_ok=True)
    sessions.parent.chmod(0o700)
    _prune(sessions.parent)
    guard = Guard()
    with socket_folder() as short:
        (link := short / "r").symlink_to(sessions)
        try:
            with ExitStack() as patches:
                for method in UNSTARTED:
                    patches.enter_context(patch.object(Node, method))
                start = partial(_without_dashboard_agent, services.start_ray_process)
                patches.enter_context(patch.object(services, "start_ray_process", start))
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
            # Ray's agent outlives a killed head by a minute, trying to report its death.
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if any(part.strip().endswith(AGENT) for part in process.cmdline()[:3]):
                        guard.watch(process.pid)
            yield EmbeddedRay(RayProcesses(f"--raylet-name={link}/"), sessions, link)
        finally:
            ray.shutdown()
            guard.close()


def pace_serve(round_s: float) -> None:
    """From its next round on. Serve's own setting is read once, when it starts."""
    import ray

    def set_pace(_: object) -> None:
        vars(sys.modules["ray.serve._private.controller"])["CONTROL_LOOP_INTERVAL_S"] = round_s

    with suppress(ValueError):  # Serve never started.
        controller: Any = ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve")
        controller.__ray_call__.remote(set_pace)


def _without_dashboard_agent(
    start: Callable[..., Any], command: list[str], kind: str, **options: Any
) -> Any:
    """The raylet must have an agent and its ports. It gets a shell that waits for it to end."""
    from ray._raylet import persist_port  # type: ignore[attr-defined]

    if kind == "raylet":
        flags = dict(flag.split("=", 1) for flag in command if "=" in flag)
        for port in DASHBOARD_AGENT_PORTS:
            persist_port(flags["--session_dir"], flags["--node_id"], port, -1)
        command = [*command, '--dashboard_agent_command=/bin/sh -c "read -r _" roost-idle']
    return start(command, kind, **options)


def _prune(folder: Path) -> None:
    """Remove the logs of old runs. A session's name ends in the pid of the run."""
    sessions = [*folder.glob("session_2*"), *folder.glob("runs/session_2*")]
    for session in sorted(sessions, key=lambda session: session.name)[:-KEPT_SESSIONS]:
        if not Path("/proc", session.name.rpartition("_")[2]).exists():
            shutil.rmtree(session, ignore_errors=True)
