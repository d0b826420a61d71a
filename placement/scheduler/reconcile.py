"""What the scheduler does unasked, on each tick: timeouts, repairs and tidying."""

from collections.abc import Iterable
from heapq import nlargest
from math import inf
from typing import Any

from fit.plan import Plan, Refusal
from fit.units import format_duration
from placement.protocol import orders
from placement.protocol.reports import GOING, LOADING, QUEUED, STOPPED, InstanceReport, Phase
from placement.scheduler.backoff import HEALTHY_AFTER_S
from placement.scheduler.commands import Denial
from placement.scheduler.fleet import NEW_NODE, ask_for_node, new_node_helps
from placement.scheduler.inspection import forgive, survey
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import ModelState
from placement.scheduler.plan_orders import align_parts, carry_out, start_delay_s, victim_parts
from placement.scheduler.plan_search import (
    AWAITED_NODE,
    find_plan,
    fit_request,
    others_bytes,
    outgrew_pool,
)
from placement.scheduler.state import SchedulerState

QUIET_S = 10.0
"""How long an instance must have been idle to be restarted in a better shape."""
GRACE_S = 2.0
"""How long a start may wait for room with nobody waiting for it."""


def expire_waiters(cluster: SchedulerState) -> None:
    """A load that is under way has its own deadline, so its waiters stay."""
    timeout_s = cluster.policy.queue_timeout
    for model in list(cluster.waiting.values()):
        if cluster.now - model.waiters.since < timeout_s:
            continue
        if not any(instance.phase in LOADING for instance in model.instances()):
            late = [
                id for id, w in model.waiters.by_id.items() if cluster.now - w.since >= timeout_s
            ]
            for_a_node = model.wait.reason in (NEW_NODE, AWAITED_NODE)
            cause = (model.files.error or model.refusal) if for_a_node else None
            message = (
                f"{model.name} was not placed in {format_duration(timeout_s)}: "
                f"it waits for {model.wait.reason or 'the scheduler'}. {cause or ''}"
            )
            denial = Denial(code="queue_timeout", message=message.strip(), retry_after_s=5.0)
            cluster.deny(model, late, denial)


def remove_strays(cluster: SchedulerState, ledgers: Iterable[Ledger]) -> None:
    """Stop what the catalogue no longer describes."""
    for ledger in ledgers:
        for id in list(ledger.instances):
            instance = ledger.instances[id]
            model = cluster.models.get(instance.placement.model)
            if model and model.revision == instance.revision:
                continue
            first = cluster.nodes.get(instance.placement.parts[0].node)
            if instance.phase not in GOING:
                cluster.stop(instance, "the catalogue changed")
            elif instance.phase not in STOPPED and not (first and id in first.instances):
                cluster.order(ledger.name, orders.Halt(instance=id))


def needs_tending(model: ModelState) -> bool:
    """False for most models of a large catalogue on most ticks."""
    spec = model.spec
    if spec.floor:
        return True
    if not model.parts:
        return False
    if spec.idle_timeout is not None or model.keep_alive or spec.replicas.max > 1 or model.crashes:
        return True
    if len(model.parts) > 1:
        return True
    for parts in model.parts.values():
        for part in parts.values():
            placement = part.placement
            if part.phase in QUEUED or part.bloated or placement.degraded or placement.parts[1:]:
                return True
            if part.pool_wait_s or placement.launch.pool:
                return True
    return False


def tend(cluster: SchedulerState, model: ModelState) -> None:
    align_parts(cluster, model)
    instances, serving = model.instances(), model.serving()
    spare = len(serving) - model.spec.floor
    surplus = len(serving) - max(model.spec.replicas.max, model.spec.floor)
    for instance in sorted(instances, key=lambda i: (-i.idle_s, i.id)):
        ready = instance.phase is Phase.READY
        if instance.cache_s or (ready and instance.phase_s > HEALTHY_AFTER_S):
            model.crashes = 0
        if instance.phase in QUEUED:
            if instance.phase_s > GRACE_S and spare > 0 and not _wanted(model, serving):
                for node in model.parts[instance.id]:
                    cluster.order(node, orders.Withdraw(instance=instance.id))
            continue
        if not (ready or instance.phase is Phase.PARKED) or cluster.leased(instance):
            continue
        timed_out = not instance.running and idle_time_left_s(cluster, model, instance) <= 0
        if ready and surplus > 0:
            cluster.stop(instance, "it has more instances than replicas.max")
        elif timed_out and (spare > 0 or not ready):
            timeout_s, _ = _idle_timeout(model, instance)
            idle = f"idle for {format_duration(timeout_s)}" if timeout_s else "idle"
            cluster.stop(instance, f"it was {idle}")
        elif instance.bloated and instance.idle_s >= QUIET_S:
            cluster.stop(instance, "it has grown far past its plan")
        else:
            if ready and instance.placement.degraded and instance.idle_s >= QUIET_S:
                restore(cluster, model, instance)
            elif ready and outgrew_pool(instance):
                enlarge_pool(cluster, model, instance)
            elif ready and instance.placement.launch.pool and instance.idle_s >= QUIET_S:
                shrink_pool(cluster, model, instance)
            continue
        spare, surplus = spare - ready, surplus - ready
    keep_floor(cluster, model)
    if model.spec.replicas.max > 1:
        scale(cluster, model, model.serving())


def idle_time_left_s(cluster: SchedulerState, model: ModelState, instance: InstanceReport) -> float:
    """A client's `keep_alive` may come before the report of its request, and counts as a use."""
    timeout_s, asked_at = _idle_timeout(model, instance)
    return timeout_s - min(instance.idle_s, cluster.now - asked_at)


def _idle_timeout(model: ModelState, instance: InstanceReport) -> tuple[float, float]:
    own_s = model.spec.idle_timeout
    return model.keep_alive.get(instance.id, (inf if own_s is None else own_s, -inf))


def _wanted(model: ModelState, serving: list[InstanceReport]) -> bool:
    return bool(model.waiters) or any(instance.waiting for instance in serving)


# JOINED from scaling.py:
# Instances that no waiter asked for: a model's floor, a hot model's replicas, loading ahead.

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
