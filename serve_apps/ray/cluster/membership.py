"""A runner as a member of the cluster: what it says of its node, and how it leaves."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import ray
from aiohttp import web

import serve_apps
from placement.controller.ray_store import controller_process
from placement.protocol.messages import ToController
from placement.scheduler.events import NodeDescribed
from serve_apps.ray.cluster.gpus import ReservedGpus
from serve_apps.ray.node_registry import HEAD, RayNode
from serve_apps.settings import NodeSettings

CHECK_S = 1.0
NOTICE_S = 5.0
"""For a load balancer to see that a gateway is drained, before it closes."""


class Membership:
    def __init__(
        self,
        name: str,
        member: RayNode,
        settings: NodeSettings,
        send: Callable[[ToController], None],
    ) -> None:
        self.gpus = ReservedGpus(member, settings.gpu_limit)
        self._name = name
        self._member = member
        self._application = settings.owner
        self._send = send
        self._installed_at = _installed_at()
        self._told: NodeDescribed | None = None

    def introduce(self) -> None:
        self._told = self._description()
        self._send(self._told)

    async def keep_described(self) -> None:
        while True:
            await asyncio.sleep(CHECK_S)
            if self._description() != self._told:
                self.introduce()

    def restart_head_processes(self) -> None:
        """On the head, the controller, the keeper and the ingress restart with the runner."""
        if HEAD not in self._member.resources:
            return
        if process := controller_process():
            process.kill()
        for actor in ray.util.list_named_actors(all_namespaces=True):
            if actor["name"].startswith(f"SERVE_REPLICA::{self._application}#"):
                ray.kill(ray.get_actor(actor["name"], actor["namespace"]))

    def _description(self) -> NodeDescribed:
        return NodeDescribed(
            node=self._name,
            address=self._member.ip,
            labels=self._member.labels,
            has_gpus=self.gpus.any,
            gpus_held_back=self.gpus.held_back(),
            outdated=_installed_at() != self._installed_at,
        )


async def close_gently(gateway: web.AppRunner, timeout_s: float) -> None:
    """Take no more connections, and let the requests in hand finish."""
    await asyncio.sleep(NOTICE_S)
    for site in gateway.sites:
        await site.stop()
    assert gateway.server
    gateway.server.pre_shutdown()
    await gateway.server.shutdown(timeout_s)


def _installed_at() -> float | None:
    """An install rewrites every file of the package."""
    try:
        return Path(serve_apps.__file__).stat().st_mtime
    except OSError:
        return None
