"""Instances that no waiter asked for: a model's floor, a hot model's replicas, loading ahead."""

from heapq import nlargest
from math import inf
from typing import Any

from fit.plan import Plan, Refusal
from placement.protocol.reports import InstanceReport, Phase
from placement.scheduler.autoscaling import ask_for_node, new_node_helps
from placement.scheduler.inspecting import fit_request, forgive, survey
from placement.scheduler.model import ModelState
from placement.scheduler.placing import carry_out, find_plan, start_delay_s, victim_parts
from placement.scheduler.pools import others_bytes
from placement.scheduler.state import SchedulerState

REVIEW_S = 5.0
"""The least time between plans that nobody waits for, for one model."""
HOPELESS_REVIEW_S = 300.0
"""The same for a degraded instance, while the cluster gains no room."""
POOL_SHORT_S = 3600.0
"""How long a model whose KV pool was short goes on getting a larger one at each start."""
LEAST_BACKLOG_S = 2.0
LOAD_MEMORY_TICKS = 30
REPLICA_STAY_S = 60.0
AHEAD_CANDIDATES = 3
AHEAD_REQUESTS_PER_S = 1 / 300
"""A model is loaded ahead only if it is asked for at least this often."""


def keep_floor(cluster: SchedulerState, model: ModelState) -> None:
    if not model.spec.floor or model.waiters or len(model.serving()) >= model.spec.floor:
        return
    if not _due(cluster, model) or len(cluster.unadopted) == len(cluster.nodes):
        return
    forgive(cluster, model)
    if (request := fit_request(cluster, model)) is None:
        survey(cluster, model)
        return
    outcome, snapshot = find_plan(cluster, model, request)
    if isinstance(outcome, Plan):
        carry_out(cluster, model, outcome, "It is pinned, or below replicas.min")
    elif not outcome.transient and not cluster.unadopted:
        model.reviewed_at = cluster.now
        if cluster.can_grow and new_node_helps(outcome, snapshot):
            ask_for_node(cluster, model, outcome.need_bytes)


def scale(cluster: SchedulerState, model: ModelState, serving: list[InstanceReport]) -> None:
    """Called on each tick. A replica is added once the queues have cost more than its start."""
    queued = sum(instance.waiting for instance in serving)
    in_hand = queued + sum(instance.running for instance in serving)
    model.load += (in_hand - model.load) / LOAD_MEMORY_TICKS
    if not serving or any(instance.phase is not Phase.READY for instance in serving):
        return
    model.backlog_s = model.backlog_s + queued if queued else model.backlog_s / 2
    newest = max(serving, key=lambda instance: instance.id)
    start_s, slots = newest.placement.start_s, newest.placement.launch.slots
    if model.backlog_s > slots * max(start_s, LEAST_BACKLOG_S):
        if len(serving) < model.spec.replicas.max and _due(cluster, model):
            _add_replica(cluster, model, queued)
    elif (
        len(serving) > max(model.spec.floor, 1)
        and max(model.load, in_hand) <= (len(serving) - 1) * slots / 2
        and newest.phase_s > max(REPLICA_STAY_S, 4 * start_s)
    ):
        cluster.stop(newest, "fewer replicas can carry its load")


def restore(cluster: SchedulerState, model: ModelState, instance: InstanceReport) -> None:
    """Return a degraded instance to its full shape, if that disturbs no other."""
    if not _due(cluster, model):
        return
    slack = cluster.slack_bytes()
    model.lacking_at_bytes = min(model.lacking_at_bytes, slack)
    if slack <= model.lacking_at_bytes and cluster.now < model.reviewed_at + HOPELESS_REVIEW_S:
        return
    plan = _review(cluster, model, replaces=instance.id, may_evict=False)
    model.lacking_at_bytes = slack if isinstance(plan, Plan) and plan.placement.degraded else -inf
    if isinstance(plan, Plan) and _unhurried(cluster, plan):
        carry_out(cluster, model, plan, "There is room for its full shape again")


