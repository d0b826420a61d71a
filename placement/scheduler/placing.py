"""Finding room for a model: asking the planner on live figures, and ordering what it plans."""

from dataclasses import replace
from typing import Any

from fit import plan_fit
from fit.explain import as_json, describe
from fit.plan import Plan, Refusal
from fit.request import FitRequest
from placement import orders
from placement.reports import COMING, QUEUED, TO_PARK, Phase
from placement.scheduler.cluster import Cluster
from placement.scheduler.commands import Denial, SetAlarm
from placement.scheduler.model import Model

FRESH_S = 0.1
"""A report older than this is no basis for an eviction."""
REPROBE_S = 1.0
REINSPECT_S = 2.0
MOST_WATCHED_NODES = 8
FREE_ATTEMPTS = 3


def serve_waiters(cluster: Cluster, due: set[str]) -> None:
    """Try to place the models in `due`: higher priority first, then the longest wait."""
    held: set[str] = set()
    for model in sorted(cluster.waiting.values(), key=queue_rank):
        if model.name in due:
            model.awaited_nodes = frozenset()
            while model.waiters and _attempt(cluster, model, held):
                pass
        # Later models may pass a blocked one, until it has aged enough to hold its nodes.
        if model.waiters and cluster.now - queue_rank(model)[1] > cluster.policy.queue_timeout / 4:
            held |= model.awaited_nodes


def queue_rank(model: Model) -> tuple[int, float, str]:
    return -model.spec.priority, min(w.since for w in model.waiters.values()), model.name


def fit_request(cluster: Cluster, model: Model, **changes: Any) -> FitRequest | None:
    """None while no node has been able to read the model."""
    found = {n: i for n, i in sorted(model.inspections.items()) if not isinstance(i, str)}
    if not found:
        return None
    first = next(iter(found.values()))
    # One path can hold different models on different nodes.
    alike = {n: i for n, i in found.items() if i.shapes is first.shapes or i.shapes == first.shapes}
    return FitRequest(
        model=model.name,
        shapes=first.shapes,
        rules=model.spec.rules,
        requests_per_s=model.demand.per_s(cluster.now),
        nodes=frozenset(alike),
        on_disk=frozenset(node for node, inspection in alike.items() if inspection.on_disk),
        measured=cluster.measurements.of(first.fingerprint) | model.raised,
        **changes,
    )


def inspect(cluster: Cluster, model: Model) -> None:
    """Ask the nodes that have not read the model, or could not, to try now."""
    if cluster.now - model.inspected_at < REINSPECT_S:
        return
    model.inspected_at = cluster.now
    for node in cluster.nodes:
        if isinstance(model.inspections.get(node, ""), str):
            model.inspections.pop(node, None)
            cluster.order(node, orders.Inspect(model=model.name))


def carry_out(cluster: Cluster, model: Model, plan: Plan) -> None:
    """Order the plan; or, as nothing is evicted for a download, only the files that it lacks."""
    placement = plan.placement
    head, engine = placement.parts[0].node, placement.launch.engine
    inspection = model.inspections[head] if plan.wakes is None else ""
    if not isinstance(inspection, str) and engine not in inspection.on_disk:
        model.waiting_for = f"its files, which {head} is fetching"
        if cluster.now - model.inspected_at >= REINSPECT_S or not model.attempts:
            model.inspected_at, model.attempts = cluster.now, 1
            cluster.order(head, orders.Inspect(model=model.name, fetch_for=engine))
        return
    cluster.note(model.name, describe(plan))
    action: orders.Start | orders.Wake
    if plan.wakes is not None:
        action = orders.Wake(instance=plan.wakes)
    else:
        action = orders.Start(
            instance=f"{cluster.unique_number():x}",
            placement=placement,
            revision=model.revision,
            fingerprint="" if isinstance(inspection, str) else inspection.fingerprint,
            priority=model.spec.priority,
            pinned=model.floor > 0,
        )
    hosts = {part.node for part in placement.parts}
    for node in sorted(_nodes_of(cluster, plan)):
        victims = tuple(v for v in plan.victims if v.id in cluster.nodes[node].instances)
        evict = replace(action, victims=victims) if node in hosts else orders.Evict(victims=victims)
        cluster.order(node, evict)
    model.attempts += 1
    model.probed_at = None
    model.waiting_for = "its load"
    if model.attempts > FREE_ATTEMPTS:
        model.not_before = cluster.now + min(0.01 * model.attempts**2, 2.0)


