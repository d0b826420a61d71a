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
from functools import partial
from typing import Any

from aiohttp import web
from ray import serve

from placement.config.catalogue import Catalogue
from placement.protocol.messages import (
    Address,
    ConsoleLine,
    DrainState,
    Peer,
    ToNode,
    VersionedCatalogue,
)
from placement.protocol.orders import Order
from placement.protocol.pickling import pickle_by_name
from placement.protocol.questions import Question
from placement.scheduler.commands import Route
from placement.scheduler.events import NodeLeft
from placement.storage.home import roost_home
from placement.storage.log_file import LogFile
from serve_apps.calls import Runners
from serve_apps.endpoints import endpoints
from serve_apps.gateway.admin.operations import Operations
from serve_apps.gateway.dispatch import Dispatcher
from serve_apps.gateway.inference import Inference
from serve_apps.gateway.routing import Router
from serve_apps.gateway.server import listen
from serve_apps.observability.handlers import Observability
from serve_apps.observability.recorder import Recorder
from serve_apps.observability.request_log import RequestLog, log_path
from serve_apps.peers.client import PeerClient
from serve_apps.peers.server import PeerServer
from serve_apps.ray.cluster.hazards import monitored_ram_share, require_token
from serve_apps.ray.cluster.membership import Membership, close_gently
from serve_apps.ray.controller_client import ControllerClient
from serve_apps.ray.embedded import IDLE_ROUND_S, pace_serve
from serve_apps.ray.health import RunnerHealth
from serve_apps.ray.key_copy import KeyCopy
from serve_apps.ray.node_registry import RayNode
from serve_apps.runner.node_runner import NodeRunner
from serve_apps.runner.split_network import SplitNetwork
from serve_apps.settings import NodeSettings, RunSettings
from serve_apps.sockets import socket_folder
from serve_apps.tasks import Tasks

PORT_RETRY_S = 2.0
CLOSING_S = 3.0
REPLY_S = 0.05
"""For the answer to `roost down` to leave before the stop begins."""

logger = logging.getLogger(__name__)
pickle_by_name(RayNode, RunSettings)


