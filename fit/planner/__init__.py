"""`plan_fit`: every launch shape on every node, with its victims, compared by one cost."""

import gc
from dataclasses import replace

from fit.plan import Plan, Refusal
from fit.planner.assembly import assemble, degradation
from fit.planner.job import PlanningJob
from fit.planner.refusals import refuse, wait_for
from fit.planner.search import Offer, Start, search
from fit.planner.sizing import context_band
from fit.planner.state import EVICTING, PATIENT, ClusterState, ResidentCost
from fit.request import FitPolicy, FitRequest
from fit.snapshot import Snapshot

__all__ = ["already_running", "context_band", "plan_fit"]

LARGE_CLUSTER_NODES = 50
BRIEF_S = 60.0
"""A protection that ends sooner than this is waited out, if that spares a dearer victim."""
_DEFAULT_POLICY = FitPolicy()


def plan_fit(
    snapshot: Snapshot, request: FitRequest, policy: FitPolicy = _DEFAULT_POLICY
) -> Plan | Refusal:
    """The cheapest way to one more ready instance. The order of the input does not matter."""
    if len(snapshot.nodes) < LARGE_CLUSTER_NODES or not gc.isenabled():
        return _plan(snapshot, request, policy)
    # A large ledger would outlive several collections and set off full ones, doubling the time.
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
    offers = search(job, EVICTING)
    if patient := _worth_waiting_for(job, offers[0] if offers else None):
        return wait_for(job, patient)
    offers = _undegraded_first(job, offers)
    if not offers:
        return refuse(job)
    runners_up = tuple([assemble(job, offer) for offer in offers[1 : 1 + request.runners_up]])
    return replace(assemble(job, offers[0]), runners_up=runners_up)


def already_running(snapshot: Snapshot, model: str) -> Plan | None:
    """For a person who asks where a model would go, and means its requests, not a replica."""
    ready = [
        resident
        for node in snapshot.nodes
        for resident in node.residents
        if resident.placement.model == model and not resident.parked
    ]
    if not ready:
        return None
    return Plan(placement=min(ready, key=lambda resident: resident.id).placement, running=True)


def _worth_waiting_for(job: PlanningJob, best: Offer | None) -> Offer | None:
    """A plan, a better shape, a wake or a cheaper victim, with only protected residents in its way.

    A short wait is paid once, and a degraded shape on every request.
    """
    if not job.ledger.any_protected:
        return None
    degraded = may_wake = may_spare = False
    if best:
        starts = isinstance(best.action, Start)
        degraded = starts and degradation(job, best) > 0
        may_wake = starts and any(h.resident.parked for h in job.ledger.yielding.values())
        may_spare = any(
            _briefly_protected(holder) and holder.rough_s < best.cost.victims_s + best.cost.drain_s
            for holder in job.ledger.holders.values()
        )
    offers = search(job, PATIENT) if best is None or degraded or may_wake or may_spare else []
    blockers = (
        [move.holder for move in offers[0].clearing.moves if move.holder.hold] if offers else []
    )
    if not blockers:
        return None
    patient = offers[0]
    if best is None or (degraded and degradation(job, patient) < degradation(job, best)):
        return patient
    soon = not isinstance(patient.action, Start) or all(map(_briefly_protected, blockers))
    return (
        patient if soon and patient.total_s + _short_wait_s(job, patient) < best.total_s else None
    )


def _briefly_protected(holder: ResidentCost) -> bool:
    return holder.hold == "protected" and holder.resident.protected_s < BRIEF_S


def _undegraded_first(job: PlanningJob, offers: list[Offer]) -> list[Offer]:
    """A better shape wins if it lost only by the short wait for a busy resident."""
    degraded = degradation(job, offers[0]) if offers else 0
    for offer in offers[1:] if degraded else ():
        patient_s = offer.total_s - _short_wait_s(job, offer)
        if patient_s < offers[0].total_s and degradation(job, offer) < degraded:
            return [offer, *[other for other in offers if other is not offer]]
    return offers


def _short_wait_s(job: PlanningJob, offer: Offer) -> float:
    """The part of the wait for its victims that the patient outlook does not count."""
    whole_s, counted_s = (
        max([move.holder.wait_s(outlook) for move in offer.clearing.moves], default=0.0)
        for outlook in (EVICTING, PATIENT)
    )
    return job.prices.waiters * (whole_s - counted_s)
