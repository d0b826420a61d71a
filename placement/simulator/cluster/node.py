"""A simulated node: the shell that runs the real node state machine on simulated engines."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from fit.engines import DESCRIPTIONS
from fit.plan import Placement
from fit.snapshot import RAM, NodeView, Pool
from placement.node import commands as do
from placement.node import events as on
from placement.node.machine import Node
from placement.probes.sample import Sample
from placement.protocol import orders
from placement.protocol.failures import Cause, Failure
from placement.scheduler.events import ModelInspected, NodeReported
from placement.scheduler.model import revision_of
from placement.simulator.cluster.caches import PageCache, SavedConversations
from placement.simulator.cluster.compute import Batch
from placement.simulator.cluster.engine import Process, prompt_cache_of
from placement.simulator.cluster.environment import Environment
from placement.simulator.cluster.gateway import SimulatedGateway, TellController
from placement.simulator.cluster.traffic import SimulatedTraffic
from placement.simulator.requests import SimulatedRequest
from placement.simulator.results import StateSpan
from placement.simulator.setting import DISK_BYTES_S

EXIT_S = 0.01
RELEASE_S = 0.05
"""How long the driver keeps a dead process's memory."""
KILLED = Failure(cause=Cause.CRASHED, message="it was killed")
OUT_OF_MEMORY = Failure(cause=Cause.OUT_OF_MEMORY, message="it ran out of memory")


