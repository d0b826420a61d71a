"""The scheduler's state machine: `step(now, event) -> commands`.

It stores nothing that it cannot learn again from the nodes, so a new one can take over at any step.
"""

from math import inf

from placement.config.catalogue import Catalogue
from placement.protocol import orders
from placement.protocol.reports import InstanceReport, NodeReport
from placement.scheduler import commands as do
from placement.scheduler import events as on
from placement.scheduler import fleet, reconcile
from placement.scheduler.backoff import handle_ending
from placement.scheduler.inspection import retry_barred_nodes, survey
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import ModelState, Wait, Waiter, revision_of
from placement.scheduler.plan_orders import align_parts
from placement.scheduler.plan_search import setup_of
from placement.scheduler.preload import load_ahead, note_request, start_ahead
from placement.scheduler.state import SchedulerState
from placement.scheduler.tuning import Tuning
from placement.scheduler.wait_queue import pressure, serve_waiters
from placement.storage.measurements import UNMEASURED, Measurements

TICK_S = 1.0
SILENT_TICKS = 6
"""A node that sends no report for this many ticks is treated as lost."""
RESEND_S = 0.5


class Scheduler:
    def __init__(
        self,
        catalogue: Catalogue,
        epoch: int,
        measurements: Measurements | None = None,
        plan_from: float = 0.0,
        can_grow: bool = False,
        tuning: Tuning | None = None,
    ) -> None:
        """`epoch` must exceed every number that an earlier scheduler used; a clock in ns will do.

        A scheduler that takes over plans nothing before `plan_from`, so the nodes can report first.
        With `can_grow`, requests that lack room wait for a new node instead of being refused.
        """
        measurements = measurements or Measurements()
        self.cluster = SchedulerState(
            catalogue.policy, measurements, epoch, tuning or Tuning(), can_grow
        )
        self.plan_from = plan_from
        self._alarm_at = -inf
        self._departed: dict[str, tuple[int, int]] = {}
        """Each dropped node's last (boot, report number), so a late copy cannot bring it back."""
        self._unchecked: set[str] = set()
        """The nodes that may hold instances which the catalogue does not describe."""
        self._adopt(catalogue)

    def step(self, now: float, event: on.SchedulerEvent) -> list[do.SchedulerCommand]:
        cluster = self.cluster
        cluster.now, cluster.out = now, []
        cluster.measurements.advance(now)
        due = self._take(event) & cluster.waiting.keys()
        for name in sorted(due):
            cluster.grant(cluster.models[name])
        if now >= self.plan_from and (due or isinstance(event, on.Ticked | on.AlarmRang)):
            serve_waiters(cluster, due)
            self._set_alarm()
        return cluster.out

    def _set_alarm(self) -> None:
        now = self.cluster.now
        at = min((model.wait.until for model in self.cluster.waiting.values()), default=inf)
        if now < at < now + TICK_S and not now < self._alarm_at <= at:
            self._alarm_at = at
            self.cluster.out.append(do.SetAlarm(at=at))

    def _take(self, event: on.SchedulerEvent) -> set[str]:
        """Apply an event to the state. Returns the models whose waiters it may help."""
        cluster = self.cluster
        match event:
            case on.NodeReported():
                return self._take_report(event.report)
            case on.WaiterArrived():
                return self._take_waiter(event)
            case on.Ticked() | on.AlarmRang():
                if isinstance(event, on.Ticked):
                    self._tick()
                else:
                    self._alarm_at = -inf
                return {name for name, m in cluster.waiting.items() if self._should_retry(m)}
            case on.WaiterLeft():
                if model := cluster.models.get(event.model):
                    cluster.forget(model, event.waiter)
                return set()
            case on.ModelInspected():
                return self._take_inspection(event)
            case on.InspectionAsked():
                if model := cluster.models.get(event.model):
                    retry_barred_nodes(cluster, model)
                    survey(cluster, model)
                return set()
            case on.KeepAliveAsked():
                if model := cluster.models.get(event.model):
                    model.keep_alive = dict.fromkeys(model.parts, (event.seconds, cluster.now))
                return set()
            case on.UnloadAsked():
                cluster.evicted.pop(event.model, None)
                if model := cluster.models.get(event.model):
                    model.ahead_at = inf
                    going = [i for i in model.instances() if event.instance in (None, i.id)]
                    if event.instance is None or (going and going == model.instances()):
                        cluster.deny(model, model.waiters.by_id, _unloaded(model.name))
                    for instance in going:
                        cluster.stop(instance, "it was unloaded")
            case on.CatalogueChanged():
                self._adopt(event.catalogue)
                reconcile.remove_strays(cluster, cluster.nodes.values())
            case on.NodeDescribed():
                cluster.descriptions[event.node] = event
            case on.FleetChanged():
                cluster.drains = event.drains
                restarting = on.Drain.RESTART in event.drains.values()
                cluster.node_awaited = event.node_awaited or restarting
            case on.NodeLeft():
                self._drop_node(event.node)
        return set(cluster.waiting)

    def _should_retry(self, model: ModelState) -> bool:
        """Whether the model's wait has reached its deadline or its pressure threshold."""
        wait, cluster = model.wait, self.cluster
        if wait.until <= cluster.now:
            return True
        return wait.pressure < inf and pressure(cluster, model) >= wait.pressure

    def _take_report(self, report: NodeReport) -> set[str]:
        cluster, node = self.cluster, report.node
        ledger = cluster.nodes.get(node)
        latest = (ledger.report.boot, ledger.report.number) if ledger else self._departed.get(node)
        if latest and (report.boot, report.number) <= latest:
            return set()
        if ledger is None or report.boot != ledger.report.boot:
            ledger = self._add_node(report)
        before, earlier, doubted = ledger.instances, ledger.report, len(ledger.doubted)
        changes = ledger.update(report, cluster.now)
        if len(report.gpus) != len(earlier.gpus):  # Ray has granted it another GPU.
            del cluster.kinds[ledger.kind][node]
            ledger.classify()
            cluster.update_room(ledger)
        for instance in report.instances:
            self._learn(node, instance, before.get(instance.id))
        affected = cluster.index(node, before, ledger.instances)
        if affected:
            cluster.update_room(ledger)
        if report.endings != earlier.endings:
            handled = {ending.instance for ending in earlier.endings}
            for ending in report.endings:
                last, model = before.get(ending.instance), cluster.models.get(ending.model)
                if last and model and ending.instance not in handled:
                    handle_ending(cluster, model, ending, last)
                    model.files.forget([node])  # Read them again: they may have changed.
        self._align(affected)
        if ledger.adopted and node in cluster.unadopted:
            cluster.unadopted.remove(node)
            return set(cluster.waiting)
        due = {model.name for model in affected}
        if len(ledger.doubted) < doubted:
            due.update(instance.placement.model for instance in report.instances)
        for name, model in cluster.waiting.items():
            if node in (wait := model.wait).nodes:
                pools = changes.settled | changes.eased if wait.watching else changes.settled
                if wait.probed_at is not None or (pools & wait.gpus if wait.gpus else pools):
                    due.add(name)
        return due

    def _learn(self, node: str, instance: InstanceReport, last: InstanceReport | None) -> None:
        """Take new measurements and traffic counts from an instance's report."""
        cluster, placement = self.cluster, instance.placement
        model = cluster.models.get(placement.model)
        if model is None or model.revision != instance.revision:
            self._unchecked.add(node)
            return
        launch, measured = placement.launch, instance.measured
        known = last.measured if last else UNMEASURED
        if measured is not known and measured != known and placement.parts[0].node == node:
            setup = setup_of(model, instance.fingerprint, cluster.nodes[node], launch.engine)
            cluster.measurements.learn(setup, launch, measured, known, instance.bloated)
        if last:
            model.service_s = instance.service_s or model.service_s
            if instance.arrived > last.arrived:
                model.demand.arrived(cluster.now, instance.arrived - last.arrived)

    def _take_waiter(self, event: on.WaiterArrived) -> set[str]:
        cluster = self.cluster
        model = cluster.models.get(event.model)
        if model is None:
            cluster.out.append(do.Deny(waiter=event.waiter, denial=_removed(event.model)))
            return set()
        if event.waiter in model.waiters.by_id:
            return set()
        if cluster.waiter_count >= cluster.policy.max_queue:
            message = f"{cluster.waiter_count} requests already wait for a placement."
            denial = do.Denial(code="queue_full", message=message, retry_after_s=1.0)
            if (dropped := cluster.waiter_to_drop(event.key)) is None:
                cluster.out.append(do.Deny(waiter=event.waiter, denial=denial))
                return set()
            cluster.deny(dropped[0], [dropped[1]], denial)
        for route in model.routes:
            ledger = cluster.nodes[route.node]
            if route.instance == event.missed and event.missed not in ledger.doubted:
                cluster.order(route.node, orders.Probe())
                ledger.doubted[route.instance] = ledger.orders_given
        if not model.waiters:
            retry_barred_nodes(cluster, model)
        waiter = Waiter(
            since=cluster.now - event.waited_s,
            min_context=event.min_context,
            may_evict=event.may_evict,
            will_call=event.will_call,
            key=event.key,
        )
        model.waiters.add(event.waiter, waiter)
        model.demand.add(cluster.now, int(event.will_call))
        note_request(cluster, model)
        cluster.waiter_count += 1
        cluster.waiting[model.name] = model
        # An ordinary waiter cannot change the plan of a model that is already blocked.
        usual = event.may_evict and not event.min_context and not model.routes
        return set() if usual and not self._should_retry(model) else {model.name}

    def _take_inspection(self, event: on.ModelInspected) -> set[str]:
        cluster = self.cluster
        model = cluster.models.get(event.model)
        if model is None or model.revision != event.revision or event.node not in cluster.nodes:
            return set()
        cluster.nodes[event.node].inspected.add(model.name)
        model.files.take(event.node, event.result, cluster.now)
        if model.files.reading and cluster.now >= self.plan_from:
            reconcile.keep_floor(cluster, model)
        return {model.name}

    def _tick(self) -> None:
        cluster = self.cluster
        for ledger in list(cluster.nodes.values()):
            ledger.silent_ticks += 1
            if ledger.silent_ticks > SILENT_TICKS:
                self._drop_node(ledger.name)
            elif ledger.pending and cluster.now - ledger.ordered_at > RESEND_S:
                cluster.out += [do.SendOrder(node=ledger.name, order=o) for o in ledger.pending]
        reconcile.expire_waiters(cluster)
        if cluster.now < self.plan_from:
            return
        watched = {n for m in cluster.waiting.values() if m.wait.watching for n in m.wait.nodes}
        for node in sorted(watched & cluster.nodes.keys()):
            cluster.watch(node)
        unchecked, self._unchecked = sorted(self._unchecked & cluster.nodes.keys()), set()
        reconcile.remove_strays(cluster, [cluster.nodes[node] for node in unchecked])
        moving = fleet.move_models(cluster)
        for model in filter(reconcile.needs_reconciling, cluster.models.values()):
            if model.name not in moving:
                reconcile.reconcile_model(cluster, model)
        if cluster.tuning.loads_ahead:
            if not cluster.waiting:
                load_ahead(cluster)
            start_ahead(cluster)
        if cluster.can_grow:
            fleet.review_nodes(cluster)

    def _align(self, models: list[ModelState]) -> None:
        # Before `plan_from`, a missing part may only be on a node that has not reported yet.
        if self.cluster.now >= self.plan_from:
            for model in models:
                align_parts(self.cluster, model)

    def _add_node(self, report: NodeReport) -> Ledger:
        cluster = self.cluster
        self._drop_node(report.node)
        ledger = cluster.nodes[report.node] = Ledger(report, cluster.unique_number(), cluster.now)
        cluster.unadopted.add(report.node)
        cluster.update_room(ledger)
        cluster.order(report.node, orders.Probe())
        return ledger

    def _drop_node(self, node: str) -> None:
        cluster = self.cluster
        if (ledger := cluster.nodes.pop(node, None)) is None:
            return
        self._departed[node] = ledger.report.boot, ledger.report.number
        cluster.unadopted.discard(node)
        del cluster.kinds[ledger.kind][node]
        lost = cluster.index(node, ledger.instances, {})
        for model in lost:
            cluster.note(model.name, f"{model.name} was on {node}, which is lost.")
        cluster.out.append(do.ForgetNode(node=node))
        for name in ledger.inspected & cluster.models.keys():
            cluster.models[name].files.forget([node])
        self._align(lost)
        for model in cluster.waiting.values():
            model.wait = Wait(reason=model.wait.reason)

    def _adopt(self, catalogue: Catalogue) -> None:
        """Switch to a catalogue. A model keeps its state unless its revision has changed."""
        cluster = self.cluster
        cluster.policy = catalogue.policy
        for name in sorted(cluster.models.keys() - catalogue.models.keys()):
            gone = cluster.models.pop(name)
            cluster.evicted.pop(name, None)
            cluster.deny(gone, gone.waiters.by_id, _removed(name))
            cluster.out.append(do.PublishRoutes(model=name, routes=()))
        for name, spec in catalogue.models.items():
            revision = revision_of(spec)
            old = cluster.models.get(name)
            if old and old.revision == revision:
                old.spec = spec
                continue
            model = cluster.models[name] = ModelState(name=name, spec=spec, revision=revision)
            if old:
                cluster.evicted.pop(name, None)
                model.waiters, model.demand, model.routes = old.waiters, old.demand, old.routes
                cluster.publish(model)
            if model.waiters:
                cluster.waiting[name] = model
        for ledger in cluster.nodes.values():
            ledger.invalidate_view()
            cluster.index(ledger.name, {}, ledger.instances)


def _unloaded(model: str) -> do.Denial:
    """Uses a code that clients do not retry, since a retry would load the model again."""
    message = f"{model} was unloaded while this request waited for it."
    return do.Denial(code="load_failed", message=message)


def _removed(model: str) -> do.Denial:
    return do.Denial(code="model_not_found", message=f"{model} is no longer in the catalogue.")
