"""Serves the models that requests wait for, in rank order: each is placed, refused or left waiting.

This module also decides how models share room over time. A busy model is drained only when the
`pressure` of another model's waiters exceeds the `resistance` of its own expected requests.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import inf, sqrt

from fit.explain import as_json, describe
from fit.plan import Plan, Refusal
from fit.snapshot import RAM, Snapshot
from placement.protocol import orders
from placement.protocol.reports import COMING, QUEUED, TO_PARK, Phase
from placement.scheduler.commands import Denial
from placement.scheduler.events import WaiterId
from placement.scheduler.fleet import ask_for_node, new_node_helps
from placement.scheduler.inspection import REASK_S, survey
from placement.scheduler.model import ModelState, PoolId, Wait, Waiter
from placement.scheduler.plan_orders import (
    early_s,
    nodes_of,
    order_plan,
    pools_of,
    prefetch,
    victim_parts,
)
from placement.scheduler.plan_search import WHOLE_CLUSTER_NODES, find_plan, fit_request
from placement.scheduler.state import SchedulerState

FRESH_S = 0.1
"""A plan is ordered or refused only on node reports that are at most this old."""
RETRY_S = 5.0
"""The longest that a blocked model goes without a new plan."""
MOST_WATCHED_NODES = 8
GIVING_WAY = "other models to finish and give way"
LOADING = "its load"
AWAITED_NODE = "a node that is starting"
NEW_NODE = "a new node"
LEAST_S = 1e-3
OVERDUE_SHARE = 0.5
"""A model is overdue once a request has waited for it this share of `queue_timeout`."""
OVERDUE_WEIGHT = 2.0
MOST_PATIENT_VISITS = 8
FOLLOWERS = 6
"""Beyond its measured rate, a busy model is assumed to get this many requests in the time that one
takes. This lets it finish undisturbed when only a few requests wait for its room."""

Blocked = dict[Hashable, tuple[int, Wait]]
"""By what models compete for: the size of the smallest one blocked in this step, and its wait."""


def serve_waiters(cluster: SchedulerState, due: Collection[str]) -> None:
    """Try to place the models in `due`. A blocked model can be overtaken until it is overdue."""
    held: set[PoolId] = set()
    candidates = (
        model
        for model in cluster.waiting.values()
        if model.name in due or (model.wait.pools and cluster.now >= overdue_at(cluster, model))
    )
    blocked: Blocked = {}
    for model in sorted(candidates, key=partial(queue_rank, cluster)):
        if model.name in due:
            wait = None
            while model.waiters and not (wait := _attempt(cluster, model, held, blocked)):
                pass
            if model.waiters and wait:
                model.wait = wait
        if model.waiters and cluster.now >= overdue_at(cluster, model):
            held |= model.wait.pools


def _attempt(
    cluster: SchedulerState, model: ModelState, held: set[PoolId], blocked: Blocked
) -> Wait | None:
    """Try once to place the waiters that no ready or loading instance can serve.

    Returns None after denying some of them, so that the caller tries again for the rest.
    """
    instances = model.instances()
    promised = [i for i in instances if i.phase is Phase.READY or i.phase in COMING]
    best = max((i.placement.launch.context for i in promised), default=-1)
    waiters = {id: w for id, w in model.waiters.by_id.items() if w.min_context > best}
    if not waiters:
        queued = any(instance.phase in QUEUED for instance in promised)
        return Wait(reason=GIVING_WAY if queued else LOADING, until=inf)
    if any(instance.phase in COMING or instance.phase in TO_PARK for instance in instances):
        return Wait(reason="its instance to settle", until=inf)
    if promised and cluster.leased(promised[0]):
        node = promised[0].placement.parts[0].node
        return _watch(cluster, model, "its instance to take its first requests", [node])
    if cluster.now < model.not_before:
        if not model.denial:
            return Wait(reason="a pause after a failed start", until=model.not_before)
        denial = replace(model.denial, retry_after_s=model.not_before - cluster.now)
        cluster.deny(model, waiters, denial)
        return None

    context = max(waiter.min_context for waiter in waiters.values())
    may_evict = any(waiter.may_evict for waiter in waiters.values())
    request = fit_request(
        cluster,
        model,
        min_context=context,
        may_evict=may_evict,
        replaces=promised[0].id if promised else None,
        waiters=len(waiters),
        runners_up=0,
        crowded=bool(cluster.evicted) or len(cluster.waiting) > 1,
    )
    if len(cluster.unadopted) == len(cluster.nodes):
        return Wait(reason="a node", until=cluster.now + REASK_S)
    if request is None:
        if survey(cluster, model):
            return Wait(reason="a node to read its files", until=cluster.now + REASK_S)
        assert model.files.error
        if cluster.node_awaited and not model.on_hub:
            return Wait(reason=AWAITED_NODE, until=cluster.now + REASK_S)
        cluster.deny(model, waiters, Denial(code="load_failed", message=model.files.error))
        return None

    # Planning is expensive. Skip it if a similar model, no larger, was just found to be blocked.
    parked = frozenset(pool for instance in instances for pool in pools_of(instance.placement))
    rules = request.rules
    hosts = (request.nodes, tuple(model.spec.nodes.items()))
    rivalry = (parked, rules.priority, rules.device, rules.engine, hosts, may_evict)
    size = min((shape.weight_bytes for shape in request.shapes.values()), default=0)
    if rivalry in blocked:
        rival_size, rival_wait = blocked[rivalry]
        if size >= rival_size and _same_wait(cluster, model, rival_wait):
            return rival_wait
    outcome, snapshot = find_plan(cluster, model, request)
    if isinstance(outcome, Plan):
        model.refusal = None
        wait = _commit(cluster, model, outcome, held)
    elif outcome.transient and may_evict:
        wait = _await_blockers(cluster, model, outcome)
    else:
        return _refuse(cluster, model, outcome, snapshot, waiters)
    if wait.watching and parked:
        wait = replace(wait, gpus=frozenset(key for _, key in parked) - {RAM})
    if wait.nodes:
        blocked[rivalry] = size, wait
    return wait


def _same_wait(cluster: SchedulerState, model: ModelState, wait: Wait) -> bool:
    """Whether planning for this model would only give the same wait as a higher-ranked one got."""
    if wait.pressure == inf:
        return len(cluster.nodes) <= WHOLE_CLUSTER_NODES
    return pressure(cluster, model) < wait.pressure and cluster.now < overdue_at(cluster, model)


def _refuse(
    cluster: SchedulerState,
    model: ModelState,
    outcome: Refusal,
    snapshot: Snapshot,
    waiters: Mapping[WaiterId, Waiter],
) -> Wait | None:
    """Deny the waiters that need the most context, unless fresh samples or a new node may help."""
    if cluster.unadopted:
        return Wait(reason="a node that is joining", until=cluster.now + REASK_S)
    if wait := _await_samples(cluster, model, sorted(cluster.nodes)[:MOST_WATCHED_NODES]):
        return wait
    if (problem := describe(outcome)) != model.refusal:
        model.refusal = problem
        cluster.note(model.name, problem)
    if cluster.can_grow and new_node_helps(outcome, snapshot):
        ask_for_node(cluster, model, outcome.need_bytes)
        nodes = frozenset(sorted(cluster.nodes)[:MOST_WATCHED_NODES])
        return Wait(reason=NEW_NODE, nodes=nodes, watching=True, until=cluster.now + RETRY_S)
    if cluster.node_awaited and any(waiter.may_evict for waiter in waiters.values()):
        return Wait(reason=AWAITED_NODE, until=cluster.now + REASK_S)
    model.raised.clear()
    context = max(waiter.min_context for waiter in waiters.values())
    refused = [id for id, waiter in waiters.items() if waiter.min_context == context]
    denial = Denial(
        code="does_not_fit",
        message=problem,
        details={"fit_failure": as_json(outcome, snapshot, cluster.policy.fit)},
        retry_after_s=None if outcome.kind == "never" and not outcome.foreign else RETRY_S,
    )
    cluster.deny(model, refused, denial)
    return None


def _commit(cluster: SchedulerState, model: ModelState, plan: Plan, held: set[PoolId]) -> Wait:
    """Order a plan, unless there is a reason to postpone it. Returns what to wait for next."""
    nodes, pools = nodes_of(cluster, plan), pools_of(plan.placement)
    if not held.isdisjoint(pools):
        return _watch(cluster, model, "a model that has waited longer", nodes)
    # Leave the victims serving while another load occupies the GPU. When it ends, the model
    # that was loading may have finished its requests and be a cheaper victim.
    if (slack_s := early_s(cluster, plan)) > 0:
        until = cluster.now + max(slack_s, FRESH_S)
        return Wait(reason="another load on its GPU", nodes=frozenset(nodes), until=until)
    needed = resistance(cluster, model, plan)
    if cluster.now < (due_at := patience_ends_at(cluster, model, needed)):
        names = ", ".join(victim.model for victim in plan.victims)
        wait = _watch(cluster, model, f"a pause in the use of {names}", nodes)
        prefetched = model.wait.prefetched or prefetch(cluster, model, plan)
        return replace(wait, pressure=needed, until=min(wait.until, due_at), prefetched=prefetched)
    if wait_for_samples := _await_samples(cluster, model, nodes):
        return wait_for_samples
    count = len(model.waiters)
    why = f"For {count} waiting request{'s' * (count > 1)}"
    if awaited := order_plan(cluster, model, plan, why):
        return Wait(reason=awaited, until=cluster.now + REASK_S)
    return Wait(reason=GIVING_WAY if plan.victims else LOADING, until=inf)


def _await_samples(cluster: SchedulerState, model: ModelState, nodes: Iterable[str]) -> Wait | None:
    """Ask for a new sample from each of these nodes whose report is stale. None if none is."""
    probed_at = cluster.now if model.wait.probed_at is None else model.wait.probed_at
    oldest = min(cluster.now - FRESH_S, probed_at)
    stale = sorted(node for node in nodes if cluster.nodes[node].reported_at < oldest)
    if not stale:
        return None
    for node in stale:
        if not cluster.nodes[node].pending:
            cluster.order(node, orders.Probe())
    until = cluster.now + RETRY_S
    return Wait(reason="a memory sample", nodes=frozenset(stale), until=until, probed_at=probed_at)


def _await_blockers(cluster: SchedulerState, model: ModelState, refusal: Refusal) -> Wait:
    blockers = (cluster.models[name] for name in refusal.blockers if name in cluster.models)
    parts = [part for other in blockers for part in other.all_parts()]
    pools = frozenset(pool for part in parts for pool in pools_of(part.placement))
    nodes = {node for node, _ in pools if node in cluster.nodes} or cluster.nodes.keys()
    reason = f"{', '.join(refusal.blockers) or 'other models'} to give way"
    return replace(_watch(cluster, model, reason, nodes), pools=pools)


def _watch(cluster: SchedulerState, model: ModelState, reason: str, nodes: Iterable[str]) -> Wait:
    """Wait until an instance on these nodes goes idle, or its time slice or lease ends."""
    watched = sorted(nodes)[:MOST_WATCHED_NODES]
    until = cluster.now + RETRY_S
    for node in watched:
        cluster.watch(node)
        cluster.view(ledger := cluster.nodes[node])
        until = min(until, ledger.view_expires_at)
    return Wait(reason=reason, nodes=frozenset(watched), watching=True, until=until)


def visit_s(cluster: SchedulerState, model: ModelState) -> float:
    """The time of one visit: starting or waking the model, and serving one round of requests."""
    wakes = (part.placement.wake_s for part in model.all_parts())
    return max(min(wakes, default=model.start_s or cluster.start_s) + model.service_s, LEAST_S)


def queue_rank(cluster: SchedulerState, model: ModelState) -> tuple[int, float, str]:
    """A sort key: priority first, then the most waiting relieved per second of a visit.

    Request counts enter by their square root, so that a rare model's single request is not passed
    for long. Overdue models are weighted, and do not simply go first: under overload every model is
    overdue, and the popular ones would then time out.
    """
    age_s = cluster.now - model.waiters.since
    if cluster.tuning.by_arrival:
        return -model.spec.priority, -age_s, model.name
    seconds = visit_s(cluster, model)
    served = len(model.waiters) + model.demand.per_s(cluster.now) * seconds
    index = sqrt(served) * (age_s + seconds) / seconds
    if cluster.now >= overdue_at(cluster, model):
        index *= OVERDUE_WEIGHT
    return -model.spec.priority, -index, model.name


def overdue_at(cluster: SchedulerState, model: ModelState) -> float:
    return model.waiters.since + cluster.policy.queue_timeout * OVERDUE_SHARE


def pressure(cluster: SchedulerState, model: ModelState) -> float:
    """The number of waiters, each counted again for every two visits' time since the first came."""
    age_s = cluster.now - model.waiters.since
    return len(model.waiters) * (1 + age_s / (2 * visit_s(cluster, model)))