class NodeService:
    async def __init__(  # type: ignore[misc]
        self, name: str, member: RayNode, controller: Any, settings: NodeSettings
    ) -> None:
        self._name, self._member = name, member
        self._leaving: asyncio.Task[None] | None = None
        self._switchboard: PeerClient | None = None
        async with AsyncExitStack() as undo:
            await self._start(name, controller, settings, undo)
            self._undo = undo.pop_all()

    async def __del__(self) -> None:
        if hasattr(self, "_undo"):
            await self._undo.aclose()

    async def check_health(self) -> None:
        """Serve calls this on the gateway's loop, so it also finds one that hangs."""
        if fault := self._vitals.fault():
            raise RuntimeError(fault)

    def catalogue(self) -> Catalogue:
        return self._edition.catalogue

    async def _start(
        self, name: str, controller: Any, settings: NodeSettings, undo: AsyncExitStack
    ) -> None:
        tasks = Tasks()
        listener = undo.enter_context(_peer_listener(settings)) if settings.secret else None
        address = (settings.peer_host, listener.getsockname()[1]) if listener else None
        self._link = link = ControllerClient(name, address, controller, tasks)
        self._membership = membership = Membership(name, self._member, settings, link.send)
        if listener:
            await membership.gpus.take_free()
        self._edition = await link.attach()
        membership.introduce()
        addresses: dict[str, Address] = {}
        sockets = undo.enter_context(socket_folder())
        self._agent = agent = NodeRunner(
            name,
            self.catalogue(),
            link.send,
            ram_limit_bytes=settings.ram_limit_bytes,
            ram_reserve_share=monitored_ram_share() if listener else 0.0,
            network=SplitNetwork(settings.peer_host, addresses) if listener else None,
            run_dir=sockets,
            log_dir=roost_home() / "logs",
        )
        self._router = router = Router(
            name, time.time_ns(), link.send, agent.report, self.catalogue, link.silent_s
        )
        runners: Runners = agent
        if listener and settings.secret:
            door = PeerServer(
                settings.secret, agent, self._route_to, self.catalogue, router.in_flight
            )
            await door.open(listener)
            undo.push_async_callback(door.close)
            runners = self._switchboard = PeerClient(
                name, agent, settings.secret, addresses, router.in_flight, door.visitors
            )
            undo.push_async_callback(self._switchboard.close)
            router.others_load = self._switchboard.others_load
        inference = Inference(self.catalogue, Dispatcher(router, runners))
        log_file = undo.enter_context(closing(LogFile(log_path(name))))
        request_log = RequestLog(
            log_file,
            lambda line: link.send(ConsoleLine(line)),
            lambda: self.catalogue().policy.slow_request,
        )
        recorder = Recorder(request_log.finished)
        inference.observers.append(recorder.observe)
        key_copy = KeyCopy(name, settings.keys, controller, recorder)
        await key_copy.update()

        async def brief() -> None:
            agent.tell()
            await link.sent()

        self._vitals = vitals = RunnerHealth(link, agent, tasks, sockets)
        stop = partial(_stop_roost, settings.owner)
        self._operations = operations = Operations(
            self.catalogue, router, controller, brief, vitals.trouble, stop, settings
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
        undo.push_async_callback(agent.close)
        undo.push_async_callback(tasks.cancel)
        undo.callback(router.close)
        await agent.start()
        listening = partial(
            link.run, self._deliver, self._reattached, router.give_up, router.idle_s
        )
        tasks.keep("the line to the controller", listening)
        tasks.keep("the copy of the keys", key_copy.follow)
        tasks.spawn(vitals.watch(partial(self._give_up, name, controller)))
        if settings.embedded:
            await asyncio.to_thread(pace_serve, IDLE_ROUND_S)
        else:
            tasks.keep("the description of the node", membership.keep_described)
            tasks.spawn(membership.gpus.take_the_rest())

    def _give_up(self, name: str, controller: Any, fault: str) -> None:
        """Serve replaces a dead runner at once, and an unhealthy one only after three checks."""
        logger.error("The runner is leaving: %s.", fault)
        controller.note.remote(f"The runner on {name} is leaving: {fault}.")
        self._leaving = asyncio.create_task(asyncio.wait_for(self._undo.aclose(), CLOSING_S))
        self._leaving.add_done_callback(lambda _: os._exit(1))

    async def _leave(self) -> None:
        """Serve starts another runner, with the code now installed, unless Ray drains the node."""
        try:
            if self._server:
                await close_gently(self._server, self.catalogue().policy.drain_timeout)
            self._link.send(NodeLeft(node=self._name))
            async with asyncio.timeout(2 * CLOSING_S):
                await self._link.sent()
                await self._undo.aclose()
        finally:
            with suppress(Exception):
                await asyncio.to_thread(self._membership.restart_head_processes)
            os._exit(0)

    async def _await_port(self, opening: Callable[[], Awaitable[web.AppRunner]]) -> None:
        """Several of Ray's nodes may be on one machine. Their runners serve all the same."""
        while self._server is None:
            await asyncio.sleep(PORT_RETRY_S)
            with suppress(OSError):
                self._server = await opening()

    async def _close_gateway(self) -> None:
        if self._server:
            await self._server.cleanup()

    def _route_to(self, id: str) -> Route | None:
        instance = self._agent.node.instances.get(id)
        return Route(instance=id, placement=instance.placement) if instance else None

    def _deliver(self, letter: ToNode) -> None:
        if isinstance(letter, Order):
            self._agent.receive(letter)
        elif isinstance(letter, VersionedCatalogue):
            if letter.number != self._edition.number:
                self._edition = letter
                self._agent.adopt(letter.catalogue)
        elif isinstance(letter, Question):
            self._agent.answer(letter)
        elif isinstance(letter, DrainState):
            self._operations.drained = letter.drained
            if letter.leave and not self._leaving:
                self._leaving = asyncio.create_task(self._leave())
        elif isinstance(letter, Peer):
            assert self._switchboard
            self._switchboard.learn(letter)
        else:
            self._router.deliver(letter)

    async def _reattached(self) -> None:
        self._operations.drained = False  # Unless the new line's first letter says otherwise.
        self._membership.introduce()
        await self._agent.introduce()
        self._router.introduce()


async def _stop_roost(owner: int | str) -> None:
    """Past the controller, which may be the reason for the stop."""
    if isinstance(owner, int):
        asyncio.get_running_loop().call_later(REPLY_S, os.kill, owner, signal.SIGTERM)
    else:
        await asyncio.to_thread(serve.delete, owner, _blocking=False)


def _peer_listener(settings: NodeSettings) -> socket.socket:
    require_token()
    family = socket.AF_INET6 if ":" in settings.peer_host else socket.AF_INET
    return socket.create_server((settings.peer_host, settings.peer_port), family=family)


def node_application(
    name: str, member: RayNode, controller: Any, settings: NodeSettings
) -> serve.Application:
    """Pinned to its node. On a cluster it reserves its GPUs once it runs."""
    deployment = serve.deployment(
        name="Runner",
        graceful_shutdown_wait_loop_s=0.01,
        graceful_shutdown_timeout_s=CLOSING_S,
        health_check_period_s=5,
        health_check_timeout_s=20,
        max_constructor_retry_count=2,
        ray_actor_options={
            "num_cpus": 0,
            "num_gpus": member.resources.get("GPU", 0) if settings.embedded else 0,
            "label_selector": {"ray.io/node-id": member.id},
        },
    )(NodeService)
    return deployment.bind(name, member, controller, settings)
