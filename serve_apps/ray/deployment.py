"""The Ray Serve deployment that runs on each node: its runner, and a gateway in front of it.

The gateway opens its own socket, because Serve's proxy and handles cost ten times the relay.
"""

import asyncio
import errno
import logging
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web
from ray import serve

from placement.config.catalogue import Catalogue
from placement.controller.messages import (
    Address,
    ConsoleLine,
    DrainState,
    Peer,
    ToNode,
    VersionedCatalogue,
)
from placement.protocol.orders import Order
from placement.protocol.pickling import pickle_by_name, require_protocol
from placement.protocol.questions import Question
from placement.scheduler.commands import Route
from placement.scheduler.events import NodeLeft
from placement.storage.home import roost_home
from placement.storage.log_file import LogFile
from serve_apps.calls import ApiError, Runners
from serve_apps.endpoints import endpoints
from serve_apps.gateway.dispatch import Dispatcher
from serve_apps.gateway.inference import Inference
from serve_apps.gateway.operations import Operations
from serve_apps.gateway.routing import Router
from serve_apps.gateway.server import listen
from serve_apps.observability.handlers import Observability
from serve_apps.observability.recorder import Recorder
from serve_apps.observability.request_log import RequestLog, log_path
from serve_apps.peers.client import PeerClient
from serve_apps.peers.server import PeerServer
from serve_apps.ray.controller_client import ControllerClient
from serve_apps.ray.internals import monitored_ram_share, require_token
from serve_apps.ray.key_copy import KeyCopy
from serve_apps.ray.local_node import LocalNode
from serve_apps.ray.node_registry import RayNode
from serve_apps.runner.node_runner import NodeRunner
from serve_apps.runner.split_network import SplitNetwork
from serve_apps.settings import NodeSettings, RunSettings
from serve_apps.sockets import restore_folder, socket_folder
from serve_apps.tasks import Tasks

PORT_RETRY_S = 2.0
CLOSING_S = 3.0
REPLY_S = 0.05
"""The delay that lets the reply to `roost down` be sent before the stop begins."""
DRAIN_NOTICE_S = 5.0
"""The time that a load balancer gets to see that a gateway is drained, before it closes."""
HEALTH_CHECK_S = 1.0
CONTROLLER_SILENCE_S = 8.0
"""The node reports every second, so this is many reports that the controller has not accepted."""

logger = logging.getLogger(__name__)
pickle_by_name(RayNode, RunSettings)


