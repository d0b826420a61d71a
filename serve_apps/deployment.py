"""The Ray Serve deployment that runs on each node: its runner, and a gateway in front of it.

The gateway opens its own socket, because Serve's proxy and handles cost ten times the relay.
"""

import asyncio
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import serve

from placement.catalogue import Catalogue
from placement.home import roost_home
from placement.mail import Edition, ToNode
from placement.orders import Order
from serve_apps.gateway.access import Keys
from serve_apps.gateway.dispatch import Dispatcher
from serve_apps.gateway.inference import Inference
from serve_apps.gateway.operations import Operations
from serve_apps.gateway.routing import Router
from serve_apps.gateway.server import endpoints, listen
from serve_apps.link import Link
from serve_apps.runner.agent import Agent
from serve_apps.tasks import Tasks
from serve_apps.watch import watch


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeSettings:
    host: str
    port: int
    keys: Keys
    ram_limit_bytes: int | None = None


class NodeService:
    async def __init__(self, name: str, controller: Any, settings: NodeSettings) -> None:  # type: ignore[misc]
        self._link = link = Link(name, controller)
        self._catalogue = (await link.attach()).catalogue
        self._tasks = Tasks()
        # Not under TMPDIR, which may be too long for a socket's path.
        self._run_dir = Path(tempfile.mkdtemp(prefix="roost-", dir="/tmp"))
        self._agent = agent = Agent(
            name,
            self._catalogue,
            link.send,
            ram_limit_bytes=settings.ram_limit_bytes,
            run_dir=self._run_dir,
            log_dir=roost_home() / "logs",
        )
        self._router = router = Router(name, time.time_ns(), link.send, agent.report)
        inference = Inference(self.catalogue, Dispatcher(router, agent))
        operations = Operations(self.catalogue, router, controller)
        await agent.start()
        self._tasks.spawn(link.run(self._deliver, self._reattached, router.give_up))
        routes = [*endpoints(inference, operations), *watch(inference, operations, name)]
        self._server = await listen(routes, settings.keys, settings.host, settings.port)

    async def __del__(self) -> None:
        if hasattr(self, "_server"):
            await self._tasks.cancel()
            await asyncio.gather(self._agent.close(), self._server.cleanup())
        if hasattr(self, "_run_dir"):
            shutil.rmtree(self._run_dir, ignore_errors=True)

    def catalogue(self) -> Catalogue:
        return self._catalogue

    def _deliver(self, letter: ToNode) -> None:
        if isinstance(letter, Order):
            self._agent.receive(letter)
        elif isinstance(letter, Edition):
            self._catalogue = letter.catalogue
            self._agent.adopt(letter.catalogue)
        else:
            self._router.deliver(letter)

    async def _reattached(self) -> None:
        await self._agent.introduce()
        self._router.introduce()


def node_application(
    name: str, node_id: str, gpus: float, controller: Any, settings: NodeSettings
) -> serve.Application:
    """Pinned to its node, whose GPUs it reserves so that Ray gives them to nobody else."""
    deployment = serve.deployment(
        name="Runner",
        graceful_shutdown_wait_loop_s=0.01,
        graceful_shutdown_timeout_s=3,
        max_constructor_retry_count=2,
        ray_actor_options={
            "num_cpus": 0,
            "num_gpus": gpus,
            "label_selector": {"ray.io/node-id": node_id},
        },
    )(NodeService)
    return deployment.bind(name, controller, settings)
