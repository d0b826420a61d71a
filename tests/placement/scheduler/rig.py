"""A scheduler with CPU nodes that perform orders at once, and whose reports the test may alter."""

from dataclasses import replace

from fit.snapshot import RAM, Pool
from fit.units import GiB
from placement.config.catalogue import Catalogue
from placement.hardware.named_models import hypothetical_inspection
from placement.protocol import orders
from placement.protocol.reports import InstanceReport, NodeReport, Phase
from placement.scheduler import commands as do
from placement.scheduler import events as on
from placement.scheduler.machine import Scheduler
from placement.scheduler.model import revision_of
from placement.scheduler.status import status
from tests.support.hypothetical import small
from tests.support.machines import ENGINES, only


def lean(**keys):
    """About 6 GiB, always in the same launch."""
    return small(**{"repack": False, "prompt_cache": 0} | keys)


class Rig:
    def __init__(self, models, nodes=("n",), measurements=None, **report):
        self.catalogue = Catalogue.model_validate({"models": models})
        self.scheduler = Scheduler(self.catalogue, epoch=100, measurements=measurements)
        self.cluster = self.scheduler.cluster
        self.now = 0.0
        self.out = []
        self.reports = {}
        self.readings = {}
        """By node, changes to what it reads from the files."""
        self._waiters = 0
        for node in nodes:
            self.join(node, **report)

    def join(self, node, ram_gib=10, **changes):
        ram = Pool(key=RAM, total_bytes=ram_gib * GiB, free_bytes=ram_gib * GiB)
        self.reports[node] = NodeReport(
            node=node, boot=1, number=0, epoch=0, acknowledged=0, ram=ram, engines=ENGINES
        )
        self.report(node, **changes)
        self.read(node)

    def read(self, node):
        for name, spec in self.catalogue.models.items():
            found = replace(hypothetical_inspection(spec), fingerprint="f")
            result = replace(found, **self.readings.get(node, {}))
            revision = revision_of(spec)
            self.step(on.ModelInspected(node=node, model=name, revision=revision, result=result))

    def report(self, node="n", **changes):
        last = self.reports[node]
        self.reports[node] = replace(last, number=last.number + 1, **changes)
        self.step(on.NodeReported(report=self.reports[node]))

    def step(self, event):
        commands = self.scheduler.step(self.now, event)
        self.out += commands
        for sent in only(do.SendOrder, commands):
            self._perform(sent.node, sent.order)

    def _perform(self, node, order):
        action = order.action
        gone = {victim.id for victim in getattr(action, "victims", ())}
        instances = [i for i in self.reports[node].instances if i.id not in gone]
        if isinstance(action, orders.Start):
            instances.append(
                InstanceReport(
                    id=action.instance,
                    placement=action.placement,
                    phase=Phase.STARTING,
                    revision=action.revision,
                    fingerprint=action.fingerprint,
                    claims=action.placement.parts[0].claims,
                )
            )
        self.report(node, epoch=order.epoch, acknowledged=order.number, instances=tuple(instances))

    def ask(self, model, **keys):
        """The placement that it starts, or else the denial."""
        self.out, self._waiters = [], self._waiters + 1
        self.step(on.WaiterArrived(waiter=("g", self._waiters), model=model, **keys))
        if denied := only(do.Deny, self.out):
            return denied[0].denial
        actions = [sent.order.action for sent in only(do.SendOrder, self.out)]
        return only(orders.Start, actions)[0].placement

    def ready(self, node="n", **changes):
        changes = {"phase": Phase.READY, "arrived": 1} | changes
        instances = (replace(i, **changes) for i in self.reports[node].instances)
        self.report(node, instances=tuple(instances))

    def unload(self, model):
        self.step(on.UnloadAsked(model=model))

    def apply(self, models):
        self.catalogue = Catalogue.model_validate({"models": models})
        self.step(on.CatalogueChanged(catalogue=self.catalogue))
        for node in self.reports:
            self.read(node)

    def tick(self, after_s=1.0):
        self.now += after_s
        self.step(on.Ticked())
        for node in self.reports:
            self.report(node)

    def model(self, name):
        return next(m for m in status(self.cluster, self.now)["models"] if m["name"] == name)
