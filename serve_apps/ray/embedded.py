"""The private Ray that `roost serve` starts on one machine: loopback only, with a token."""

import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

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
    # At its default of 0.1 s, Serve's control loop is the largest part of the idle CPU load.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    # These loops can run rarely: there is no autoscaling, no queue of tasks and no stored object.
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_report_worker_backlog_interval_ms": "60000",
    "RAY_io_context_monitor_probe_interval_ms": "10000",
    "RAY_raylet_check_gc_period_milliseconds": "10000",
    "RAY_local_fs_monitor_interval_ms": "60000",
    "RAY_object_manager_timer_freq_ms": "2000",
    "RAY_kill_idle_workers_interval_ms": "2000",
}
AGENTS = ("agent.py", "agent/main.py", "DashboardAgent", "RuntimeEnvAgent")
"""The commands of Ray's two agents, and the process titles that they take later."""
UNUSED_MONITORS = ("/monitor.py", "/log_monitor.py")
"""Ray's autoscaler and log forwarder. `ray.init` always starts them, and nothing here uses them."""
WORKERS = 3
"""Ray prestarts a worker for each CPU. These become Serve's controller, Roost's and the runner."""
KEPT_SESSIONS = 5


@dataclass(frozen=True, slots=True)
class EmbeddedRay:
    processes: RayProcesses
    logs: Path
    symlink: Path
    """A short path to `logs`. Ray keeps its sockets there, and their paths must be short."""

    def kill(self) -> None:
        self.processes.kill()
        shutil.rmtree(self.symlink.parent, ignore_errors=True)

    def fault(self) -> str | None:
        """Why Roost must be restarted, if it must. Restores what a cleaner of /tmp removed."""
        if lost := self.processes.lost():
            return f"Ray's {lost} has died"
        if fault := restore_folder(self.symlink.parent):
            return fault
        with suppress(OSError):  # Normally it still exists.
            self.symlink.symlink_to(self.logs)
        return None


@contextmanager
def embedded_ray() -> Iterator[EmbeddedRay]:
    """Must be entered before anything imports Ray, which reads its settings on import."""
    os.environ.update(QUIET_ENVIRONMENT | EMBEDDED_ENVIRONMENT | ONE_MACHINE_ENVIRONMENT)
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    import ray

    from serve_apps.ray.internals import without_api_server

    # Ray makes its folder world-writable, so that folder is put inside a private one.
    sessions = roost_home() / "ray" / "runs"
    sessions.mkdir(parents=True, exist_ok=True)
    sessions.parent.chmod(0o700)
    _prune(sessions)
    guard = Guard()
    with socket_folder() as short:
        (symlink := short / "r").symlink_to(sessions)
        try:
            with without_api_server():
                ray.init(
                    address="local",
                    num_cpus=WORKERS,
                    include_dashboard=False,
                    object_store_memory=80 * MiB,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(symlink),
                )
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    command = [part.strip() for part in process.cmdline()[:3]]
                    if any(part.endswith(UNUSED_MONITORS) for part in command):
                        process.kill()
                        process.wait()
                    elif any(part.endswith(AGENTS) for part in command):
                        # It would outlive a killed head by a minute, trying to report that death.
                        guard.watch(process.pid)
            yield EmbeddedRay(RayProcesses(f"--raylet-name={symlink}/"), sessions, symlink)
        finally:
            ray.shutdown()
            guard.close()


def _prune(folder: Path) -> None:
    """Removes the logs of old runs that have ended. A session's name ends in its run's pid."""
    for session in sorted(folder.glob("session_2*"))[:-KEPT_SESSIONS]:
        if not Path("/proc", session.name.rpartition("_")[2]).exists():
            shutil.rmtree(session, ignore_errors=True)
