"""What the scheduler does unasked, on each tick: timeouts, repairs and tidying."""

from collections.abc import Iterable
from math import inf

from fit.units import format_duration
from placement.protocol import orders
from placement.protocol.reports import GOING, LOADING, QUEUED, STOPPED, InstanceReport, Phase
from placement.scheduler import scaling
from placement.scheduler.autoscaling import NEW_NODE
from placement.scheduler.backoff import HEALTHY_AFTER_S
from placement.scheduler.commands import Denial
from placement.scheduler.eligibility import AWAITED_NODE
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import ModelState
from placement.scheduler.pools import outgrew_pool
from placement.scheduler.splits import align_parts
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
                scaling.restore(cluster, model, instance)
            elif ready and outgrew_pool(instance):
                scaling.enlarge_pool(cluster, model, instance)
            elif ready and instance.placement.launch.pool and instance.idle_s >= QUIET_S:
                scaling.shrink_pool(cluster, model, instance)
            continue
        spare, surplus = spare - ready, surplus - ready
    scaling.keep_floor(cluster, model)
    if model.spec.replicas.max > 1:
        scaling.scale(cluster, model, model.serving())


def idle_time_left_s(cluster: SchedulerState, model: ModelState, instance: InstanceReport) -> float:
    """A client's `keep_alive` may come before the report of its request, and counts as a use."""
    timeout_s, asked_at = _idle_timeout(model, instance)
    return timeout_s - min(instance.idle_s, cluster.now - asked_at)


def _idle_timeout(model: ModelState, instance: InstanceReport) -> tuple[float, float]:
    own_s = model.spec.idle_timeout
    return model.keep_alive.get(instance.id, (inf if own_s is None else own_s, -inf))


def _wanted(model: ModelState, serving: list[InstanceReport]) -> bool:
    return bool(model.waiters) or any(instance.waiting for instance in serving)