def enlarge_pool(cluster: SchedulerState, model: ModelState, instance: InstanceReport) -> None:
    """Restart an instance with a larger KV pool, if there is idle room for one."""
    if _due(cluster, model) and not cluster.waiting:
        model.pool_short_until = cluster.now + POOL_SHORT_S
        plan = _review(cluster, model, replaces=instance.id, may_evict=False)
        tokens = instance.placement.launch.pool_tokens
        if (
            isinstance(plan, Plan)
            and plan.placement.launch.pool > tokens
            and _unhurried(cluster, plan)
        ):
            carry_out(cluster, model, plan, "Its requests have waited for room in its KV pool")


def load_ahead(cluster: SchedulerState) -> None:
    """Bring the most wanted of the models that were evicted back into room that lies idle."""
    rates = {name: cluster.models[name].demand.per_s(cluster.now) for name in cluster.displaced}
    for name, rate in rates.items():
        if rate < AHEAD_REQUESTS_PER_S:
            del cluster.displaced[name]
    room = max((max(rooms.values(), default=0) for rooms in cluster.kinds.values()), default=0)
    hopeful = (name for name, need_bytes in cluster.displaced.items() if need_bytes <= room)
    for name in nlargest(AHEAD_CANDIDATES, hopeful, key=rates.__getitem__):
        model = cluster.models[name]
        settled = all(p.phase is Phase.PARKED for ps in model.parts.values() for p in ps.values())
        if settled and _due(cluster, model):
            plan = _review(cluster, model, may_evict=False)
            if isinstance(plan, Plan) and not plan.victims and _unhurried(cluster, plan):
                carry_out(cluster, model, plan, "Loaded ahead, into idle room")
                return


def shrink_pool(cluster: SchedulerState, model: ModelState, instance: InstanceReport) -> None:
    """Restart an instance with a smaller KV pool, if other models may now want that room.

    An eviction takes a pool back too, but a pin or a priority can rule that out.
    """
    if cluster.now < model.pool_short_until and not (model.spec.floor or model.spec.priority > 0):
        return
    if _due(cluster, model) and others_bytes(cluster, model) != 0:
        plan = _review(cluster, model, replaces=instance.id, may_evict=False)
        if (
            isinstance(plan, Plan)
            and plan.placement.launch.pool_tokens < instance.placement.launch.pool
            and _unhurried(cluster, plan)
        ):
            carry_out(cluster, model, plan, "Other models may want the room of its KV pool")


def _add_replica(cluster: SchedulerState, model: ModelState, queued: int) -> None:
    """It may displace idle models, but only those whose loss costs less than the queue has."""
    outcome = _review(cluster, model, waiters=queued)
    by_choice = model.spec.rules.fixes_layers
    if isinstance(outcome, Plan) and (by_choice or not outcome.placement.offloaded):
        parts = (part for _, part in victim_parts(cluster, outcome))
        if outcome.cost.victims_s <= model.backlog_s and not any(part.running for part in parts):
            if not carry_out(cluster, model, outcome, "Another replica, for its queue"):
                model.backlog_s = 0.0
            return
    if cluster.can_grow:
        ask_for_node(cluster, model)


def _due(cluster: SchedulerState, model: ModelState) -> bool:
    return cluster.now >= max(model.not_before, model.reviewed_at + REVIEW_S)


def _review(cluster: SchedulerState, model: ModelState, **changes: Any) -> Plan | Refusal | None:
    model.reviewed_at = cluster.now
    if request := fit_request(cluster, model, runners_up=0, **changes):
        return find_plan(cluster, model, request)[0]
    survey(cluster, model)
    return None


def _unhurried(cluster: SchedulerState, plan: Plan) -> bool:
    return not plan.placement.degraded and not start_delay_s(cluster, plan)
