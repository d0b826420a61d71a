"""Background work on each tick: timeouts, stopping unwanted instances, replicas and restarts."""

from collections.abc import Iterable
from math import inf
from typing import Any, TypeGuard

from fit.plan import Plan, Refusal
from fit.units import format_duration
from placement.protocol import orders
from placement.protocol.reports import GOING, LOADING, QUEUED, STOPPED, InstanceReport, Phase
from placement.scheduler.backoff import HEALTHY_AFTER_S
from placement.scheduler.commands import Denial
from placement.scheduler.fleet import ask_for_node, new_node_helps
from placement.scheduler.inspection import retry_barred_nodes, survey
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import ModelState
from placement.scheduler.plan_orders import align_parts, order_plan, start_delay_s, victim_parts
from placement.scheduler.plan_search import find_plan, fit_request, others_bytes
from placement.scheduler.state import SchedulerState
from placement.scheduler.wait_queue import AWAITED_NODE, NEW_NODE

QUIET_S = 10.0
"""How long an instance must have been idle to be restarted in a better shape."""
GRACE_S = 2.0
"""How long a start may wait for room once no request is waiting for it."""
REVIEW_S = 5.0
"""The least time between two background plans for one model."""
HOPELESS_REVIEW_S = 300.0
"""The time between attempts to restore a degraded instance while no room has come back."""
POOL_SHORT_S = 3600.0
"""After a model's KV pool was too small, it gets a larger one at each start for this long."""
LEAST_BACKLOG_S = 2.0
LOAD_MEMORY_TICKS = 30
REPLICA_LEAST_AGE_S = 60.0
LEAST_WAIT_S = 1.0
BUSY_RESTARTS = 10
"""A busy instance gets a larger KV pool once waiting has cost this many drains and restarts."""


def expire_waiters(cluster: SchedulerState) -> None:
    """Deny waiters past `queue_timeout`, unless their load has begun: that has its own deadline."""
    timeout_s = cluster.policy.queue_timeout
    for model in list(cluster.waiting.values()):
        if cluster.now - model.waiters.since < timeout_s:
            continue
        if not any(instance.phase in LOADING for instance in model.instances()):
            waiters = model.waiters.by_id
            late = [id for id, w in waiters.items() if cluster.now - w.since >= timeout_s]
            for_a_node = model.wait.reason in (NEW_NODE, AWAITED_NODE)
            cause = (model.files.error or model.refusal) if for_a_node else None
            message = (
                f"{model.name} was not placed in {format_duration(timeout_s)}: "
                f"it waits for {model.wait.reason or 'the scheduler'}. {cause or ''}"
            )
            denial = Denial(code="queue_timeout", message=message.strip(), retry_after_s=5.0)
            cluster.deny(model, late, denial)


def remove_strays(cluster: SchedulerState, ledgers: Iterable[Ledger]) -> None:
    """Stop the instances of models that were removed from the catalogue or changed in it."""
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


def needs_reconciling(model: ModelState) -> bool:
    """A cheap filter for `reconcile_model`, which most models of a large catalogue can skip."""
    spec = model.spec
    if spec.floor:
        return True
    if not model.parts:
        return False
    if spec.idle_timeout is not None or model.keep_alive or spec.replicas.max > 1 or model.crashes:
        return True
    if len(model.parts) > 1:
        return True
    for part in model.all_parts():
        placement = part.placement
        if part.phase in QUEUED or part.bloated or placement.degraded or placement.parts[1:]:
            return True
        if part.pool_wait_s or placement.launch.pool:
            return True
    return False


def reconcile_model(cluster: SchedulerState, model: ModelState) -> None:
    """Stop, restart or add instances, to bring the model in line with its settings and load."""
    align_parts(cluster, model)
    instances, serving = model.instances(), model.serving()
    spare = len(serving) - model.spec.floor
    surplus = len(serving) - max(model.spec.replicas.max, model.spec.floor)
    for instance in sorted(instances, key=lambda i: (-i.idle_s, i.id)):
        ready = instance.phase is Phase.READY
        if instance.cache_s or (ready and instance.phase_s > HEALTHY_AFTER_S):
            model.crashes = 0
        if instance.phase in QUEUED:
            wanted = model.waiters or any(other.waiting for other in serving)
            if instance.phase_s > GRACE_S and spare > 0 and not wanted:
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
                _restore(cluster, model, instance)
            elif ready and _outgrew_pool(instance):
                _enlarge_pool(cluster, model, instance)
            elif ready and instance.placement.launch.pool and instance.idle_s >= QUIET_S:
                _shrink_pool(cluster, model, instance)
            continue
        spare, surplus = spare - ready, surplus - ready
    keep_floor(cluster, model)
    if model.spec.replicas.max > 1:
        _scale(cluster, model)


def idle_time_left_s(cluster: SchedulerState, model: ModelState, instance: InstanceReport) -> float:
    """Time until the idle timeout. A `keep_alive` restarts it, as its request may be unreported."""
    timeout_s, asked_at = _idle_timeout(model, instance)
    return timeout_s - min(instance.idle_s, cluster.now - asked_at)


def _idle_timeout(model: ModelState, instance: InstanceReport) -> tuple[float, float]:
    own_s = model.spec.idle_timeout
    return model.keep_alive.get(instance.id, (inf if own_s is None else own_s, -inf))


