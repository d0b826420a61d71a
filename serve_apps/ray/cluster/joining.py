"""Putting Roost on a Ray cluster that exists, from one of its machines."""

import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import ray
from ray import serve

from placement.config.catalogue import Catalogue
from placement.errors import InputError, RoostError
from serve_apps.ray import fleet
from serve_apps.ray.cluster.hazards import require_token
from serve_apps.ray.cluster.proxy import ROUTE_PREFIX
from serve_apps.ray.cluster.reconciler import DEPLOYMENT, cluster_application
from serve_apps.settings import RunSettings

APPLICATION = "roost"
CONNECT_S = 10.0
LEAVING_S = 60.0
CLOSING_S = 5.0
REDEPLOY_S = 300.0


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    require_token()
    if address != "auto":
        _knock(address)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise RoostError(
            f"cannot join Ray at {address}: {str(error).strip().partition(chr(10))[0]}\n"
            "Run this on a machine of the cluster, with the cluster's token."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--address: {address!r} is neither `auto` nor the head's HOST:PORT")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        raise RoostError(f"no Ray answers at {address}: {error}") from None


def running_roost() -> str | None:
    """The name of its Serve application. One that is on its way out is waited for."""
    deadline = time.monotonic() + LEAVING_S
    while True:
        keepers = {
            name: status.status
            for name, status in serve.status().applications.items()
            if DEPLOYMENT in status.deployments and status.status != "DEPLOY_FAILED"
        }
        if set(keepers.values()) != {"DELETING"}:
            return min(keepers, default=None)
        if time.monotonic() > deadline:
            raise RoostError("the Roost that ran on this cluster is still stopping")
        time.sleep(0.2)


def redeploy(application: str, catalogue: Catalogue, options: str) -> dict[str, Any] | None:
    """Give the Roost that runs a file. Returns what changed, or None if that takes a new start."""
    keeper = serve.get_deployment_handle(DEPLOYMENT, application)
    try:
        answer = keeper.redeploy.remote(catalogue, options).result(timeout_s=REDEPLOY_S)
    except TimeoutError:
        raise RoostError(f"the Serve application {application!r} does not answer") from None
    if isinstance(answer, RoostError):
        raise answer
    return cast(dict[str, Any] | None, answer)


def delete(application: str) -> None:
    serve.delete(application, _blocking=False)
    running_roost()


class Deployed:
    """Roost as a Serve application, which outlives this process."""

    def __init__(self, run: RunSettings) -> None:
        self._run = run
        self._controller: Any = None
        target = serve.RunTarget(cluster_application(run), APPLICATION, ROUTE_PREFIX, fleet.LOGGING)
        serve.run_many([target], wait_for_applications_running=False)

    def failure(self) -> str | None:
        """Why the keeper or this machine's runner did not start, if one did not."""
        keeper = serve.status().applications.get(APPLICATION)
        return (fleet.failure_of(keeper) or fleet.runner_failure()) if keeper else "it was deleted"

    def starting(self) -> bool:
        ours = [*fleet.runner_applications().values(), serve.status().applications.get(APPLICATION)]
        return any(status and status.status == "DEPLOYING" for status in ours)

    def news(self, timeout_s: float) -> list[str]:
        if self._controller is None:
            self._controller = ray.get_actor(fleet.controller_name(self._run), fleet.NAMESPACE)
        return fleet.news(self._controller, timeout_s)

    def exists(self) -> bool:
        return APPLICATION in serve.status().applications

    def close(self) -> None:
        """Serve finishes the deletion by itself, so a slow one is not waited out."""
        serve.delete(APPLICATION, _blocking=False)
        deadline = time.monotonic() + CLOSING_S
        while time.monotonic() < deadline and self.exists():
            time.sleep(0.1)
