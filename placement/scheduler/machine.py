"""The scheduler's state machine: `step(now, event) -> commands`.

It stores nothing that it cannot learn again from the nodes, so a new one can take over at any step.
"""

from fit.launch import Measured
from placement import orders
from placement.catalogue import Catalogue
from placement.measurements import Measurements
from placement.reports import NodeReport
from placement.scheduler import commands as do
from placement.scheduler import events as on
from placement.scheduler import upkeep
from placement.scheduler.cluster import Cluster
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import Model, Waiter, revision_of
from placement.scheduler.placing import inspect, serve_waiters
from placement.scheduler.setbacks import take_ending

TICK_S = 1.0
SILENT_TICKS = 6
"""A node that sends no report for this many ticks is taken for lost."""
RESEND_S = 0.5
UNMEASURED = Measured()


class Scheduler:
    def __init__(
        self,
        catalogue: Catalogue,
        epoch: int,
        measurements: Measurements | None = None,
        plan_from: float = 0.0,
    ) -> None:
        """`epoch` must exceed every number that an earlier scheduler used, as a clock in ns does.

        One that takes over plans nothing before `plan_from`, by when the nodes have reported.
        """
        self.cluster = Cluster(catalogue.policy, measurements or Measurements(), epoch)
        self._plan_from = plan_from
        self._adopt(catalogue)

    def step(self, now: float, event: on.SchedulerEvent) -> list[do.SchedulerCommand]:
        cluster = self.cluster
        cluster.now, cluster.out = now, []
        due = self._take(event)
        if now >= self._plan_from and (due := due & cluster.waiting.keys()):
            for name in sorted(due):
                cluster.grant(cluster.models[name])
            serve_waiters(cluster, due)
        return cluster.out

    def _take(self, event: on.SchedulerEvent) -> set[str]:
        """Enter an event in the books. Returns the models whose waiters it may help."""
        cluster = self.cluster
        match event:
            case on.NodeReported():
                return self._take_report(event.report)
            case on.WaiterArrived():
                return self._take_waiter(event)
            case on.WaiterLeft():
                if model := cluster.models.get(event.model):
                    cluster.forget(model, event.waiter)
                return set()
            case on.ModelInspected():
                return self._take_inspection(event)
            case on.UnloadAsked():
                if model := cluster.models.get(event.model):
                    for instance in model.instances():
                        cluster.stop(instance, "it was unloaded")
            case on.CatalogueChanged():
                self._adopt(event.catalogue)
                upkeep.remove_strays(cluster)
            case on.NodeLeft():
                self._drop_node(event.node)
            case on.Ticked():
                self._tick()
        return set(cluster.waiting)

    def _take_report(self, report: NodeReport) -> set[str]:
        cluster = self.cluster
        ledger = cluster.nodes.get(report.node)
        if ledger and (report.boot, report.number) <= (ledger.report.boot, ledger.report.number):
            return set()
        if ledger is None or report.boot != ledger.report.boot:
            self._drop_node(report.node)
            ledger = Ledger(report, cluster.unique_number(), cluster.now)
            cluster.nodes[report.node] = ledger
            cluster.order(report.node, orders.Probe())
        before, earlier, doubted = ledger.instances, ledger.report, len(ledger.doubted)
        was_adopted = ledger.adopted
        ledger.update(report, cluster.now)
        for instance in report.instances:
            last = before.get(instance.id)
            if instance.measured != (last.measured if last else UNMEASURED):
                launch = instance.placement.launch
                cluster.measurements.learn(instance.fingerprint, launch, instance.measured)
            arrived = instance.arrived - last.arrived if last else 0
            if arrived and (model := cluster.models.get(instance.placement.model)):
                model.demand.add(cluster.now, arrived)
        due = {model.name for model in cluster.index(report.node, before, ledger.instances)}
        if report.endings != earlier.endings:
            handled = {ending.instance for ending in earlier.endings}
            for ending in report.endings:
                last, model = before.get(ending.instance), cluster.models.get(ending.model)
                if last and model and ending.instance not in handled:
                    take_ending(cluster, model, ending, last)
        if len(ledger.doubted) < doubted or ledger.adopted != was_adopted:
            return set(cluster.waiting)
        return due | {m.name for m in cluster.waiting.values() if report.node in m.awaited_nodes}

    def _take_waiter(self, event: on.WaiterArrived) -> set[str]:
        cluster = self.cluster
        model = cluster.models.get(event.model)
        if model is None:
            cluster.out.append(do.Deny(waiter=event.waiter, denial=_removed(event.model)))
            return set()
        if event.waiter in model.waiters:
            return set()
        if cluster.waiter_count >= cluster.policy.max_queue:
            message = f"{cluster.waiter_count} requests already wait for a placement."
            denial = do.Denial(code="queue_full", message=message, retry_after_s=1.0)
            cluster.out.append(do.Deny(waiter=event.waiter, denial=denial))
            return set()
        for route in model.routes:
            ledger = cluster.nodes[route.node]
            if route.instance == event.missed and event.missed not in ledger.doubted:
                cluster.order(route.node, orders.Probe())
                ledger.doubted[route.instance] = ledger.orders_given
        blocked = bool(model.awaited_nodes) and event.may_evict and not model.routes
        if not model.waiters and any(isinstance(i, str) for i in model.inspections.values()):
            inspect(cluster, model)
        model.waiters[event.waiter] = Waiter(
            since=cluster.now - event.waited_s,
            min_context=event.min_context,
            may_evict=event.may_evict,
            will_call=event.will_call,
        )
        cluster.waiter_count += 1
        cluster.waiting[model.name] = model
        cluster.grant(model)
        return set() if blocked else {model.name}

    def _take_inspection(self, event: on.ModelInspected) -> set[str]:
        cluster = self.cluster
        model = cluster.models.get(event.model)
        if model is None or model.revision != event.revision or event.node not in cluster.nodes:
            return set()
        model.inspections[event.node] = event.result
        readable = any(not isinstance(result, str) for result in model.inspections.values())
        if isinstance(event.result, str) and not readable:
            model.problem = event.result
        elif not model.failures:
            model.problem = None
        if readable and cluster.now >= self._plan_from:
            upkeep.keep_floor(cluster, model)
        return {model.name}

    def _tick(self) -> None:
        cluster = self.cluster
        for ledger in list(cluster.nodes.values()):
            ledger.silent_ticks += 1
            if ledger.silent_ticks > SILENT_TICKS:
                self._drop_node(ledger.name)
            elif ledger.pending and cluster.now - ledger.ordered_at > RESEND_S:
                cluster.out += [do.SendOrder(node=ledger.name, order=o) for o in ledger.pending]
        upkeep.expire_waiters(cluster)
        if cluster.now < self._plan_from:
            return
        upkeep.remove_strays(cluster)
        for model in cluster.models.values():
            if model.parts or model.floor:
                upkeep.tend(cluster, model)

    def _drop_node(self, node: str) -> None:
        cluster = self.cluster
        if (ledger := cluster.nodes.pop(node, None)) is None:
            return
        for model in cluster.index(node, ledger.instances, {}):
            cluster.note(model.name, f"{model.name} was on {node}, which is lost.")
        for model in cluster.models.values():
            model.inspections.pop(node, None)

    def _adopt(self, catalogue: Catalogue) -> None:
        """Take a catalogue, leaving alone the models whose engines would be started alike."""
        cluster = self.cluster
        cluster.policy = catalogue.policy
        for name in sorted(cluster.models.keys() - catalogue.models.keys()):
            gone = cluster.models.pop(name)
            cluster.deny(gone, gone.waiters, _removed(name))
            cluster.out.append(do.PublishRoutes(model=name, routes=()))
        for name, spec in catalogue.models.items():
            revision = revision_of(spec)
            old = cluster.models.get(name)
            if old and old.revision == revision:
                old.spec = spec
                continue
            model = cluster.models[name] = Model(name=name, spec=spec, revision=revision)
            if old:
                model.waiters, model.demand, model.routes = old.waiters, old.demand, old.routes
                cluster.publish(model)
            if model.waiters:
                cluster.waiting[name] = model
        for ledger in cluster.nodes.values():
            ledger.touch()
            cluster.index(ledger.name, {}, ledger.instances)


def _removed(model: str) -> do.Denial:
    return do.Denial(code="model_not_found", message=f"{model} is no longer in the catalogue.")