def keep_floor(cluster: SchedulerState, model: ModelState) -> None:
    """Start an instance if the model is pinned or has fewer than `replicas.min`."""
    if not model.spec.floor or model.waiters or len(model.serving()) >= model.spec.floor:
        return
    if not review_is_due(cluster, model) or len(cluster.unadopted) == len(cluster.nodes):
        return
    retry_barred_nodes(cluster, model)
    if (request := fit_request(cluster, model)) is None:
        survey(cluster, model)
        return
    outcome, snapshot = find_plan(cluster, model, request)
    if isinstance(outcome, Plan):
        order_plan(cluster, model, outcome, "It is pinned, or below replicas.min")
    elif not outcome.transient and not cluster.unadopted:
        model.reviewed_at = cluster.now
        if cluster.can_grow and new_node_helps(outcome, snapshot):
            ask_for_node(cluster, model, outcome.need_bytes)


def _scale(cluster: SchedulerState, model: ModelState) -> None:
    """Add a replica once queueing has cost more than a start would, or drop an unneeded one."""
    serving = model.serving()
    queued = sum(instance.waiting for instance in serving)
    in_flight = queued + sum(instance.running for instance in serving)
    model.load += (in_flight - model.load) / LOAD_MEMORY_TICKS
    if not serving or any(instance.phase is not Phase.READY for instance in serving):
        return
    model.backlog_s = model.backlog_s + queued if queued else model.backlog_s / 2
    newest = max(serving, key=lambda instance: instance.id)
    start_s, slots = newest.placement.start_s, newest.placement.launch.slots
    if model.backlog_s > slots * max(start_s, LEAST_BACKLOG_S):
        if len(serving) < model.spec.replicas.max and review_is_due(cluster, model):
            _add_replica(cluster, model, queued)
    elif (
        len(serving) > max(model.spec.floor, 1)
        and max(model.load, in_flight) <= (len(serving) - 1) * slots / 2
        and newest.phase_s > max(REPLICA_LEAST_AGE_S, 4 * start_s)
    ):
        cluster.stop(newest, "fewer replicas can carry its load")


def _restore(cluster: SchedulerState, model: ModelState, instance: InstanceReport) -> None:
    """Restart a degraded instance with its full settings, if that evicts no other model."""
    if not review_is_due(cluster, model):
        return
    slack = cluster.slack_bytes()
    model.lacking_at_bytes = min(model.lacking_at_bytes, slack)
    if slack <= model.lacking_at_bytes and cluster.now < model.reviewed_at + HOPELESS_REVIEW_S:
        return
    plan = background_plan(cluster, model, replaces=instance.id, may_evict=False)
    model.lacking_at_bytes = slack if isinstance(plan, Plan) and plan.placement.degraded else -inf
    if starts_cleanly(plan, cluster):
        order_plan(cluster, model, plan, "There is room for its full shape again")


def _outgrew_pool(instance: InstanceReport) -> bool:
    """Whether waiting for room in its pool has cost its users more than a restart would."""
    launch, restart_s = instance.placement.launch, max(instance.placement.start_s, LEAST_WAIT_S)
    if instance.running:
        restart_s = BUSY_RESTARTS * (restart_s + instance.drain_s)
    return instance.pool_wait_s > restart_s and launch.pool_tokens < launch.slots * launch.context


def _enlarge_pool(cluster: SchedulerState, model: ModelState, instance: InstanceReport) -> None:
    """Restart an instance with a larger KV pool, if there is idle room for one."""
    if review_is_due(cluster, model) and not cluster.waiting:
        model.pool_short_until = cluster.now + POOL_SHORT_S
        plan = background_plan(cluster, model, replaces=instance.id, may_evict=False)
        tokens = instance.placement.launch.pool_tokens
        if starts_cleanly(plan, cluster) and plan.placement.launch.pool > tokens:
            order_plan(cluster, model, plan, "Its requests have waited for room in its KV pool")


def _shrink_pool(cluster: SchedulerState, model: ModelState, instance: InstanceReport) -> None:
    """Restart an instance with a smaller KV pool, if other models may now want that room.

    An eviction also takes a pool back, but a pinned or high-priority model may never be evicted.
    """
    if cluster.now < model.pool_short_until and not (model.spec.floor or model.spec.priority > 0):
        return
    if review_is_due(cluster, model) and others_bytes(cluster, model) != 0:
        plan = background_plan(cluster, model, replaces=instance.id, may_evict=False)
        tokens = instance.placement.launch.pool
        if starts_cleanly(plan, cluster) and plan.placement.launch.pool_tokens < tokens:
            order_plan(cluster, model, plan, "Other models may want the room of its KV pool")


def _add_replica(cluster: SchedulerState, model: ModelState, queued: int) -> None:
    """The replica may evict idle models, if their loss costs less than the queueing has so far."""
    outcome = background_plan(cluster, model, waiters=queued)
    by_choice = model.spec.rules.fixes_layers
    if isinstance(outcome, Plan) and (by_choice or not outcome.placement.offloaded):
        parts = (part for _, part in victim_parts(cluster, outcome))
        if outcome.cost.victims_s <= model.backlog_s and not any(part.running for part in parts):
            if not order_plan(cluster, model, outcome, "Another replica, for its queue"):
                model.backlog_s = 0.0
            return
    if cluster.can_grow:
        ask_for_node(cluster, model)


def review_is_due(cluster: SchedulerState, model: ModelState) -> bool:
    return cluster.now >= max(model.not_before, model.reviewed_at + REVIEW_S)


def background_plan(
    cluster: SchedulerState, model: ModelState, **changes: Any
) -> Plan | Refusal | None:
    """Plan with no request waiting. If no node has read the model, ask some and return None."""
    model.reviewed_at = cluster.now
    if request := fit_request(cluster, model, runners_up=0, **changes):
        return find_plan(cluster, model, request)[0]
    survey(cluster, model)
    return None


def starts_cleanly(plan: Plan | Refusal | None, cluster: SchedulerState) -> TypeGuard[Plan]:
    """Whether there is a plan, it is not degraded, and no other start holds up its GPUs."""
    return isinstance(plan, Plan) and not (plan.placement.degraded or start_delay_s(cluster, plan))
