"""Starts and stops Roost's actors: one controller, and a Serve application for each node."""

import contextlib
import logging
import re
import time
from collections.abc import Collection
from typing import Any

import ray
from ray import serve
from ray.exceptions import GetTimeoutError, RayError
from ray.serve.schema import ApplicationStatusOverview

from placement.controller.actor import Controller
from placement.controller.messages import POLL_S
from placement.errors import InputError
from placement.storage.home import roost_home, roost_state
from serve_apps.ray.deployment import node_application
from serve_apps.ray.node_registry import HEAD, NodeRegistry, RayNode
from serve_apps.settings import RunSettings

NAMESPACE = "roost"
LOGGING = {"log_level": "WARNING"}
CONTROLLER_CALLS = 100_000
"""The controller's limit on concurrent calls. Every node keeps some open."""
RETRY_S = 30.0
"""How long to wait before trying again a runner that could not start."""
APPLICATION = re.compile(r"roost-(?P<run>[0-9a-f]{6})-(?P<node>[0-9a-f]{12})-(?P<name>.+)")
"""The name of a runner's application. It holds all that a new `Fleet` needs to adopt it."""


def start_serve() -> None:
    """Starts Serve without a proxy. Only for the embedded Ray, which has no other application."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=LOGGING)


def controller_name(run: RunSettings) -> str:
    return f"controller-{run.id}"


def live_nodes() -> list[RayNode]:
    return [RayNode.of(node) for node in ray.nodes() if node["Alive"]]


def this_node() -> RayNode:
    id = ray.get_runtime_context().get_node_id()
    return next(node for node in live_nodes() if node.id == id)


def failure_of(status: ApplicationStatusOverview) -> str | None:
    """The exception that ends the traceback of a failed deployment."""
    if status.status != "DEPLOY_FAILED":
        return None
    text = "\n".join(d.message for d in status.deployments.values()) or status.message
    raised = re.findall(r"^[\w.]+(?:Error|Exception): (.+)", text, re.MULTILINE)
    return str(raised[-1]) if raised else text


class ConsoleReader:
    """Fetches the lines that the controller has for the console of `roost serve`."""

    def __init__(self, run: RunSettings) -> None:
        self._controller = ray.get_actor(controller_name(run), NAMESPACE)
        self._call: Any = None

    def read(self, timeout_s: float) -> list[str]:
        """A call that outlasts `timeout_s` is reused next time, because each new one costs CPU."""
        call = self._call or self._controller.console_lines.remote(POLL_S if timeout_s else 0)
        self._call = None
        try:
            return list(ray.get(call, timeout=timeout_s or POLL_S))
        except GetTimeoutError:
            self._call = call
        except RayError:
            time.sleep(timeout_s)
        return []


class Fleet:
    """Keeps a runner on each node. Its state is what Serve reports, so it can be restarted."""

    def __init__(self, run: RunSettings) -> None:
        self.nodes: dict[str, RayNode] = {}
        self._run = run
        self._registry = NodeRegistry()
        self._failed_at: dict[str, float] = {}
        self.controller: Any = (
            ray.remote(Controller)
            .options(
                name=controller_name(run),
                namespace=NAMESPACE,
                lifetime="detached",
                get_if_exists=True,
                num_cpus=0,
                resources={HEAD: 0.001},
                max_restarts=-1,
                max_concurrency=CONTROLLER_CALLS,
            )
            .remote(
                run.catalogue,
                roost_home(),
                len(live_nodes()),
                None if run.settings.embedded else roost_state() / "catalogue.json",
            )
        )

    def reconcile(
        self,
        released: Collection[str] = (),
        silent: Collection[str] = (),
        draining: Collection[str] = (),
    ) -> None:
        """Deploys and deletes runners' applications to match Ray's live nodes.

        Nodes whose ids are in `released` get no runner, and those in `draining` get no new one.
        `silent` names the nodes that have stopped reporting.
        """
        applications = runner_applications()
        live = live_nodes()
        ids = {node.id[-12:]: node.id for node in live}
        named = {
            ids[match["node"]]: match["name"]
            for match in applications
            if match["run"] == self._run.id and match["node"] in ids
        }
        deleting = {
            ids.get(m["node"], "") for m, s in applications.items() if s.status == "DELETING"
        }
        live = [node for node in live if node.id in named or node.id not in draining]
        live = self._registry.settled(live, named, silent, time.monotonic())
        self.nodes = self._registry.update(live, named, silent, deleting)
        wanted = {
            f"roost-{self._run.id}-{node.id[-12:]}-{name}": name
            for name, node in self.nodes.items()
            if node.id not in released
        }
        self._failed_at = {a: at for a, at in self._failed_at.items() if a in wanted}
        leaving = set()
        for match, status in applications.items():
            application, name = match[0], match["name"]
            if wanted.pop(application, None) is None:
                self._remove(application, name if match["run"] == self._run.id else None, status)
                leaving.add(match["node"])
            elif failure := failure_of(status):
                self._fail(application, name, failure)
                self._remove(application, name, status)
        # A runner that is still leaving a node holds its ports.
        self._deploy({a: n for a, n in wanted.items() if self.nodes[n].id[-12:] not in leaving})

    def close(self) -> None:
        self.controller.save.remote()
        applications = [match[0] for match in runner_applications()]
        # Start every deletion before waiting for the first, so that the runners stop together.
        for application in applications[1:]:
            serve.delete(application, _blocking=False)
        for application in applications:
            serve.delete(application)
        ray.kill(self.controller)

    def _deploy(self, wanted: dict[str, str]) -> None:
        targets = []
        for application, name in wanted.items():
            if time.monotonic() - self._failed_at.get(application, -RETRY_S) < RETRY_S:
                continue
            node = self.nodes[name]
            try:
                settings = node.settings(self._run.settings)
            except InputError as error:
                self._fail(application, name, str(error))
                continue
            target = node_application(name, node, self.controller, settings)
            targets.append(serve.RunTarget(target, application, None, LOGGING))
        if targets:
            serve.run_many(targets, wait_for_applications_running=False)

    def _remove(
        self, application: str, name: str | None, status: ApplicationStatusOverview
    ) -> None:
        if status.status == "DELETING":
            return
        if name:  # The controller must forget it before a new runner of that name attaches.
            with contextlib.suppress(RayError):
                ray.get(self.controller.forget.remote(name), timeout=5)
        serve.delete(application, _blocking=False)

    def _fail(self, application: str, name: str, failure: str) -> None:
        if application not in self._failed_at:
            self.controller.note.remote(f"The runner on {name} did not start: {failure}")
        self._failed_at[application] = time.monotonic()


def runner_applications() -> dict[re.Match[str], ApplicationStatusOverview]:
    found = serve.status().applications
    return {match: found[name] for name in found if (match := APPLICATION.fullmatch(name))}


def runner_failure() -> str | None:
    """Why the runner on this node failed to start, if it did."""
    here = ray.get_runtime_context().get_node_id()
    ours = (s for match, s in runner_applications().items() if here.endswith(match["node"]))
    return next(filter(None, map(failure_of, ours)), None)