def _attempt(cluster: Cluster, model: Model, held: set[str]) -> bool:
    """One try for the waiters that nothing on its way will suit. True if some were denied."""
    instances = model.instances()
    promised = [i for i in instances if i.phase is Phase.READY or i.phase in COMING]
    best = max((i.placement.launch.context for i in promised), default=-1)
    waiters = {id: waiter for id, waiter in model.waiters.items() if waiter.min_context > best}
    if not waiters:
        queued = any(instance.phase in QUEUED for instance in promised)
        model.waiting_for = "other models to finish and give way" if queued else "its load"
        return False
    if any(instance.phase in COMING or instance.phase in TO_PARK for instance in instances):
        model.waiting_for = "its instance to settle"
        return False
    if cluster.now < model.not_before:
        if model.denial:
            denial = replace(model.denial, retry_after_s=model.not_before - cluster.now)
            cluster.deny(model, waiters, denial)
        else:
            model.waiting_for = "a pause after a failed start"
            cluster.out.append(SetAlarm(at=model.not_before))
        return False

    context = max(waiter.min_context for waiter in waiters.values())
    may_evict = any(waiter.may_evict for waiter in waiters.values())
    request = fit_request(
        cluster,
        model,
        min_context=context,
        may_evict=may_evict,
        replaces=promised[0].id if promised else None,
        waiters=len(waiters),
    )
    unheard = not cluster.nodes or any(
        not ledger.adopted or node not in model.inspections
        for node, ledger in cluster.nodes.items()
    )
    if unheard:
        model.waiting_for = "a node to read its files" if cluster.nodes else "a node"
        model.awaited_nodes = frozenset(n for n, led in cluster.nodes.items() if not led.adopted)
        inspect(cluster, model)
    if request is None:
        if not unheard:
            model.problem = str(min(model.inspections.items(), key=lambda item: item[0])[1])
            cluster.deny(model, waiters, Denial(code="load_failed", message=model.problem))
        return False

    snapshot = cluster.snapshot()
    outcome = plan_fit(snapshot, request, cluster.policy.fit)
    if isinstance(outcome, Plan):
        nodes = _nodes_of(cluster, outcome)
        if nodes & held:
            model.waiting_for = "a model that has waited longer"
            model.awaited_nodes = frozenset(nodes)
        elif _fresh(cluster, model, nodes):
            carry_out(cluster, model, outcome)
        return False
    if outcome.transient and may_evict:
        _watch(cluster, model, outcome)
        return False
    if unheard or not _fresh(cluster, model, set(sorted(cluster.nodes)[:MOST_WATCHED_NODES])):
        return False
    model.problem = describe(outcome)
    model.raised.clear()
    cluster.note(model.name, model.problem)
    denial = Denial(
        code="does_not_fit",
        message=model.problem,
        details={"fit_failure": as_json(outcome, snapshot)},
        retry_after_s=None if outcome.kind == "never" else 5.0,
    )
    cluster.deny(model, [id for id, w in waiters.items() if w.min_context == context], denial)
    return True


def _nodes_of(cluster: Cluster, plan: Plan) -> set[str]:
    nodes = {part.node for part in plan.placement.parts}
    for victim in plan.victims:
        if model := cluster.models.get(victim.model):
            nodes.update(model.parts[victim.id])
    return nodes


def _fresh(cluster: Cluster, model: Model, nodes: set[str]) -> bool:
    """Whether these nodes' figures are live. If not, asks them for a new sample."""
    oldest = min(cluster.now - FRESH_S, model.probed_at or cluster.now)
    stale = sorted(node for node in nodes if cluster.nodes[node].reported_at < oldest)
    if stale:
        model.probed_at = model.probed_at or cluster.now
        model.waiting_for = "a memory snapshot"
        model.awaited_nodes = frozenset(stale)
    for node in stale:
        if not cluster.nodes[node].pending:
            cluster.order(node, orders.Probe())
    return not stale


def _watch(cluster: Cluster, model: Model, refusal: Refusal) -> None:
    """Try again as soon as one of the blockers goes idle, or its turn or lease ends."""
    blockers = (cluster.models[name] for name in refusal.blockers if name in cluster.models)
    nodes = {node for blocker in blockers for parts in blocker.parts.values() for node in parts}
    watched = sorted(nodes or cluster.nodes)[:MOST_WATCHED_NODES]
    model.awaited_nodes, model.probed_at = frozenset(watched), None
    model.waiting_for = f"{', '.join(refusal.blockers) or 'other models'} to give way"
    alarm = min(cluster.nodes[node].view_expires_at for node in watched)
    if alarm < float("inf"):
        cluster.out.append(SetAlarm(at=alarm))
    for node in watched:
        if cluster.now - cluster.nodes[node].probed_at > REPROBE_S:
            cluster.order(node, orders.Probe())
