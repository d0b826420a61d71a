"""Roost's Serve application on a cluster, and its reconciler, which keeps a runner on each node.

Deleting the application stops Roost. If the reconciler only dies, Serve restarts it and the runners
are unaffected.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.autoscaler.sdk import request_resources
from ray.exceptions import ActorUnavailableError, RayError

from placement.config.catalogue import Catalogue, load_catalogue
from placement.controller import ray_store
from placement.controller.messages import ScalingRequest
from placement.errors import InputError, RoostError
from placement.protocol.pickling import PROTOCOL, require_protocol
from placement.scheduler.model_checks import needs_restart
from serve_apps.ray.cluster.autoscaling import bundles_for, launcher_bounds
from serve_apps.ray.cluster.ingress import Ingress
from serve_apps.ray.fleet import NAMESPACE, Fleet, controller_name
from serve_apps.ray.internals import draining_node_ids, require_token
from serve_apps.ray.node_registry import HEAD
from serve_apps.ray.processes import FrozenProcessKiller
from serve_apps.settings import RunSettings

DEPLOYMENT = "RoostKeeper"
"""The reconciler's name in Serve. It is how a running Roost of any release is found."""
MODELS_APPLICATION = "roost-models"
ROUND_S = 1.0
LISTING_S = 5.0
"""The least time between two changes to the models that `serve status` shows."""
AWAIT_S = 300.0
"""How long a missing node is expected back. Meanwhile, requests that may need it wait."""
NODES_WAIT_S = 120.0
"""How long a deployment waits for a node to be in service, as Ray may have just restarted."""

logger = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, run: RunSettings) -> None:
        require_protocol(run.settings.protocol)
        require_token()
        # An earlier run that did not stop cleanly has left its controller behind.
        for actor in ray.util.list_named_actors(all_namespaces=True):
            if actor["namespace"] == NAMESPACE and actor["name"] != controller_name(run):
                ray.kill(ray.get_actor(actor["name"], NAMESPACE))
        self._application = serve.get_replica_context().app_name
        self._bounds = launcher_bounds()
        self._elastic = self._bounds.elastic if run.autoscale is None else run.autoscale
        self._released: set[str] = set()
        """The ids of nodes left without a runner, so that the autoscaler finds them idle."""
        self._requested: list[dict[str, float]] | None = None
        self._seen_in_service: dict[str, str] = {}
        """The id of the node that has been in service under each name."""
        self._silent: set[str] = set()
        """The names of nodes that were in service, and have stopped reporting."""
        self._in_service: frozenset[str] = frozenset()
        self._missing = (0, 0.0)
        """How many nodes are missing, and when that number last rose."""
        self._listed: set[str] | None = None
        self._listed_at = -LISTING_S
        self._leaving = threading.Event()
        self._fleet = Fleet(replace(run, settings=replace(run.settings, owner=self._application)))
        self._redeployer = Redeployer(run, self._fleet.controller)
        loops = (self._reconcile_forever, self._replace_frozen, self._follow_file)
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in loops]
        for thread in self._threads:
            thread.start()

    def check_health(self) -> None:
        if not all(thread.is_alive() for thread in self._threads):
            raise RuntimeError("One of the reconciler's loops has ended.")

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
            _show_in_serve_status(())
            self._fleet.close()

    def _reconcile_forever(self) -> None:
        while not self._leaving.is_set():
            try:
                draining = draining_node_ids()
                nodes = self._fleet.nodes
                by_ray = [name for name, node in nodes.items() if node.id in draining]
                # A runner exits once Ray's drain has emptied its node, and must not be replaced.
                gone = {nodes[name].id for name in by_ray if name in self._silent}
                self._fleet.reconcile(self._released | gone, self._silent, draining)
                awaited = self._node_awaited(len(self._released | gone))
                asked = self._fleet.controller.scaling_request.remote(
                    self._elastic, ROUND_S, by_ray, awaited
                )
                request: ScalingRequest = ray.get(asked, timeout=ROUND_S + 5)
                self._track_silence(request)
                self._list_models(request)
                if self._elastic:
                    self._scale(request)
            except RayError:
                self._leaving.wait(ROUND_S)
            except Exception:
                logger.exception("A round of the reconciler failed.")
                self._leaving.wait(ROUND_S)

    def _replace_frozen(self) -> None:
        killer = FrozenProcessKiller()
        while not self._leaving.wait(ROUND_S):
            if killer.check(filter(None, [ray_store.controller_process()])):
                logger.warning("The controller was frozen, and has been killed.")

    def _follow_file(self) -> None:
        """Rereads models.yaml after each `serve deploy`, which only sets a timestamp in Serve."""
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
        """Whether a node went missing within `AWAIT_S`, other than the `unneeded` ones."""
        expected = max(len(self._fleet.nodes) - unneeded, 1 + self._bounds.least_workers)
        missing = max(0, expected - len(self._in_service))
        before, since = self._missing
        self._missing = missing, time.monotonic() if missing > before else since
        return missing > 0 and time.monotonic() - self._missing[1] < AWAIT_S

    def _list_models(self, request: ScalingRequest) -> None:
        lines = set(request.residents)
        if self._redeployer.refused:
            lines.add("The deployed file was refused: see roost status")
        if lines != self._listed and time.monotonic() - self._listed_at >= LISTING_S:
            _show_in_serve_status(lines)
            self._listed, self._listed_at = lines, time.monotonic()

    def _track_silence(self, request: ScalingRequest) -> None:
        self._in_service = request.in_service
        self._seen_in_service = {
            name: node.id
            for name, node in self._fleet.nodes.items()
            if name in request.in_service or self._seen_in_service.get(name) == node.id
        }
        self._silent = self._seen_in_service.keys() - request.in_service

    def _scale(self, request: ScalingRequest) -> None:
        """Asks the autoscaler for a node if one is needed, and releases workers that stay empty."""
        nodes, controller = self._fleet.nodes, self._fleet.controller
        if request.asks or request.refused:
            self._released.clear()
        self._released &= {node.id for node in nodes.values()}
        bundles = bundles_for(
            request.asks, [nodes[n] for n in sorted(request.in_service & {*nodes})]
        )
        if bundles != self._requested:
            request_resources(bundles=bundles)
            self._requested = bundles
        workers = {name: node.id for name, node in nodes.items() if HEAD not in node.resources}
        for name in request.empty:
            spare = len(workers) - len(self._released) > self._bounds.least_workers
            if spare and name in workers and ray.get(controller.release.remote(name), timeout=5):
                self._released.add(workers[name])
                controller.note.remote(f"Letting {name} go: it has long been empty.")


