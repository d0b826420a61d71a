"""The Serve application that is Roost on a cluster. It keeps the fleet in step with Ray's nodes.

Deleting it takes Roost down. If it merely dies, Serve restarts it and nothing else notices.
"""

import asyncio
import logging
import threading
import time
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.autoscaler.sdk import request_resources
from ray.exceptions import RayError

from placement.config.catalogue import Catalogue
from placement.controller.actor import ScalingRequest
from placement.controller.ray_store import controller_process
from placement.errors import RoostError
from serve_apps.ray.cluster import residents
from serve_apps.ray.cluster.autoscaling import bundles_for, launcher_bounds
from serve_apps.ray.cluster.hazards import require_token
from serve_apps.ray.cluster.ingress import Ingress
from serve_apps.ray.cluster.redeploying import Redeployer
from serve_apps.ray.fleet import NAMESPACE, Fleet, controller_name
from serve_apps.ray.node_registry import HEAD
from serve_apps.ray.processes import Freezes
from serve_apps.settings import RunSettings

DEPLOYMENT = "RoostKeeper"
ROUND_S = 1.0
LISTING_S = 5.0
"""The least time between two changes to the models that `serve status` shows."""
AWAIT_S = 300.0
"""How long a missing node is expected back. Requests that may need it wait, meanwhile."""