class NodeService:
    async def __init__(  # type: ignore[misc]
        self, name: str, ray_node: RayNode, controller: Any, settings: NodeSettings
    ) -> None:
        require_protocol(settings.protocol)
        self._name, self._controller = name, controller
        self._leaving: asyncio.Task[None] | None = None
        self._peers: PeerClient | None = None
        async with AsyncExitStack() as undo:
            await self._start(ray_node, settings, undo)
            self._undo = undo.pop_all()

    async def __del__(self) -> None:
        if hasattr(self, "_undo"):
            await self._undo.aclose()

    async def check_health(self) -> None:
        """Serve calls this on the gateway's event loop, so the check also fails if that hangs."""
        if fault := self._health.fault():
            raise RuntimeError(fault)

    def catalogue(self) -> Catalogue:
        return self._versioned.catalogue

    async def _start(self, ray_node: RayNode, settings: NodeSettings, undo: AsyncExitStack) -> None:
        name, controller, tasks = self._name, self._controller, Tasks()
        # Only a node of a cluster has this socket, for requests from the other nodes' gateways.
        listener = undo.enter_context(_peer_listener(settings)) if settings.secret else None
        address = (settings.peer_host, listener.getsockname()[1]) if listener else None
        self._client = client = ControllerClient(name, address, controller, tasks)
        self._local_node = local_node = LocalNode(name, ray_node, settings, client.send)
        if listener:
            await local_node.gpus.take_free()
        self._versioned = await client.attach()
        local_node.introduce()
        addresses: dict[str, Address] = {}
        sockets = undo.enter_context(socket_folder())
        self._runner = runner = NodeRunner(
            name,
            self.catalogue(),
            client.send,
            ram_limit_bytes=settings.ram_limit_bytes,
            ram_reserve_share=monitored_ram_share() if listener else 0.0,
            network=SplitNetwork(settings.peer_host, addresses) if listener else None,
            run_dir=sockets,
            log_dir=roost_home() / "logs",
        )
        self._router = router = Router(
            name, time.time_ns(), client.send, runner.report, self.catalogue, client.silent_s
        )
        runners: Runners = runner
        if listener and settings.secret:
            peer_server = PeerServer(
                settings.secret, runner, self._route_to, self.catalogue, router.in_flight
            )
            await peer_server.open(listener)
            undo.push_async_callback(peer_server.close)
            runners = self._peers = PeerClient(
                name, runner, settings.secret, addresses, router.in_flight, peer_server.remote_load
            )
            undo.push_async_callback(self._peers.close)
            router.others_load = self._peers.others_load
        inference = Inference(self.catalogue, Dispatcher(router, runners))
        log_file = undo.enter_context(closing(LogFile(log_path(name))))
        request_log = RequestLog(
            log_file,
            lambda line: client.send(ConsoleLine(line)),
            lambda: self.catalogue().policy.slow_request,
        )
        recorder = Recorder(request_log.finished)
        inference.observers.append(recorder.observe)
        key_copy = KeyCopy(name, settings.keys, controller, recorder)
        await key_copy.update()

        async def report_now() -> None:
            runner.tell()
            await client.sent()

        self._health = health = RunnerHealth(client, runner, tasks, sockets)
        stop = partial(_stop_roost, settings.owner)
        self._operations = operations = Operations(
            self.catalogue, router, controller, report_now, health.trouble, stop, settings
        )
        opening = partial(
            listen,
            endpoints(inference, operations, Observability(recorder, operations, name, undo)),
            settings.keys,
            settings.host,
            settings.port,
            lambda: self.catalogue().policy.allowed_origins,
            request_log.refused,
        )
        self._server: web.AppRunner | None = None
        undo.push_async_callback(self._close_gateway)
        try:
            self._server = await opening()
        except OSError as error:
            if not listener or error.errno != errno.EADDRINUSE:
                raise
            controller.note.remote(f"{name} has no gateway while port {settings.port} is in use.")
            tasks.spawn(self._await_port(opening))
        undo.push_async_callback(runner.close)
        undo.push_async_callback(tasks.cancel)
        undo.callback(router.close)
        await runner.start()
        listening = partial(
            client.run, self._deliver, self._reattached, router.give_up, router.idle_s
        )
        tasks.keep("the connection to the controller", listening)
        tasks.keep("the copy of the keys", key_copy.follow)
        tasks.spawn(self._exit_on_fault())
        if not settings.embedded:
            tasks.keep("the description of the node", local_node.keep_described)
            tasks.spawn(local_node.gpus.take_the_rest())

    async def _exit_on_fault(self) -> None:
        """Serve replaces a dead runner at once, but an unhealthy one only after 3 checks."""
        while not (fault := self._health.fault()):  # noqa: ASYNC110
            await asyncio.sleep(HEALTH_CHECK_S)
        logger.error("The runner is leaving: %s.", fault)
        self._controller.note.remote(f"The runner on {self._name} is leaving: {fault}.")
        self._leaving = asyncio.create_task(asyncio.wait_for(self._undo.aclose(), CLOSING_S))
        self._leaving.add_done_callback(lambda _: os._exit(1))

    async def _leave(self) -> None:
        """Exits gracefully. Unless Ray drains the node, Serve restarts it with the new code."""
        try:
            if self._server:
                await _close_gracefully(self._server, self.catalogue().policy.drain_timeout)
            self._client.send(NodeLeft(node=self._name))
            async with asyncio.timeout(2 * CLOSING_S):
                await self._client.sent()
                await self._undo.aclose()
        finally:
            with suppress(Exception):
                await asyncio.to_thread(self._local_node.restart_head_processes)
            os._exit(0)

    async def _await_port(self, opening: Callable[[], Awaitable[web.AppRunner]]) -> None:
        """Another Ray node on this machine may have the port. The runner works meanwhile."""
        while self._server is None:
            await asyncio.sleep(PORT_RETRY_S)
            with suppress(OSError):
                self._server = await opening()

    async def _close_gateway(self) -> None:
        if self._server:
            await self._server.cleanup()

    def _route_to(self, id: str) -> Route | None:
        instance = self._runner.node.instances.get(id)
        return Route(instance=id, placement=instance.placement) if instance else None

    def _deliver(self, message: ToNode) -> None:
        if isinstance(message, Order):
            self._runner.receive(message)
        elif isinstance(message, VersionedCatalogue):
            if message.number != self._versioned.number:
                self._versioned = message
                self._runner.adopt(message.catalogue)
        elif isinstance(message, Question):
            self._runner.answer(message)
        elif isinstance(message, DrainState):
            self._operations.drained = message.drained
            if message.leave and not self._leaving:
                self._leaving = asyncio.create_task(self._leave())
        elif isinstance(message, Peer):
            assert self._peers
            self._peers.learn(message)
        else:
            self._router.deliver(message)

    async def _reattached(self) -> None:
        self._operations.drained = False  # The controller says so again if the node is drained.
        self._local_node.introduce()
        await self._runner.introduce()
        self._router.introduce()


