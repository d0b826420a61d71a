"""Asking the planner, with each node judged by what was read and measured on nodes like it."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from fit.launch import Engine, Launch, Measured
from fit.plan import Plan, Refusal
from fit.request import FitRequest
from fit.snapshot import Snapshot
from placement.scheduler.eligibility import eligible
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import ModelState
from placement.scheduler.state import SchedulerState
from placement.storage.measurements import Setup


def setup_of(model: ModelState, files: str, ledger: Ledger, engine: Engine) -> Setup:
    return Setup(files, model.settings, ledger.report.engines[engine].build, ledger.hardware)


def plan_on(
    cluster: SchedulerState, model: ModelState, request: FitRequest, snapshot: Snapshot
) -> Plan | Refusal:
    """A model that is needed is refused on estimates alone, as only a start mends a bad figure."""
    if isinstance(allowed := eligible(cluster, model, snapshot), Refusal):
        return allowed
    snapshot = allowed
    plan, policy = cluster.tuning.plan, cluster.policy.fit
    variants = list(_variants(cluster, model, request, snapshot))
    outcomes = [plan(snapshot, variant, policy) for variant in variants]
    if not outcomes:
        return plan(snapshot, request, policy)
    best = min(outcomes, key=_rank)
    if isinstance(best, Plan) or best.transient:
        return best
    needed = bool(model.waiters) or not model.serving()
    could_wait = not request.may_evict and best.kind == "blocked"
    if variants == [request] or could_wait or not needed:
        return best
    return plan(snapshot, request, policy)


def _variants(
    cluster: SchedulerState, model: ModelState, request: FitRequest, snapshot: Snapshot
) -> Iterator[FitRequest]:
    """The request for each group of nodes that agree on the model's shapes and figures."""
    alike: dict[Hashable, list[str]] = {}
    for node in snapshot.nodes:
        if reading := model.files.reading_on(node.name):
            alike.setdefault((id(reading), cluster.nodes[node.name].kind), []).append(node.name)
    groups: list[tuple[FitRequest, list[str]]] = []
    for nodes in alike.values():
        reading = model.files.reading_on(nodes[0])
        assert reading
        measured = _measured(cluster, model, reading.fingerprint, cluster.nodes[nodes[0]])
        variant = replace(request, shapes=reading.shapes, measured=measured | model.raised)
        if group := next((group for group in groups if group[0] == variant), None):
            group[1].extend(nodes)
        else:
            groups.append((variant, nodes))
    for variant, nodes in groups:
        yield replace(variant, nodes=frozenset(nodes)) if groups[1:] else variant


def _measured(
    cluster: SchedulerState, model: ModelState, files: str, ledger: Ledger
) -> dict[Launch, Measured]:
    found = dict(cluster.measurements.of(Setup(files)))
    for engine in ledger.report.engines:
        found |= cluster.measurements.of(setup_of(model, files, ledger, engine))
    return found


def _rank(outcome: Plan | Refusal) -> tuple[int, float]:
    """As the planner ranks within one group: a short wait is better than a degraded shape."""
    if isinstance(outcome, Plan):
        return 2 if outcome.placement.degraded else 0, outcome.cost_s
    return 1 if outcome.transient else 3 if outcome.kind == "blocked" else 4, 0.0
