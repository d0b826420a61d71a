"""The shell of one node's machine, with imagined engines and the memory that they truly hold."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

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
from placement.simulator.cluster.compute import Batch, Device
from placement.simulator.cluster.engine import Process, prompt_cache_of
from placement.simulator.cluster.storage import DISK_BYTES_S, PageCache, SavedConversations
from placement.simulator.cluster.traffic import SimulatedTraffic

if TYPE_CHECKING:
    from placement.simulator.cluster.world import World

EXIT_S = 0.01
RELEASE_S = 0.05
"""How long the driver keeps a dead process's memory."""
KILLED = Failure(cause=Cause.CRASHED, message="it was killed")
OUT_OF_MEMORY = Failure(cause=Cause.OUT_OF_MEMORY, message="it ran out of memory")


class SimulatedNode:
    def __init__(self, world: "World", view: NodeView) -> None:
        self.view = view
        self.name = view.name
        self.free_bytes = {pool.key: pool.free_bytes for pool in (view.ram, *view.gpus)}
        """Truly free, by pool key."""
        self.processes: dict[str, Process] = {}
        self.traffic = SimulatedTraffic(world, self)
        self.jobs = self.traffic.jobs
        self.devices: dict[str, Device] = {key: {} for key in self.free_bytes}
        self.node: Node | None = None
        """None while it is down."""
        self.release_s = RELEASE_S
        self._world = world
        self._clock = world.clock
        disk_bytes_s = view.disk_bytes_s or DISK_BYTES_S
        self._pages = PageCache(world.clock, disk_bytes_s, lambda: self.free_bytes[RAM] or 0)
        self._sample: Sample | None = None
        self._early_tick = False
        self.boot()

    def boot(self) -> None:
        world = self._world
        policy = world.catalogue.policy
        self._saved = SavedConversations(self._pages)
        self.node = Node(self.name, world.next_number(), self.view.engines, policy, self.sample())

    def crash(self) -> None:
        self.node = None
        for process in list(self.processes.values()):
            self._end(process)
        for job in [self.jobs.pop(number) for number in list(self.jobs)]:
            self._world.gateway.broke(job.request, job.instance, "engine_failed", "node lost")

    def sample(self) -> Sample:
        if self._sample is None:
            view, attributes = self.view, self._world.faults.attributes_gpu_memory
            held = {
                id: process.held if attributes else {RAM: process.held.get(RAM, 0)}
                for id, process in self.processes.items()
            }
            # As on a real machine, mapped weights look free, and are not seen to be anyone's.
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
        """Memory comes to be used, or with a negative size comes back."""
        if (free := self.free_bytes[key]) is not None:
            self.free_bytes[key] = free - size_bytes
        if key == RAM and size_bytes > 0:
            self._pages.shrink()
        self._sample = None

    def hold(self, process: Process, sizes: Mapping[str, int]) -> bool:
        """Change what a process holds. It dies if the memory is not there."""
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
        self.traffic.watch()
        self.step(on.NodeTicked(sample=self.sample()))

    def obey(self, order: orders.Order) -> None:
        self.step(on.OrderReceived(order=order, sample=self.sample()))

    def step(self, event: on.NodeEvent) -> None:
        if self.node is None:
            return
        commands = self.node.step(self._clock.now, event)
        if self._world.witness:
            self._world.witness.node_stepped(self, event, commands)
        for command in commands:
            self._do(command)

    def _do(self, command: do.NodeCommand) -> None:
        match command:
            case do.SendReport():
                self._world.control.tell(NodeReported(report=command.report))
            case _ if isinstance(command, do.RequestCommand):
                self.traffic.obey(command)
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
        world = self._world
        if spec := world.catalogue.models.get(model):
            result, revision = world.inspections[model], revision_of(spec)
            told = ModelInspected(node=self.name, model=model, revision=revision, result=result)
            world.control.tell(told)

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
        self._world.record(process)
        process.state, process.since = state, self._clock.now

    def _prefetch(self, placement: Placement) -> None:
        """As in the runner, only into RAM that no instance has claimed."""
        assert self.node
        part = next(part for part in placement.parts if part.node == self.name)
        room_bytes = self.node.memory.room(self.node.memory.sample.ram) or 0
        if (size_bytes := min(self._world.nature(placement, part).file_bytes, room_bytes)) > 0:
            self._pages.read(placement.model, size_bytes)

    def _start(self, instance: str, placement: Placement) -> None:
        world = self._world
        part = next(part for part in placement.parts if part.node == self.name)
        nature = world.nature(placement, part)
        batch = Batch(
            self._clock,
            nature.speed,
            [world.hosts[p.node].devices[k] for p in placement.parts for k in p.gpus or (RAM,)],
            prompt_cache_of(placement, nature),
            self.traffic,
            manages_pool=not DESCRIPTIONS[placement.launch.engine].shared_pool,
        )
        process = self.processes[instance] = Process(
            instance=instance, placement=placement, part=part, nature=nature, batch=batch
        )
        self._enter(process, "starting")
        self.hold(process, {})
        self._later(0.0, self._spawned, process)
        self._later(nature.start_s / 2, self._half_loaded, process)
        self._later(nature.start_s - nature.load_s, self._load, process)

    def _spawned(self, process: Process) -> None:
        launch, policy = process.placement.launch, self._world.catalogue.policy
        engine = DESCRIPTIONS[launch.engine]
        self.step(
            on.EngineSpawned(
                instance=process.instance,
                pid=self._world.next_number(),
                concurrency=launch.slots,
                shared_pool=engine.shared_pool,
                saves=engine.prompt_cache and policy.saved_conversations > 0,
                address=self.name,
            )
        )

    def _half_loaded(self, process: Process) -> None:
        if failure := self._world.traits_of(process.placement.model).load_failure:
            self.kill(process, failure)
        else:
            self.hold(process, {key: size // 2 for key, size in process.nature.ready_bytes.items()})

    def _load(self, process: Process) -> None:
        self._later(max(process.nature.load_s, self._read(process)), self._restore, process)

    def _read(self, process: Process) -> float:
        """The seconds until its weights are in RAM."""
        size_bytes = process.nature.file_bytes
        return self._pages.read(process.placement.model, size_bytes) if size_bytes else 0.0

    def _restore(self, process: Process) -> None:
        tokens, seconds = self._saved.restore(process.placement.model)
        for topic, count in tokens.items():
            process.batch.cache.keep(topic, count)
        self._later(seconds, self._readied, process)

    def _save(self, process: Process) -> float:
        budget_bytes = self._world.catalogue.policy.saved_conversations
        tokens, model = process.batch.cache.in_slots(), process.placement.model
        return self._saved.save(model, tokens, process.nature.token_bytes, budget_bytes)

    def _park(self, process: Process, drops_weights: bool) -> None:
        pinned = process.tier is not None and not process.tier.drops_weights
        tier = process.tier = process.nature.tiers[drops_weights]
        self._enter(process, "parking")
        pin_s = 0.0 if pinned or drops_weights else process.nature.pin_s
        self._later(tier.park_s + pin_s, self._parked, process)

    def _wake(self, process: Process) -> None:
        tier = process.tier
        assert tier
        self._enter(process, "waking")
        read_s = self._read(process) if tier.drops_weights or not process.part.gpus else 0.0
        self._later(max(tier.wake_s, read_s), self._readied, process)

    def _readied(self, process: Process) -> None:
        sizes = dict(process.nature.ready_bytes)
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
        """The weights that it computed from on a CPU stay in RAM, until that is wanted."""
        if process.state in ("ready", "parking") and not process.part.gpus:
            self._pages.put(process.placement.model, process.nature.file_bytes)

    def _exit(self, process: Process, failure: Failure) -> None:
        if process.instance in self.processes:
            self._end(process)
            sample = self.sample()
            self.step(on.EngineExited(instance=process.instance, failure=failure, sample=sample))

    def _end(self, process: Process) -> None:
        process.dying = True
        process.batch.clear()
        self._world.record(process)
        del self.processes[process.instance]
        self.take(RAM, -process.held.get(RAM, 0))
        self._unmap(process)
        for key in process.part.gpus:
            if key in process.held:
                self._clock.after(self.release_s, self.take, key, -process.held[key])