class Redeployer:
    """Deploys a file to a running Roost, with the same checks as `roost apply`."""

    def __init__(self, run: RunSettings, controller: Any) -> None:
        self.file = run.settings.started_from.file if run.follows_file else None
        self.refused = False
        self._run = run
        self._controller = controller

    def deploy(self, catalogue: Catalogue, options: str) -> dict[str, Any] | RoostError | None:
        """Returns the changes, or the reason for a refusal, or None if Roost must restart."""
        if options != self._run.options or needs_restart(self._run.catalogue, catalogue):
            return None
        try:
            return self._apply(catalogue)
        except RoostError as error:
            return error

    def reread(self) -> None:
        assert self.file
        try:
            self._apply(load_catalogue(self.file))
        except RoostError as error:
            self.refused = True
            self._controller.note.remote(f"{self.file} was deployed again, and refused: {error}")
        else:
            self.refused = False

    def _apply(self, catalogue: Catalogue) -> dict[str, Any]:
        """Does nothing for an unchanged file, so that later uses of `roost apply` stay in force."""
        controller, deadline = self._controller, time.monotonic() + NODES_WAIT_S
        while not self._in_service():
            if time.monotonic() > deadline:
                raise RoostError("no node is in service; `serve status` may say why")
            time.sleep(0.5)
        if not ray.get(controller.file_changed.remote(catalogue)):
            return {}
        if objection := ray.get(controller.objection.remote(catalogue, False)):
            raise InputError(objection.message)
        changes: dict[str, Any] = ray.get(controller.apply.remote(catalogue, from_file=True))
        return changes

    def _in_service(self) -> bool:
        try:
            return bool(ray.get(self._controller.snapshot.remote()).nodes)
        except ActorUnavailableError:  # After a restart of Ray, the controller may come back last.
            return False


class ResidentMarker:
    """The class of the deployments below, which only carry a name. It is never started."""


def _show_in_serve_status(lines: Collection[str]) -> None:
    """`serve status` lists only deployments, so each line becomes one, with no replica."""
    if not lines:
        serve.delete(MODELS_APPLICATION, _blocking=False)
        return
    no_replica = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}
    names = sorted({line.replace("#", "_") for line in lines})  # Serve reserves that character.
    first, *others = (
        serve.deployment(name=name, autoscaling_config=no_replica)(ResidentMarker) for name in names
    )
    target = serve.RunTarget(
        first.bind(*(other.bind() for other in others)), MODELS_APPLICATION, None
    )
    serve.run_many(
        [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )


def runs_this_protocol() -> bool:
    """Whether the Roost that was deployed last can understand this release's messages."""
    return ray_store.load(ray_store.DEPLOYED_PROTOCOL, int) == PROTOCOL


def cluster_application(run: RunSettings) -> serve.Application:
    """The application to deploy. It also records this release's protocol in Ray's store."""
    ray_store.save(ray_store.DEPLOYED_PROTOCOL, PROTOCOL)
    on_the_head = {"num_cpus": 0, "resources": {HEAD: 0.001}}
    reconciler = serve.deployment(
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
    return ingress.bind(run, reconciler.bind(run))
