"""What the scheduler does unasked, on each tick: pins, timeouts, repairs and tidying."""

from fit import plan_fit
from fit.explain import describe
from fit.plan import Plan
from fit.units import format_duration
from placement import orders
from placement.reports import GOING, LOADING, QUEUED, InstanceReport, Phase
from placement.scheduler.cluster import Cluster
from placement.scheduler.commands import Denial
from placement.scheduler.model import Model
from placement.scheduler.placing import carry_out, fit_request, inspect
from placement.scheduler.setbacks import HEALTHY_AFTER_S

REVIEW_S = 5.0
"""The least time between plans that nobody waits for, for one model."""
QUIET_S = 10.0
"""How long an instance must have been idle to be restarted in a better shape."""
GRACE_S = 2.0
"""How long a start may lack waiters, or an instance one of its parts."""


def expire_waiters(cluster: Cluster) -> None:
    """A load that is under way has its own deadline, so its waiters stay."""
    timeout_s = cluster.policy.queue_timeout
    for model in list(cluster.waiting.values()):
        late = [id for id, w in model.waiters.items() if cluster.now - w.since >= timeout_s]
        if late and not any(instance.phase in LOADING for instance in model.instances()):
            waited = format_duration(timeout_s)
            message = f"{model.name} was not placed in {waited}: it waits for {model.waiting_for}."
            denial = Denial(code="queue_timeout", message=message, retry_after_s=5.0)
            cluster.deny(model, late, denial)


def remove_strays(cluster: Cluster) -> None:
    """Stop what the catalogue no longer describes, and parts whose other parts are gone."""
    for ledger in list(cluster.nodes.values()):
        for instance in list(ledger.instances.values()) if ledger.adopted else ():
            if instance.phase in GOING:
                continue
            model = cluster.models.get(instance.placement.model)
            if model is None or model.revision != instance.revision:
                cluster.stop(instance, "the catalogue changed")
            elif len(instance.placement.parts) > 1 and instance.phase_s > GRACE_S:
                staying = [p for p in model.parts[instance.id].values() if p.phase not in GOING]
                if len(staying) < len(instance.placement.parts):
                    cluster.stop(instance, "one of its parts was lost")


def tend(cluster: Cluster, model: Model) -> None:
    instances, serving = model.instances(), model.serving()
    spare = len(serving) - model.floor
    surplus = len(serving) - max(model.spec.replicas.max, model.floor)
    timeout_s = model.spec.idle_timeout
    for instance in sorted(instances, key=lambda i: (-i.idle_s, i.id)):
        ready = instance.phase is Phase.READY
        if ready and instance.phase_s > HEALTHY_AFTER_S:
            model.failures = 0
        if instance.phase in QUEUED:
            if instance.phase_s > GRACE_S and spare > 0 and not _wanted(model, serving):
                for node in model.parts[instance.id]:
                    cluster.order(node, orders.Withdraw(instance=instance.id))
            continue
        if not (ready or instance.phase is Phase.PARKED) or (ready and _leased(cluster, instance)):
            continue
        if ready and surplus > 0:
            cluster.stop(instance, "it has more instances than replicas.max")
        elif timeout_s and instance.idle_s >= timeout_s and (spare > 0 or not ready):
            cluster.stop(instance, f"it was idle for {format_duration(timeout_s)}")
        elif instance.bloated and instance.idle_s >= QUIET_S:
            cluster.stop(instance, "it has grown far past its plan")
        else:
            if ready and instance.placement.degraded and instance.idle_s >= QUIET_S:
                _restore(cluster, model, instance)
            continue
        spare, surplus = spare - ready, surplus - ready
    keep_floor(cluster, model)


def keep_floor(cluster: Cluster, model: Model) -> None:
    if not model.floor or model.waiters or len(model.serving()) >= model.floor:
        return
    if cluster.now < max(model.not_before, model.reviewed_at + REVIEW_S):
        return
    if (request := fit_request(cluster, model)) is None:
        inspect(cluster, model)
        return
    if not (snapshot := cluster.snapshot()).nodes:
        return
    outcome = plan_fit(snapshot, request, cluster.policy.fit)
    if isinstance(outcome, Plan):
        carry_out(cluster, model, outcome)
    elif not outcome.transient:
        model.reviewed_at, model.problem = cluster.now, describe(outcome)


def _restore(cluster: Cluster, model: Model, instance: InstanceReport) -> None:
    """Return a degraded instance to its full shape, if that disturbs no other."""
    if cluster.now < max(model.not_before, model.reviewed_at + REVIEW_S):
        return
    model.reviewed_at = cluster.now
    if request := fit_request(cluster, model, replaces=instance.id, may_evict=False):
        outcome = plan_fit(cluster.snapshot(), request, cluster.policy.fit)
        if isinstance(outcome, Plan) and not outcome.placement.degraded:
            carry_out(cluster, model, outcome)


def _wanted(model: Model, serving: list[InstanceReport]) -> bool:
    return bool(model.waiters) or any(instance.waiting for instance in serving)


def _leased(cluster: Cluster, instance: InstanceReport) -> bool:
    lease = cluster.nodes[instance.placement.parts[0].node].leases.get(instance.id)
    return lease is not None and instance.arrived < lease.arrivals