logger = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, run: RunSettings) -> None:
        require_token()
        for actor in ray.util.list_named_actors(all_namespaces=True):
            if actor["namespace"] == NAMESPACE and actor["name"] != controller_name(run):
                ray.kill(ray.get_actor(actor["name"], NAMESPACE))
        self._application = serve.get_replica_context().app_name
        self._bounds = launcher_bounds()
        self._elastic = self._bounds.elastic if run.autoscale is None else run.autoscale
        self._resting: set[str] = set()
        """Nodes left without a runner, so that the autoscaler finds them idle."""
        self._requested: list[dict[str, float]] | None = None
        self._heard: dict[str, str] = {}
        """The id of the node that has been in service under each name."""
        self._silent: set[str] = set()
        self._in_service: frozenset[str] = frozenset()
        self._missing = (0, 0.0)
        """How many nodes are missing, and when the last of them went."""
        self._listed: set[str] | None = None
        self._listed_at = -LISTING_S
        self._leaving = threading.Event()
        self._fleet = Fleet(replace(run, settings=replace(run.settings, owner=self._application)))
        self._redeployer = Redeployer(run, self._fleet.controller)
        loops = (self._keep, self._replace_frozen, self._follow_file)
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in loops]
        for thread in self._threads:
            thread.start()

    def check_health(self) -> None:
        if not all(thread.is_alive() for thread in self._threads):
            raise RuntimeError("One of the keeper's loops has ended.")

    async def redeploy(
        self, catalogue: Catalogue, options: str
    ) -> dict[str, Any] | RoostError | None:
        return await asyncio.to_thread(self._redeployer.deploy, catalogue, options)

    def __del__(self) -> None:
        if not hasattr(self, "_threads") or self._leaving.is_set():
            return
        self._leaving.set()
        self._threads[0].join(2 * ROUND_S)
        status = serve.status().applications.get(self._application)
        if status is None or status.status == "DELETING":
            if self._requested:
                request_resources(bundles=[])
            residents.show(())
            self._fleet.close()

    def _keep(self) -> None:
        while not self._leaving.is_set():
            try:
                draining = ray._private.state.state.get_draining_nodes().keys()
                members = self._fleet.members
                by_ray = [name for name, member in members.items() if member.id in draining]
                # A runner leaves such a node once it is empty, and is not to be replaced.
                gone = {members[name].id for name in by_ray if name in self._silent}
                self._fleet.reconcile(self._resting | gone, self._silent, draining)
                awaited = self._node_awaited(len(self._resting | gone))
                asked = self._fleet.controller.scaling_request.remote(
                    self._elastic, ROUND_S, by_ray, awaited
                )
                wishes: ScalingRequest = ray.get(asked, timeout=ROUND_S + 5)
                self._listen(wishes)
                self._list_models(wishes)
                if self._elastic:
                    self._scale(wishes)
            except RayError:
                self._leaving.wait(ROUND_S)
            except Exception:
                logger.exception("A round of keeping the fleet failed.")
                self._leaving.wait(ROUND_S)

    def _replace_frozen(self) -> None:
        freezes = Freezes()
        while not self._leaving.wait(ROUND_S):
            if freezes.check(filter(None, [controller_process()])):
                logger.warning("The controller was frozen, and has been killed.")

    def _follow_file(self) -> None:
        """Serve rebuilds nothing when the same config is deployed again. It only notes the time."""
        seen_at = None
        while not self._leaving.wait(ROUND_S):
            try:
                status = self._redeployer.file and serve.status().applications[self._application]
                if status and status.last_deployed_time_s != seen_at and status.status == "RUNNING":
                    self._redeployer.reread()
                    seen_at = status.last_deployed_time_s
            except Exception:
                logger.exception("The catalogue's file could not be deployed again.")

    def _node_awaited(self, unneeded: int) -> bool:
        expected = max(len(self._fleet.members) - unneeded, 1 + self._bounds.least_workers)
        missing = max(0, expected - len(self._in_service))
        before, since = self._missing
        self._missing = missing, time.monotonic() if missing > before else since
        return missing > 0 and time.monotonic() - self._missing[1] < AWAIT_S

    def _list_models(self, wishes: ScalingRequest) -> None:
        lines = set(wishes.residents)
        if self._redeployer.refused:
            lines.add("The deployed file was refused: see roost status")
        if lines != self._listed and time.monotonic() - self._listed_at >= LISTING_S:
            residents.show(lines)
            self._listed, self._listed_at = lines, time.monotonic()

    def _listen(self, wishes: ScalingRequest) -> None:
        self._in_service = wishes.in_service
        self._heard = {
            name: member.id
            for name, member in self._fleet.members.items()
            if name in wishes.in_service or self._heard.get(name) == member.id
        }
        self._silent = self._heard.keys() - wishes.in_service

    def _scale(self, wishes: ScalingRequest) -> None:
        members, controller = self._fleet.members, self._fleet.controller
        if wishes.asks or wishes.refused:
            self._resting.clear()
        self._resting &= {member.id for member in members.values()}
        bundles = bundles_for(
            wishes.asks, [members[n] for n in sorted(wishes.in_service & {*members})]
        )
        if bundles != self._requested:
            request_resources(bundles=bundles)
            self._requested = bundles
        workers = {name: m.id for name, m in members.items() if HEAD not in m.resources}
        for name in wishes.empty:
            spare = len(workers) - len(self._resting) > self._bounds.least_workers
            if spare and name in workers and ray.get(controller.release.remote(name), timeout=5):
                self._resting.add(workers[name])
                controller.note.remote(f"Letting {name} go: it has long been empty.")


def cluster_application(run: RunSettings) -> serve.Application:
    on_the_head = {"num_cpus": 0, "resources": {HEAD: 0.001}}
    keeper = serve.deployment(
        name=DEPLOYMENT,
        graceful_shutdown_wait_loop_s=0.01,
        graceful_shutdown_timeout_s=30,
        health_check_period_s=2,
        max_constructor_retry_count=1,
        ray_actor_options=on_the_head,
    )(Reconciler)
    ingress = serve.deployment(
        name="RoostIngress",
        graceful_shutdown_wait_loop_s=0.01,
        graceful_shutdown_timeout_s=3,
        health_check_period_s=5,
        max_ongoing_requests=10_000,  # The gateway has the real limits.
        # Serve logs a failed call's error, which may quote the request.
        logging_config={"log_level": "CRITICAL", "enable_access_log": False},
        ray_actor_options=on_the_head,
    )(Ingress)
    return ingress.bind(run, keeper.bind(run))
