"""The simulated controller: the shell that runs the real scheduler and performs its commands."""

from collections.abc import Callable, Mapping
from itertools import islice

from placement.scheduler import commands as do
from placement.scheduler import events as on
from placement.scheduler.inspection import SURVEYED_MODELS, SURVEYED_NODES
from placement.scheduler.machine import Scheduler
from placement.scheduler.model import Demand
from placement.simulator.cluster.environment import Environment
from placement.simulator.cluster.gateway import SimulatedGateway
from placement.simulator.cluster.node import SimulatedNode
from placement.simulator.setting import Setting
from placement.storage.measurements import Measurements

TAKEOVER_S = 2.0
EPOCH_SPAN = 2**32


class SimulatedController:
    def __init__(
        self,
        env: Environment,
        setting: Setting,
        nodes: Mapping[str, SimulatedNode],
        gateway: SimulatedGateway,
    ) -> None:
        self.measurements = Measurements()
        """Survives a crash, as the real controller's file does."""
        self.scheduler: Scheduler | None = None
        """None while the controller is down."""
        self.on_step: Callable[..., None] | None = None
        """For tests: called with the scheduler, each event and its commands, before they run."""
        self._env, self._setting, self._nodes, self._gateway = env, setting, nodes, gateway

    def start(self, takeover_s: float = TAKEOVER_S) -> None:
        env = self._env
        self.scheduler = Scheduler(
            env.catalogue,
            epoch=env.next_number() * EPOCH_SPAN,
            measurements=self.measurements,
            plan_from=env.clock.now + takeover_s,
            can_grow=self._setting.can_grow,
            tuning=self._setting.tuning,
        )
        for node in self._nodes.values():
            node.tick()
        # A real runner inspects the first models at its start. A few nodes' answers are enough.
        for node in islice(self._nodes.values(), SURVEYED_NODES):
            for model in islice(env.catalogue.models, SURVEYED_MODELS):
                node.inspect(model)
        self._gateway.ask_again()

    def restore_demand(self) -> None:
        for name, model in self.scheduler.cluster.models.items() if self.scheduler else ():
            model.demand = Demand(self._setting.demand.get(name, 0.0), self._env.clock.now)

    def crash(self) -> None:
        self.scheduler = None

    def step(self, event: on.SchedulerEvent) -> None:
        if self.scheduler is None:
            return
        env = self._env
        commands = self.scheduler.step(env.clock.now, event)
        if self.on_step:
            self.on_step(self.scheduler, event, commands)
        for command in commands:
            match command:
                case do.SendOrder():
                    env.send(self._nodes[command.node].receive_order, command.order)
                case do.Grant() | do.Deny() | do.PublishRoutes():
                    env.send(self._gateway.deliver, command)
                case do.SetAlarm():
                    env.clock.at(command.at, self.step, on.AlarmRang())
                case do.Decision():
                    env.decisions.append(command)