@dataclass(frozen=True, slots=True)
class RunnerHealth:
    client: ControllerClient
    runner: NodeRunner
    tasks: Tasks
    sockets: Path
    raylet_pid: int = field(default_factory=os.getppid)

    def fault(self) -> str | None:
        """Why this runner has to be replaced, if it does."""
        if os.getppid() != self.raylet_pid:
            return "Ray has stopped on this node"
        return self.tasks.fault or self.runner.fault or restore_folder(self.sockets)

    def trouble(self) -> ApiError | None:
        """Why no model could be loaded now, for `/health`."""
        if fault := self.fault():
            return ApiError("node_lost", f"The runner has to start again: {fault}.")
        if (silent_s := self.client.silent_s()) > CONTROLLER_SILENCE_S:
            message = f"The placement controller has not answered for {silent_s:.0f} s."
            return ApiError("controller_unavailable", message)
        sample = self.runner.node.memory.sample
        if all(pool.free_bytes is None for pool in sample.gpus or (sample.ram,)):
            return ApiError("does_not_fit", "Free memory cannot be read; see `roost doctor`.")
        return None


async def _close_gracefully(gateway: web.AppRunner, timeout_s: float) -> None:
    """Stops accepting connections, and lets the requests in flight finish."""
    await asyncio.sleep(DRAIN_NOTICE_S)
    for site in gateway.sites:
        await site.stop()
    assert gateway.server
    gateway.server.pre_shutdown()
    await gateway.server.shutdown(timeout_s)


async def _stop_roost(owner: int | str) -> None:
    """Carries out `roost down`. It avoids the controller, which may be what has gone wrong."""
    if isinstance(owner, int):
        asyncio.get_running_loop().call_later(REPLY_S, os.kill, owner, signal.SIGTERM)
    else:
        await asyncio.to_thread(serve.delete, owner, _blocking=False)


def _peer_listener(settings: NodeSettings) -> socket.socket:
    require_token()
    family = socket.AF_INET6 if ":" in settings.peer_host else socket.AF_INET
    return socket.create_server((settings.peer_host, settings.peer_port), family=family)


def node_application(
    name: str, ray_node: RayNode, controller: Any, settings: NodeSettings
) -> serve.Application:
    """A runner pinned to its node. On a cluster it asks for no GPUs here: see `ReservedGpus`."""
    deployment = serve.deployment(
        name="Runner",
        graceful_shutdown_wait_loop_s=0.01,
        graceful_shutdown_timeout_s=CLOSING_S,
        health_check_period_s=5,
        health_check_timeout_s=20,
        max_constructor_retry_count=2,
        ray_actor_options={
            "num_cpus": 0,
            "num_gpus": ray_node.resources.get("GPU", 0) if settings.embedded else 0,
            "label_selector": {"ray.io/node-id": ray_node.id},
        },
    )(NodeService)
    return deployment.bind(name, ray_node, controller, settings)
