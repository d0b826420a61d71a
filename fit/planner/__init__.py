"""`plan_fit`: finds the cheapest way to run a model, or explains why there is none.

`state` turns the snapshot into rooms and eviction costs. `candidates` lists where the model might
go, and `search` prices the most promising, with launches from `device_set` and victims from
`victims`. `assembly` makes the winner a `Plan`; if there is none, `refusals` says why.
"""

import gc
from dataclasses import replace

from fit.plan import Plan, Refusal
from fit.planner.assembly import assemble, severity
from fit.planner.job import PlanningJob
from fit.planner.refusals import refuse, wait_for
from fit.planner.search import NewInstance, Option, search
from fit.planner.state import AFTER_WAIT, EVICTING, ClusterState, ResidentCost
from fit.request import FitPolicy, FitRequest
from fit.snapshot import Snapshot

LARGE_CLUSTER_NODES = 50
BRIEF_PROTECTION_S = 60.0
"""The planner waits out a protection shorter than this, if that saves a costlier eviction."""
_DEFAULT_POLICY = FitPolicy()


def plan_fit(
    snapshot: Snapshot, request: FitRequest, policy: FitPolicy = _DEFAULT_POLICY
) -> Plan | Refusal:
    """Plans one more ready instance of a model. The order of the input does not matter."""
    if len(snapshot.nodes) < LARGE_CLUSTER_NODES or not gc.isenabled():
        return _plan(snapshot, request, policy)
    # On a large cluster the planner's objects live through several garbage collections and trigger
    # full ones, which doubles the planning time.
    gc.disable()
    try:
        return _plan(snapshot, request, policy)
    finally:
        gc.enable()
        gc.collect(0)


def _plan(snapshot: Snapshot, request: FitRequest, policy: FitPolicy) -> Plan | Refusal:
    rules = request.rules
    if rules.fixes_layers:
        request = replace(request, rules=replace(rules, offload="never"))
    if rules.gpus:
        request = replace(request, min_gpus=len(rules.gpus))
        policy = replace(policy, split_across_nodes=False)
    job = PlanningJob(ClusterState(snapshot, request, policy), request, policy)
    options = search(job, EVICTING)
    if later := _worth_waiting_for(job, options[0] if options else None):
        return wait_for(job, later)
    options = _undegraded_first(job, options)
    if not options:
        return refuse(job)
    runners_up = tuple([assemble(job, option) for option in options[1 : 1 + request.runners_up]])
    return replace(assemble(job, options[0]), runners_up=runners_up)


def already_running(snapshot: Snapshot, model: str) -> Plan | None:
    """A plan that names the model's ready instance, if any; `plan_fit` would add a replica."""
    ready = [
        resident
        for node in snapshot.nodes
        for resident in node.residents
        if resident.placement.model == model and not resident.parked
    ]
    if not ready:
        return None
    return Plan(placement=min(ready, key=lambda resident: resident.id).placement, running=True)


def _worth_waiting_for(job: PlanningJob, best: Option | None) -> Option | None:
    """An option that only protected residents block, and that is worth waiting for.

    It must be the only option, less degraded than `best`, or cheaper even with the wait. Less
    degraded is enough because a short wait is paid once, and a degraded launch on every request.
    """
    if not job.cluster.any_protected:
        return None
    degraded = may_wake = may_spare = False
    if best:
        starts = isinstance(best.action, NewInstance)
        degraded = starts and severity(job, best) > 0
        may_wake = starts and any(r.view.parked for r in job.cluster.displaced.values())
        may_spare = any(
            _briefly_protected(resident)
            and resident.approx_s < best.cost.victims_s + best.cost.drain_s
            for resident in job.cluster.residents.values()
        )
    options = search(job, AFTER_WAIT) if best is None or degraded or may_wake or may_spare else []
    blockers = options[0].eviction.blockers if options else []
    if not blockers:
        return None
    later = options[0]
    if best is None or (degraded and severity(job, later) < severity(job, best)):
        return later
    soon = not isinstance(later.action, NewInstance) or all(map(_briefly_protected, blockers))
    return later if soon and later.total_s + _short_wait_s(job, later) < best.total_s else None


def _briefly_protected(resident: ResidentCost) -> bool:
    return resident.hold == "protected" and resident.view.protected_s < BRIEF_PROTECTION_S


def _undegraded_first(job: PlanningJob, options: list[Option]) -> list[Option]:
    """Moves a less degraded option to the front if it lost only by a short wait for its victims."""
    degraded = severity(job, options[0]) if options else 0
    for option in options[1:] if degraded else ():
        without_wait_s = option.total_s - _short_wait_s(job, option)
        if without_wait_s < options[0].total_s and severity(job, option) < degraded:
            return [option, *[other for other in options if other is not option]]
    return options


def _short_wait_s(job: PlanningJob, option: Option) -> float:
    """The part of the wait for an option's victims that the AFTER_WAIT scope counts as free."""
    whole_s, counted_s = (
        max([move.resident.wait_s(scope) for move in option.eviction.moves], default=0.0)
        for scope in (EVICTING, AFTER_WAIT)
    )
    return job.prices.waiters * (whole_s - counted_s)
