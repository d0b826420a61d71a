"""The shell of the scheduler's machine."""

from collections.abc import Mapping
from itertools import islice
from typing import TYPE_CHECKING

from placement.scheduler import commands as do
from placement.scheduler import events as on
from placement.scheduler.inspection import SURVEYED_MODELS, SURVEYED_NODES
from placement.scheduler.machine import Scheduler
from placement.scheduler.model import Demand
from placement.scheduler.tuning import Tuning
from placement.storage.measurements import Measurements

if TYPE_CHECKING:
    from placement.simulator.cluster.world import World

TAKEOVER_S = 2.0
EPOCH_SPAN = 2**32


class SimulatedController:
    def __init__(self, world: "World", tuning: Tuning, can_grow: bool) -> None:
        self.measurements = Measurements()
        """Outlives a crash, as its file does."""
        self.scheduler: Scheduler | None = None
        """None while it is down."""
        self._world = world
        self._tuning = tuning
        self._can_grow = can_grow

    def start(self, takeover_s: float = TAKEOVER_S) -> None:
        world = self._world
        self.scheduler = Scheduler(
            world.catalogue,
            epoch=world.next_number() * EPOCH_SPAN,
            measurements=self.measurements,
            plan_from=world.clock.now + takeover_s,
            can_grow=self._can_grow,
            tuning=self._tuning,
        )
        for host in world.hosts.values():
            host.tick()
        # A runner reads the first models unasked. A few nodes' answers are enough to plan with.
        for host in islice(world.hosts.values(), SURVEYED_NODES):
            for model in islice(world.catalogue.models, SURVEYED_MODELS):
                host.inspect(model)
        world.gateway.ask_again()

    def recall(self, demand: Mapping[str, float]) -> None:
        for name, model in self.scheduler.cluster.models.items() if self.scheduler else ():
            model.demand = Demand(demand.get(name, 0.0), self._world.clock.now)

    def crash(self) -> None:
        self.scheduler = None

    def tell(self, event: on.SchedulerEvent) -> None:
        self._world.network.send(self.step, event)

    def step(self, event: on.SchedulerEvent) -> None:
        if self.scheduler is None:
            return
        world = self._world
        commands = self.scheduler.step(world.clock.now, event)
        if world.witness:
            world.witness.scheduler_stepped(self.scheduler, event, commands)
        for command in commands:
            match command:
                case do.SendOrder():
                    world.network.send(world.hosts[command.node].obey, command.order)
                case do.Grant() | do.Deny() | do.PublishRoutes():
                    world.network.send(world.gateway.deliver, command)
                case do.SetAlarm():
                    world.clock.at(command.at, self.step, on.AlarmRang())
                case do.Decision():
                    world.decisions.append(command)
