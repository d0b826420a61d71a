"""The shell of the node state machine: feeds it time, samples and orders; runs its commands."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from fit.launch import Engine
from fit.plan import Placement
from fit.snapshot import Capabilities
from placement.config.catalogue import Catalogue
from placement.controller.messages import ToController
from placement.errors import ModelError, RoostError
from placement.node import commands as do
from placement.node import events as on
from placement.node.machine import Node
from placement.probes import Prober, Sample
from placement.protocol import orders
from placement.protocol.failures import Cause, Failure
from placement.protocol.questions import Answer, Question, ReadLogs, ReadModels
from placement.scheduler.commands import Route
from placement.scheduler.events import NodeReported
from serve_apps.calls import Call, Reply
from serve_apps.engines.host import EngineHost
from serve_apps.engines.interface import EngineFailed, EngineOrder, EngineProcess
from serve_apps.engines.process.log import read_logs
from serve_apps.engines.process.page_cache import read_ahead
from serve_apps.engines.registry import discover
from serve_apps.runner.engine_handle import EngineHandle
from serve_apps.runner.model_library import ModelLibrary, preview
from serve_apps.runner.request_tracker import RequestTracker
from serve_apps.runner.saved_conversations import Conversations
from serve_apps.runner.split_network import SplitNetwork, needs_files, permitted
from serve_apps.tasks import Tasks

REDISCOVER_S = 10.0
SAMPLE_TIMEOUT_S = 5.0


class NodeRunner:
    def __init__(
        self,
        name: str,
        catalogue: Catalogue,
        send: Callable[[ToController], None],
        *,
        ram_limit_bytes: int | None,
        run_dir: Path,
        log_dir: Path,
        ram_reserve_share: float = 0.0,
        network: SplitNetwork | None = None,
    ) -> None:
        self._network, self._started_with = network, catalogue
        engines = self._discover()
        self._send, self._log_dir = send, log_dir
        self._sampler = Sampler(Prober(ram_limit_bytes, reserve_share=ram_reserve_share))
        self._host = EngineHost(catalogue.engines, run_dir, log_dir)
        self._conversations = Conversations(log_dir, catalogue.policy.saved_conversations)
        self._library = ModelLibrary(name, catalogue, engines, send)
        self.node = Node(name, time.time_ns(), engines, catalogue.policy, self._sampler.latest)
        self._handles: dict[str, EngineHandle] = {}
        self._kill_on_spawn: set[str] = set()
        """Instances whose kill command came before their process had been spawned."""
        self._busy: list[EngineHandle] = []
        self._orders: asyncio.Queue[orders.Order] = asyncio.Queue()
        self._sampling = asyncio.Lock()
        self._early_tick = False
        self._tasks = Tasks()
        self._requests = RequestTracker(self.node, self._handles, self._step, self._tasks)

    async def start(self) -> None:
        await self.introduce()
        self._tasks.keep("the loop that takes orders", self._take_orders)
        self._tasks.keep("the node's clock", self._tick_forever)
        self._tasks.keep("the search for engines", self._rediscover)

    @property
    def fault(self) -> str | None:
        return self._tasks.fault

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._host.close()
        self._conversations.close()
        for handle in self._handles.values():
            await handle.session.close()

    async def introduce(self) -> None:
        """Send a new controller this node's report, and what it has read of each model."""
        await self.report()
        self._tasks.spawn(self._library.survey())

    async def report(self) -> None:
        """Take a live sample, and send it with the state of every instance."""
        await self._sample_and_step(on.NodeTicked)

    def tell(self) -> None:
        """Send the state of every instance, with the latest sample."""
        self._step(on.ReportAsked())

    def receive(self, order: orders.Order) -> None:
        self._orders.put_nowait(order)

    def answer(self, question: Question) -> None:
        self._tasks.spawn(self._answer(question))

    def adopt(self, catalogue: Catalogue) -> None:
        self._library.catalogue = catalogue
        self._conversations.budget_bytes = catalogue.policy.saved_conversations
        self._step(on.CatalogueReceived(catalogue=catalogue))
        self._tasks.spawn(self._library.survey())

    async def open(self, route: Route, call: Call) -> Reply:
        return await self._requests.open(route, call)

    async def _answer(self, question: Question) -> None:
        value: object
        match question.subject:
            case ReadLogs(model, lines):
                value = await asyncio.to_thread(read_logs, self._log_dir, model, lines)
            case ReadModels() as subject:
                value = await preview(self.node.name, self.node.engines, subject)
        self._send(Answer(question.id, value))

    def _step(self, event: on.NodeEvent) -> None:
        commands = self.node.step(time.monotonic(), event)
        self._share_cores()
        # Skip reports between a park and a wake: they slow the swap, and nothing waits for them.
        mid_swap = isinstance(event, (on.OrderReceived, on.EngineParked)) and any(
            isinstance(command, (do.ParkEngine, do.WakeEngine)) for command in commands
        )
        for command in commands:
            if not isinstance(command, do.SendReport):
                self._perform(command)
            elif not mid_swap:
                self._send(NodeReported(report=command.report))

    async def _sample_and_step(self, event: Callable[..., on.NodeEvent]) -> None:
        """Take a fresh memory sample, and step the state machine with `event(sample=...)`."""
        async with self._sampling:
            groups = {instance: handle.process.pid for instance, handle in self._handles.items()}
            saved_bytes = self._conversations.ram_bytes
            sample = await self._sampler.sample(groups)
            if saved_bytes and sample.ram.free_bytes is not None:
                # Saved conversations move to disk when a claim needs their RAM, so it is free.
                free_bytes = sample.ram.free_bytes + min(saved_bytes, self._conversations.ram_bytes)
                sample = replace(sample, ram=replace(sample.ram, free_bytes=free_bytes))
            self._step(event(sample=sample))

    def _perform(self, command: do.NodeCommand) -> None:
        spawn = self._tasks.spawn
        match command:
            case _ if isinstance(command, do.RequestCommand):
                self._requests.perform(command)
            case do.TickSoon() if not self._early_tick:
                self._early_tick = True
                spawn(self._tick_after(command.delay_s))
            case orders.Inspect():
                spawn(self._library.inspect(command.model, command.fetch_for))
            case orders.Prefetch() if needs_files(self.node.name, command.placement):
                spawn(self._prefetch(command.placement))
            case do.StartEngine():
                spawn(self._run_engine(command))
            case do.ParkEngine():
                process = self._handles[command.instance].process
                park = process.drop_weights if command.drops_weights else process.park
                spawn(self._transition(command.instance, park, on.EngineParked))
            case do.WakeEngine():
                wake = self._handles[command.instance].process.wake
                spawn(self._transition(command.instance, wake, on.EngineReadied))
            case do.KillEngine() if command.save and command.instance in self._handles:
                handle = self._handles[command.instance]
                save = self._conversations.save_and_stop
                room_bytes = self.node.memory.unclaimed_ram_bytes()
                spawn(save(handle.process, handle.state_key, room_bytes))
            case do.KillEngine() if command.instance in self._handles:
                self._handles[command.instance].process.kill()
            case do.KillEngine():
                self._kill_on_spawn.add(command.instance)

    def _share_cores(self) -> None:
        instances = self.node.instances.values()
        busy = [self._handles[instance.id] for instance in instances if instance.requests.running]
        if busy != self._busy:
            self._busy = busy
            self._host.share_cores([handle.process for handle in busy])

    async def _take_orders(self) -> None:
        while True:
            order = await self._orders.get()
            objection = None
            if isinstance(order.action, orders.Start):
                objection = await self._library.objection(order.action)
            await self._sample_and_step(partial(on.OrderReceived, order=order, objection=objection))

    async def _tick_forever(self) -> None:
        while True:
            due = time.monotonic() + self.node.tick_s
            await asyncio.sleep(self.node.tick_s)
            # If this process was itself paused, that time must not count as an engine's stall.
            overslept = time.monotonic() - due > self.node.policy.stall_timeout / 4
            for instance, handle in self._handles.items():
                self._requests.check_engine(instance, handle in self._busy, overslept)
            self._host.revive_guard()
            self._tasks.spawn(self._yield_ram())
            self._tasks.spawn(self.report())

    def _discover(self) -> dict[Engine, Capabilities]:
        found = discover(self._started_with.engines)
        return permitted(found, self._network, self._started_with.policy.trusted_network)

    async def _rediscover(self) -> None:
        """Notice engines that are built or installed while Roost runs."""
        while True:
            await asyncio.sleep(REDISCOVER_S)
            if (engines := await asyncio.to_thread(self._discover)) != self.node.engines:
                self.node.engines = engines
                await self._library.resurvey(engines)

    async def _yield_ram(self) -> None:
        if self._conversations.ram_bytes:
            await self._conversations.yield_ram(self.node.memory.unclaimed_ram_bytes())

    async def _load(self, handle: EngineHandle) -> None:
        await handle.process.loaded()
        await self._conversations.restore(handle.process, handle.state_key)

    async def _tick_after(self, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        self._early_tick = False
        await self.report()

    async def _prefetch(self, placement: Placement) -> None:
        """Read a model into the page cache, using only unclaimed RAM: its victims still run."""
        room_bytes = self.node.memory.room(self.node.memory.sample.ram) or 0
        read_ahead(await self._library.files(placement), max(room_bytes, 0))

    async def _run_engine(self, start: do.StartEngine) -> None:
        """Start an engine and wait for its exit. However that goes, `EngineExited` is stepped."""
        failure = Failure(cause=Cause.CRASHED, message="its start raised an error; see Roost's log")
        instance, placement = start.instance, start.placement
        handle = wiring = files = None
        try:
            if self._network and placement.parts[1:]:
                wiring = self._network.wiring(self.node.name, placement, start.peers)
            order, files = await self._library.order(instance, placement, wiring)
            await self._yield_ram()
            process = await self._host.start(order)
            handle = EngineHandle(process, files, bool(order.spec.projector))
            self._handles[instance] = handle
            self._step(
                on.EngineSpawned(
                    instance=instance,
                    pid=process.pid,
                    concurrency=process.concurrency,
                    shared_pool=process.shared_pool,
                    saves=bool(handle.state_key and self._conversations.budget_bytes),
                    sha256=order.files.sha256 if isinstance(order, EngineOrder) else None,
                    address=process.address,
                )
            )
            if instance in self._kill_on_spawn:
                process.kill()
            load, loaded = partial(self._load, handle), partial(_loaded, process)
            self._tasks.spawn(self._transition(instance, load, loaded))
            failure = await process.exited()
        except EngineFailed as error:
            failure = error.failure
        except RoostError as error:
            cause = Cause.BAD_FILE if isinstance(error, ModelError) else Cause.BAD_ARGUMENT
            failure = Failure(cause=cause, message=str(error))
        except asyncio.CancelledError:
            failure = Failure(cause=Cause.CRASHED, message=f"Roost is stopping on {self.node.name}")
            raise
        finally:
            exited = partial(on.EngineExited, instance=instance, failure=failure)
            await self._sample_and_step(exited)
            self._kill_on_spawn.discard(instance)
            if files:
                files.close()
            if handle:
                del self._handles[instance]
                await handle.session.close()

    async def _transition(
        self, instance: str, work: Callable[[], Awaitable[None]], done: Callable[..., on.NodeEvent]
    ) -> None:
        try:
            await work()
        except EngineFailed as error:
            self._step(on.EngineFaulted(instance=instance, failure=error.failure))
        else:
            await self._sample_and_step(partial(done, instance=instance))


def _loaded(process: EngineProcess, instance: str, sample: Sample) -> on.EngineReadied:
    return on.EngineReadied(instance=instance, sample=sample, measurable=process.measurable)


class Sampler:
    """Samples memory in a thread, so that a hung GPU driver does not block the event loop.

    The thread is its own, since downloads can fill a shared pool. Call `sample` one at a time.
    """

    def __init__(self, prober: Prober) -> None:
        self.latest = prober.sample({})
        self._prober = prober
        self._thread = ThreadPoolExecutor(1, "sampler")
        self._overdue: asyncio.Future[Sample] | None = None

    async def sample(self, groups: Mapping[str, int]) -> Sample:
        """If the probes hang, return the last sample with all free memory marked unknown."""
        if self._overdue is None or self._overdue.done():
            loop = asyncio.get_running_loop()
            pending = loop.run_in_executor(self._thread, self._prober.sample, groups)
            await asyncio.wait([pending], timeout=SAMPLE_TIMEOUT_S)
            if pending.done():
                self.latest = pending.result()
                return self.latest
            self._overdue = pending
        return replace(
            self.latest,
            ram=replace(self.latest.ram, free_bytes=None),
            gpus=tuple(replace(gpu, free_bytes=None) for gpu in self.latest.gpus),
            seen={},
            held={},
            gpu_error="the driver does not answer",
        )
