"""Roost on Ray: one controller, and a runner on each node for as long as the node is there."""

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
from placement.errors import InputError
from placement.protocol.messages import POLL_S
from placement.storage.home import roost_home, roost_state
from serve_apps.ray.deployment import node_application
from serve_apps.ray.embedded import BUSY_ROUND_S, pace_serve
from serve_apps.ray.node_registry import HEAD, NodeRegistry, RayNode
from serve_apps.settings import RunSettings

NAMESPACE = "roost"
LOGGING = {"log_level": "WARNING"}
CONTROLLER_CALLS = 100_000
"""Each node keeps a call open, waiting for its mail."""
RETRY_S = 30.0
"""After which a runner that could not start is tried again."""
APPLICATION = re.compile(r"roost-(?P<run>[0-9a-f]{6})-(?P<node>[0-9a-f]{12})-(?P<name>.+)")
"""A runner's name in Serve holds all that is needed to take it over."""

_unanswered: dict[Any, Any] = {}


def start_serve() -> None:
    """For the embedded Ray alone, which no other application shares."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=LOGGING)


def controller_name(run: RunSettings) -> str:
    return f"controller-{run.id}"


def live_members() -> list[RayNode]:
    return [RayNode.of(node) for node in ray.nodes() if node["Alive"]]


def this_member() -> RayNode:
    id = ray.get_runtime_context().get_node_id()
    return next(member for member in live_members() if member.id == id)


def failure_of(status: ApplicationStatusOverview) -> str | None:
    """The exception that ends the traceback of a failed deployment."""
    if status.status != "DEPLOY_FAILED":
        return None
    text = "\n".join(d.message for d in status.deployments.values()) or status.message
    raised = re.findall(r"^[\w.]+(?:Error|Exception): (.+)", text, re.MULTILINE)
    return str(raised[-1]) if raised else text


def news(controller: Any, timeout_s: float) -> list[str]:
    """The controller's latest decisions.

    A call to it that outlasts `timeout_s` is kept for the next time, since each costs CPU.
    """
    asked = _unanswered.pop(controller, None) or controller.console_lines.remote(
        POLL_S if timeout_s else 0
    )
    try:
        answer: list[str] = ray.get(asked, timeout=timeout_s or POLL_S)
    except GetTimeoutError:
        _unanswered[controller] = asked
        return []
    except RayError:
        time.sleep(timeout_s)
        return []
    return answer


class Fleet:
    """Compares what Serve runs with Ray's nodes, so a new one takes over from an earlier one."""

    def __init__(self, run: RunSettings) -> None:
        self.members: dict[str, RayNode] = {}
        self._run = run
        self._roster = NodeRegistry()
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
                len(live_members()),
                None if run.settings.embedded else roost_state() / "catalogue.json",
            )
        )

    def reconcile(
        self,
        resting: Collection[str] = (),
        silent: Collection[str] = (),
        draining: Collection[str] = (),
    ) -> None:
        """Nodes whose ids are `resting` get no runner, and those that are `draining` no new one.

        Those named in `silent` no longer report.
        """
        applications = runner_applications()
        live = live_members()
        ids = {member.id[-12:]: member.id for member in live}
        named = {
            ids[match["node"]]: match["name"]
            for match in applications
            if match["run"] == self._run.id and match["node"] in ids
        }
        deleting = {
            ids.get(m["node"], "") for m, s in applications.items() if s.status == "DELETING"
        }
        live = [member for member in live if member.id in named or member.id not in draining]
        live = self._roster.settled(live, named, silent, time.monotonic())
        self.members = self._roster.update(live, named, silent, deleting)
        wanted = {
            f"roost-{self._run.id}-{member.id[-12:]}-{name}": name
            for name, member in self.members.items()
            if member.id not in resting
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
        self._deploy({a: n for a, n in wanted.items() if self.members[n].id[-12:] not in leaving})

    def close(self) -> None:
        self.controller.save.remote()
        if self._run.settings.embedded:
            pace_serve(BUSY_ROUND_S)
        applications = [match[0] for match in runner_applications()]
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
            member = self.members[name]
            try:
                settings = member.settings(self._run.settings)
            except InputError as error:
                self._fail(application, name, str(error))
                continue
            target = node_application(name, member, self.controller, settings)
            targets.append(serve.RunTarget(target, application, None, LOGGING))
        if targets:
            serve.run_many(targets, wait_for_applications_running=False)

    def _remove(
        self, application: str, name: str | None, status: ApplicationStatusOverview
    ) -> None:
        if status.status == "DELETING":
            return
        if name:  # Before a successor of that name can attach.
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
    """Why the runner of this process's node did not start, if it did not."""
    here = ray.get_runtime_context().get_node_id()
    ours = (s for match, s in runner_applications().items() if here.endswith(match["node"]))
    return next(filter(None, map(failure_of, ours)), None)
