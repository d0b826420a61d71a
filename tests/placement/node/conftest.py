"""A node machine on one GPU, driven by hand."""

import pytest

from fit.plan import Victim
from placement.config.catalogue import Policy
from placement.node import commands as do
from placement.node import events as on
from placement.node.machine import Node
from placement.probes import Sample
from placement.protocol import orders
from placement.protocol.failures import Cause, Failure
from tests.support.machines import ENGINES, gib, gpu, placement, ram


class Rig:
    """A node with one 24 GiB card and no headroom. Steps return every command but reports."""

    def __init__(self):
        self.now = 0.0
        self.held = {}
        """GiB on the card, by instance."""
        self.foreign = 0
        self.attributes = True
        self.orders = 0
        self.report = None
        self.prefetched = []
        policy = Policy(gpu_headroom=0, ram_headroom=0, drain_timeout=100, max_queue=3)
        self.node = Node("n", 1, ENGINES, policy, self.sample())

    def sample(self):
        held = {id: gib(gpu=size) for id, size in self.held.items() if self.attributes}
        free = None if self.foreign is None else 24 - self.foreign - sum(self.held.values())
        return Sample(ram=ram(), gpus=(gpu(free),), seen=held, held=held)

    def step(self, event):
        commands = self.node.step(self.now, event)
        for command in commands:
            if isinstance(command, do.SendReport):
                self.report = command.report
        self.prefetched += [c.placement.model for c in commands if isinstance(c, orders.Prefetch)]
        quiet = do.SendReport | do.TickSoon | orders.Prefetch
        return [c for c in commands if not isinstance(c, quiet)]

    def tick(self, after_s=1.0):
        self.now += after_s
        return self.step(on.NodeTicked(sample=self.sample()))

    def order(self, action, objection=None, **numbers):
        self.orders += not numbers
        numbers = {"boot": 1, "epoch": 5, "number": self.orders} | numbers
        order = orders.Order(action=action, **numbers)
        return self.step(on.OrderReceived(order=order, sample=self.sample(), objection=objection))

    def start(self, id, size, stop=(), park=(), **keys):
        victims = tuple(Victim(id=v, model=v, park=v in park) for v in (*stop, *park))
        self.now += 0.001
        return self.order(
            orders.Start(instance=id, placement=placement(id, size, **keys), victims=victims)
        )

    def loaded(self, id, size, shared_pool=False):
        self.step(on.EngineSpawned(instance=id, pid=7, concurrency=2, shared_pool=shared_pool))
        self.held[id] = size
        return self.step(on.EngineReadied(instance=id, sample=self.sample()))

    def running(self, id, size, shared_pool=False, **keys):
        self.start(id, size, **keys)
        self.loaded(id, size, shared_pool)

    def exited(self, id, cause=Cause.CRASHED):
        self.held.pop(id, None)
        failure = Failure(cause=cause, message="it ended")
        return self.step(on.EngineExited(instance=id, failure=failure, sample=self.sample()))

    def arrive(self, id, request, **tokens):
        return self.step(on.RequestArrived(instance=id, request=request, **tokens))

    def end(self, id, request):
        return self.step(on.RequestEnded(instance=id, request=request))

    def phases(self):
        return {id: str(instance.phase) for id, instance in self.node.instances.items()}


@pytest.fixture
def rig():
    return Rig()