def patience_ends_at(cluster: SchedulerState, model: ModelState, needed: float) -> float:
    """When the model's pressure reaches `needed` with no new waiters, or its patience runs out."""
    visits = min(2 * (needed / len(model.waiters) - 1), MOST_PATIENT_VISITS)
    return min(model.waiters.since + visits * visit_s(cluster, model), overdue_at(cluster, model))


def resistance(cluster: SchedulerState, model: ModelState, plan: Plan) -> float:
    """The pressure needed to drain the plan's busy victims.

    It is the mean number of the victims' own requests that would be waiting while they are away.
    """
    placement = plan.placement
    own_visit_s = (placement.wake_s if plan.wakes else placement.start_s) + model.service_s
    waiters = 0.0
    for victim, part in victim_parts(cluster, plan):
        other, was = cluster.models[victim.model], part.placement
        yields = other is model or other.spec.priority < model.spec.priority
        if part.running and len(other.routes) == 1 and not yields:
            swap_s = was.park_s + was.wake_s if victim.park else was.start_s
            away_s = part.drain_s + own_visit_s + swap_s
            request_s = max(other.service_s, part.drain_s, LEAST_S)
            waiters += (other.demand.per_s(cluster.now) + FOLLOWERS / request_s) * away_s / 2
    return waiters * cluster.tuning.patience
