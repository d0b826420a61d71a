"""Deploys Roost on an existing Ray cluster, from one of that cluster's machines."""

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
from serve_apps.ray.cluster.proxy import ROUTE_PREFIX
from serve_apps.ray.cluster.reconciler import DEPLOYMENT, cluster_application, runs_this_protocol
from serve_apps.ray.internals import require_token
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
        _check_reachable(address)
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


def _check_reachable(address: str) -> None:
    """Fails fast on a wrong address, where `ray.init` would retry for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--address: {address!r} is neither `auto` nor the head's HOST:PORT")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        raise RoostError(f"no Ray answers at {address}: {error}") from None


def applications() -> dict[str, str]:
    """The status of each Serve application that is a Roost, by name."""
    return {
        name: app.status
        for name, app in serve.status().applications.items()
        # Serve lists no deployments for an application that it is deleting.
        if DEPLOYMENT in app.deployments or (name == APPLICATION and app.status == "DELETING")
    }


def running_roost() -> str | None:
    """The name of Roost's Serve application, if there is one. Waits out one being deleted."""
    deadline = time.monotonic() + LEAVING_S
    while True:
        found = {name: s for name, s in applications().items() if s != "DEPLOY_FAILED"}
        if set(found.values()) != {"DELETING"}:
            return min(found, default=None)
        if time.monotonic() > deadline:
            raise RoostError("the Roost that ran on this cluster is still stopping")
        time.sleep(0.2)


def redeploy(application: str, catalogue: Catalogue, options: str) -> dict[str, Any] | None:
    """Applies a catalogue to the running Roost. Returns the changes, or None if it must restart."""
    if not runs_this_protocol():
        return None
    reconciler = serve.get_deployment_handle(DEPLOYMENT, application)
    try:
        answer = reconciler.redeploy.remote(catalogue, options).result(timeout_s=REDEPLOY_S)
    except TimeoutError:
        raise RoostError(f"the Serve application {application!r} does not answer") from None
    if isinstance(answer, RoostError):
        raise answer
    return cast(dict[str, Any] | None, answer)


def delete(application: str) -> None:
    """Stops a Roost, and returns once its runners have let go of their ports."""
    serve.delete(application)
    # The reconciler deletes the runners as it stops, unless it was not running.
    for match in fleet.runner_applications():
        serve.delete(match[0])


def deploy(run: RunSettings) -> None:
    """Starts Roost as a Serve application, which outlives this process. It does not wait."""
    target = serve.RunTarget(cluster_application(run), APPLICATION, ROUTE_PREFIX, fleet.LOGGING)
    serve.run_many([target], wait_for_applications_running=False)


def start_failure() -> str | None:
    """Why the reconciler or this machine's runner failed to start, if either did."""
    if (status := serve.status().applications.get(APPLICATION)) is None:
        return "it was deleted"
    return fleet.failure_of(status) or fleet.runner_failure()


def is_starting() -> bool:
    ours = [*fleet.runner_applications().values(), serve.status().applications.get(APPLICATION)]
    return any(status and status.status == "DEPLOYING" for status in ours)


def is_deployed() -> bool:
    return APPLICATION in serve.status().applications


def undeploy() -> None:
    """Undoes `deploy`. It waits only briefly, since Serve finishes the job anyway."""
    serve.delete(APPLICATION, _blocking=False)
    deadline = time.monotonic() + CLOSING_S
    while time.monotonic() < deadline and is_deployed():
        time.sleep(0.1)
