"""Roost on a Ray cluster: one controller, and a runner on each node for as long as it is there."""

import logging
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from placement.catalogue import Catalogue
from placement.controller import Controller
from placement.home import roost_home
from serve_apps.deployment import NodeSettings, node_application

NAMESPACE = "roost"
CONTROLLER_NAME = "roost-controller"
LOGGING = {"log_level": "WARNING"}
CONTROLLER_CALLS = 100_000
"""Each node keeps a call open, waiting for its mail."""


class Fleet:
    def __init__(self, catalogue: Catalogue, settings: NodeSettings) -> None:
        self._settings = settings
        self._runners: dict[str, str] = {}
        """Node names, by Ray's node id."""
        self.controller: Any = (
            ray.remote(Controller)
            .options(
                name=CONTROLLER_NAME,
                namespace=NAMESPACE,
                num_cpus=0,
                max_restarts=-1,
                max_concurrency=CONTROLLER_CALLS,
            )
            .remote(catalogue, roost_home())
        )
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(proxy_location="Disabled", logging_config=LOGGING)

    def reconcile(self) -> None:
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        for node_id in self._runners.keys() - alive.keys():
            self.controller.forget.remote(self._runners.pop(node_id))
            serve.delete(_application_name(node_id), _blocking=False)
        targets = []
        for node_id in sorted(alive.keys() - self._runners.keys()):
            name = alive[node_id]["NodeManagerHostname"]
            if name in self._runners.values():
                name = f"{name}-{node_id[:6]}"
            self._runners[node_id] = name
            gpus = alive[node_id]["Resources"].get("GPU", 0)
            application = node_application(name, node_id, gpus, self.controller, self._settings)
            targets.append(serve.RunTarget(application, _application_name(node_id), None, LOGGING))
        if targets:
            serve.run_many(targets, wait_for_applications_running=False)

    def failure(self) -> str | None:
        """Why a runner could not be deployed, if one could not."""
        applications = serve.status().applications
        for node_id in self._runners:
            status = applications.get(_application_name(node_id))
            if status and status.status == "DEPLOY_FAILED":
                return " ".join(d.message for d in status.deployments.values()) or status.message
        return None

    def news(self, timeout_s: float) -> tuple[list[str], bool]:
        """The controller's latest decisions, and whether it was told to stop."""
        try:
            news: tuple[list[str], bool] = ray.get(self.controller.news.remote(timeout_s))
        except RayError:
            return [], False
        return news

    def close(self) -> None:
        self.controller.stop.remote()
        for node_id in self._runners:
            serve.delete(_application_name(node_id))
        ray.kill(self.controller)


def _application_name(node_id: str) -> str:
    return f"roost-{node_id[:12]}"