class SimulatedNode:
    def __init__(
        self, env: Environment, view: NodeView, gateway: SimulatedGateway, tell: TellController
    ) -> None:
        self.view = view
        self.name = view.name
        self.free_bytes = {pool.key: pool.free_bytes for pool in (view.ram, *view.gpus)}
        """The memory that is truly free, by pool key."""
        self.processes: dict[str, Process] = {}
        self.traffic = SimulatedTraffic(env, gateway, self.processes, self.step)
        self.machine: Node | None = None
        """None while the node is down."""
        self.on_step: Callable[..., None] | None = None
        """For tests: called with this node, each event and its commands, before they run."""
        self.release_s = RELEASE_S
        self._env, self._clock, self._gateway, self._tell_controller = env, env.clock, gateway, tell
        disk_bytes_s = view.disk_bytes_s or DISK_BYTES_S
        self._pages = PageCache(env.clock, disk_bytes_s, lambda: self.free_bytes[RAM] or 0)
        self._sample: Sample | None = None
        self._early_tick = False
        self.boot()

    def boot(self) -> None:
        number, policy = self._env.next_number(), self._env.catalogue.policy
        self._saved = SavedConversations(self._pages)
        self.machine = Node(self.name, number, self.view.engines, policy, self.sample())

    def crash(self) -> None:
        self.machine = None
        for process in list(self.processes.values()):
            self._end(process)
        for attempt in self.traffic.attempts.values():
            self._gateway.failed(attempt.request, attempt.instance, "engine_failed", "node lost")
        self.traffic.attempts.clear()

    def sample(self) -> Sample:
        if self._sample is None:
            view, attributes = self.view, self._env.faults.attributes_gpu_memory
            held = {
                id: process.held if attributes else {RAM: process.held.get(RAM, 0)}
                for id, process in self.processes.items()
            }
            # As on a real machine, mapped weights look free and are not charged to a process.
            mapped = {id: p.mapped_bytes for id, p in self.processes.items() if not p.part.gpus}
            seen = held | {id: {RAM: held[id][RAM] - size} for id, size in mapped.items() if size}
            self._sample = Sample(
                ram=self._pool(view.ram, RAM, sum(mapped.values())),
                gpus=tuple([self._pool(g, RAM if view.unified else g.key) for g in view.gpus]),
                unified=view.unified,
                cores=view.cores,
                seen=seen,
                held=held,
            )
        return self._sample

    def take(self, key: str, size_bytes: int) -> None:
        """Use memory in a pool. A negative size frees it."""
        if (free := self.free_bytes[key]) is not None:
            self.free_bytes[key] = free - size_bytes
        if key == RAM and size_bytes > 0:
            self._pages.shrink()
        self._sample = None

    def hold(self, process: Process, sizes: Mapping[str, int]) -> bool:
        """Set the memory that a process holds. If too little is free, kill it and return False."""
        changes = {k: sizes.get(k, 0) - process.held.get(k, 0) for k in process.part.claims}
        if any(change > (self.free_bytes[key] or 0) for key, change in changes.items()):
            self.kill(process, OUT_OF_MEMORY)
            return False
        for key, change in changes.items():
            self.take(key, change)
        process.held = {key: sizes.get(key, 0) for key in changes}
        return True

    def kill(self, process: Process, failure: Failure = KILLED, after_s: float = 0.0) -> None:
        if not process.dying:
            process.dying = True
            process.batch.clear()
            self._clock.after(after_s + EXIT_S, self._exit, process, failure)

    def tick(self) -> None:
        self.traffic.poll_engines()
        self.step(on.NodeTicked(sample=self.sample()))

    def receive_request(self, request: SimulatedRequest, instance: str) -> None:
        if self.machine is None:
            self._gateway.redirected(request, instance)
        else:
            self.traffic.arrive(request, instance)

    def receive_order(self, order: orders.Order) -> None:
        self.step(on.OrderReceived(order=order, sample=self.sample()))

    def step(self, event: on.NodeEvent) -> None:
        if self.machine is None:
            return
        commands = self.machine.step(self._clock.now, event)
        if self.on_step:
            self.on_step(self, event, commands)
        for command in commands:
            self._perform(command)

    def _perform(self, command: do.NodeCommand) -> None:
        match command:
            case do.SendReport():
                self._tell_controller(NodeReported(report=command.report))
            case _ if isinstance(command, do.RequestCommand):
                self.traffic.perform(command)
            case do.TickSoon() if not self._early_tick:
                self._early_tick = True
                self._clock.after(command.delay_s, self._tick_early)
            case orders.Inspect():
                self.inspect(command.model)
            case orders.Prefetch():
                self._prefetch(command.placement)
            case do.StartEngine():
                self._start(command.instance, command.placement)
            case do.ParkEngine():
                self._park(self.processes[command.instance], command.drops_weights)
            case do.WakeEngine():
                self._wake(self.processes[command.instance])
            case do.KillEngine() if process := self.processes.get(command.instance):
                self.kill(process, after_s=self._save(process) if command.save else 0.0)

    def inspect(self, model: str) -> None:
        if spec := self._env.catalogue.models.get(model):
            result, revision = self._env.inspections[model], revision_of(spec)
            event = ModelInspected(node=self.name, model=model, revision=revision, result=result)
            self._tell_controller(event)

    def span_of(self, process: Process) -> StateSpan:
        """The time that a process has spent in its present state."""
        tier = process.tier
        sizes = tier.claims if tier and process.state == "parked" else process.truth.ready_bytes
        return StateSpan(
            process.placement.model,
            process.instance,
            self.name,
            tuple([gpu.index or 0 for gpu in self.view.gpus if gpu.key in process.part.gpus]),
            process.state,
            process.since,
            self._clock.now,
            sum([size for key, size in sizes.items() if key != RAM]),
            process.held.get(RAM, 0),
        )

    def _close_span(self, process: Process) -> None:
        self._env.active_at = max(0.0, self._clock.now)
        if process.state:
            self._env.spans.append(self.span_of(process))

    def _pool(self, pool: Pool, key: str, cached_bytes: int = 0) -> Pool:
        if (free := self.free_bytes[key]) is not None:
            free += cached_bytes
        return pool if free == pool.free_bytes else replace(pool, free_bytes=free)

    def _tick_early(self) -> None:
        self._early_tick = False
        self.tick()

    def _later(self, delay_s: float, change: Callable[[Process], None], process: Process) -> None:
        self._clock.after(delay_s, self._if_alive, change, process)

    def _if_alive(self, change: Callable[[Process], None], process: Process) -> None:
        if not (process.dying or process.batch.frozen):
            change(process)

    def _enter(self, process: Process, state: str) -> None:
        self._close_span(process)
        process.state, process.since = state, self._clock.now

    def _prefetch(self, placement: Placement) -> None:
        """Read a model's files early. As in the runner, only into RAM that is not claimed."""
        assert self.machine
        part = next(part for part in placement.parts if part.node == self.name)
        room_bytes = self.machine.memory.room(self.machine.memory.sample.ram) or 0
        if (size_bytes := min(self._env.ground_truth(placement, part).file_bytes, room_bytes)) > 0:
            self._pages.read(placement.model, size_bytes)

    def _start(self, instance: str, placement: Placement) -> None:
        part = next(part for part in placement.parts if part.node == self.name)
        truth = self._env.ground_truth(placement, part)
        batch = Batch(
            self._clock,
            truth.pace,
            truth.decoders,
            [self._env.devices[p.node, k] for p in placement.parts for k in p.gpus or (RAM,)],
            prompt_cache_of(placement, truth),
            self.traffic,
            manages_pool=not DESCRIPTIONS[placement.launch.engine].shared_pool,
        )
        process = self.processes[instance] = Process(
            instance=instance, placement=placement, part=part, truth=truth, batch=batch
        )
        self._enter(process, "starting")
        self.hold(process, {})
        self._later(0.0, self._spawned, process)
        self._later(truth.start_s / 2, self._half_loaded, process)
        self._later(truth.start_s - truth.load_s, self._load, process)

    def _spawned(self, process: Process) -> None:
        launch, policy = process.placement.launch, self._env.catalogue.policy
        engine = DESCRIPTIONS[launch.engine]
        self.step(
            on.EngineSpawned(
                instance=process.instance,
                pid=self._env.next_number(),
                concurrency=launch.slots,
                shared_pool=engine.shared_pool,
                saves=engine.prompt_cache and policy.saved_conversations > 0,
                address=self.name,
            )
        )

    def _half_loaded(self, process: Process) -> None:
        if failure := self._env.traits[process.placement.model].load_failure:
            self.kill(process, failure)
        else:
            self.hold(process, {key: size // 2 for key, size in process.truth.ready_bytes.items()})

    def _load(self, process: Process) -> None:
        self._later(max(process.truth.load_s, self._read(process)), self._restore, process)

    def _read(self, process: Process) -> float:
        """Start reading a process's weights. Returns the seconds until they are in RAM."""
        size_bytes = process.truth.file_bytes
        return self._pages.read(process.placement.model, size_bytes) if size_bytes else 0.0

    def _restore(self, process: Process) -> None:
        tokens, seconds = self._saved.restore(process.placement.model)
        for cache_key, count in tokens.items():
            process.batch.cache.keep(cache_key, count)
        self._later(seconds, self._readied, process)

    def _save(self, process: Process) -> float:
        budget_bytes = self._env.catalogue.policy.saved_conversations
        tokens, model = process.batch.cache.in_slots(), process.placement.model
        return self._saved.save(model, tokens, process.truth.token_bytes, budget_bytes)

    def _park(self, process: Process, drops_weights: bool) -> None:
        pinned = process.tier is not None and not process.tier.drops_weights
        tier = process.tier = process.truth.tiers[drops_weights]
        self._enter(process, "parking")
        pin_s = 0.0 if pinned or drops_weights else process.truth.pin_s
        self._later(tier.park_s + pin_s, self._parked, process)

    def _wake(self, process: Process) -> None:
        tier = process.tier
        assert tier
        self._enter(process, "waking")
        read_s = self._read(process) if tier.drops_weights or not process.part.gpus else 0.0
        self._later(max(tier.wake_s, read_s), self._readied, process)

    def _readied(self, process: Process) -> None:
        sizes = dict(process.truth.ready_bytes)
        if process.part.gpus:  # The RAM that parked weights took is not given back.
            sizes[RAM] = max(sizes.get(RAM, 0), process.held.get(RAM, 0))
        else:
            self._pages.remove(process.placement.model)
        if self.hold(process, sizes):
            self._enter(process, "ready")
            self.step(on.EngineReadied(instance=process.instance, sample=self.sample()))

    def _parked(self, process: Process) -> None:
        assert process.tier
        if process.part.gpus:
            process.batch.cache.clear()
        if self.hold(process, process.tier.claims):
            self._unmap(process)
            self._enter(process, "parked")
            self.step(on.EngineParked(instance=process.instance, sample=self.sample()))

    def _unmap(self, process: Process) -> None:
        """A CPU engine's mapped weights remain in the page cache when it parks or exits."""
        if process.state in ("ready", "parking") and not process.part.gpus:
            self._pages.put(process.placement.model, process.truth.file_bytes)

    def _exit(self, process: Process, failure: Failure) -> None:
        if process.instance in self.processes:
            self._end(process)
            sample = self.sample()
            self.step(on.EngineExited(instance=process.instance, failure=failure, sample=sample))

    def _end(self, process: Process) -> None:
        process.dying = True
        process.batch.clear()
        self._close_span(process)
        del self.processes[process.instance]
        self.take(RAM, -process.held.get(RAM, 0))
        self._unmap(process)
        for key in process.part.gpus:
            if key in process.held:
                self._clock.after(self.release_s, self.take, key, -process.held[key])
