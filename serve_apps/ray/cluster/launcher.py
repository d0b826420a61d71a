"""The parts of scripts/node that need Ray's Python API, on a cluster that `ray up` started.

Usage: python -m serve_apps.ray.cluster.launcher ACTION
where ACTION is joined, update-workers, finish-upgrade, or on-workers COMMAND.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import yaml
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler._private.util import with_head_node_ip
from ray.autoscaler.tags import NODE_KIND_WORKER, TAG_RAY_NODE_KIND
from ray.core.generated.gcs_pb2 import GcsNodeInfo  # type: ignore[attr-defined]

from serve_apps.ray.cluster.autoscaling import LAUNCHER_FILE

ANSWER_S = 30


def _raylet_flags() -> dict[str, str]:
    """Empty if no raylet runs on this machine."""
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "raylet" and process.info["cmdline"]:
            return dict(flag.split("=", 1) for flag in process.info["cmdline"] if "=" in flag)
    return {}


def _live_nodes(flags: dict[str, str]) -> dict[str, str]:
    """The address of each live node, by node id."""
    nodes = GcsClient(address=flags["--gcs-address"]).get_all_node_info(timeout=ANSWER_S)
    return {
        id.hex(): node.node_manager_address
        for id, node in nodes.items()
        if node.state == GcsNodeInfo.ALIVE
    }


def _workers(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each worker's address, and the autoscaler's object for running commands there."""
    name = config["cluster_name"]
    provider = _get_node_provider(config["provider"], name)
    for id in provider.non_terminated_nodes({TAG_RAY_NODE_KIND: NODE_KIND_WORKER}):
        runner = provider.get_command_runner("", id, config["auth"], name, subprocess, True)
        yield provider.internal_ip(id), runner


def joined() -> bool:
    """Whether Ray runs on this machine, and its head counts it as a node."""
    flags = _raylet_flags()
    try:
        return bool(flags) and flags["--node_id"] in _live_nodes(flags)
    except Exception:
        return False


def update_workers(config: dict[str, Any]) -> bool:
    """Repeats the set-up on the live workers. The autoscaler does that only when it restarts."""
    flags = _raylet_flags()
    live = _live_nodes(flags).values()
    starting = with_head_node_ip(config["worker_start_ray_commands"], flags["--node_ip_address"])
    for address, runner in _workers(config):
        if address in live:
            print(f"Updating {address}.", flush=True)
            for target in config["file_mounts"]:
                source = Path(target).expanduser()
                runner.run(f"mkdir -p {Path(target).parent}", run_env="host")
                runner.run_rsync_up(f"{source}/" if source.is_dir() else str(source), target)
            for command in (*config["worker_setup_commands"], *starting):
                runner.run(command)
    return True


def finish_upgrade(config: dict[str, Any]) -> bool:
    """At the head's boot, completes a `ray up` that had installed a release of another protocol.

    Ray resumes the Roost that ran before the boot, but the installed code cannot run it.
    """
    from serve_apps.ray.cluster import joining, reconciler  # Importing Serve is slow.

    with joining.joined_ray("auto"):
        if not joining.applications() or reconciler.runs_this_protocol():
            return True
    print("The installed release cannot resume the Roost that ran here. Upgrading.", flush=True)
    # A failed check of models.yaml does not stop the rest, which then uses the last good file.
    codes = [subprocess.call(["sh", "-c", line]) for line in config["head_start_ray_commands"]]
    return not any(codes)


def on_workers(config: dict[str, Any], command: str) -> bool:
    reached_all = True
    for address, runner in _workers(config):
        try:
            runner.run(command, timeout=ANSWER_S)
        except Exception:
            print(f"{address} was not reached. Run this there: {command}", file=sys.stderr)
            reached_all = False
    return reached_all


ACTIONS: dict[str, Callable[..., bool]] = {
    "update-workers": update_workers,
    "finish-upgrade": finish_upgrade,
    "on-workers": on_workers,
}


def main(action: str, *arguments: str) -> bool:
    if action == "joined":
        return joined()
    config = yaml.safe_load(LAUNCHER_FILE.expanduser().read_text())
    return ACTIONS[action](config, *arguments)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
