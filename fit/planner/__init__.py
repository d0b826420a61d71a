"""`plan_fit`: every launch shape on every node, with its victims, compared by one cost."""

from dataclasses import replace

from fit.plan import Plan, Refusal
from fit.planner.assembly import assemble, degradation
from fit.planner.job import Job
from fit.planner.ledger import EVICTING, PATIENT, Ledger
from fit.planner.refusals import refuse, wait_for
from fit.planner.search import Offer, Start, search
from fit.planner.sizing import context_band
from fit.request import FitPolicy, FitRequest
from fit.snapshot import Snapshot

__all__ = ["already_running", "context_band", "plan_fit"]

RUNNERS_UP = 3
_DEFAULT_POLICY = FitPolicy()


def plan_fit(
    snapshot: Snapshot, request: FitRequest, policy: FitPolicy = _DEFAULT_POLICY
) -> Plan | Refusal:
    """The cheapest way to one more ready instance. The order of the input does not matter."""
    job = Job(Ledger(snapshot, request, policy), request, policy)
    offers = search(job, EVICTING)
    if patient := _worth_waiting_for(job, offers[0] if offers else None):
        if any(move.holder.hold for move in patient.clearing.moves):
            return wait_for(job, patient)
        offers = [patient, *offers]
    if not offers:
        return refuse(job)
    runners_up = tuple([assemble(job, offer) for offer in offers[1 : 1 + RUNNERS_UP]])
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


def _worth_waiting_for(job: Job, best: Offer | None) -> Offer | None:
    """A better shape, or a wake, that only a busy or protected resident stands in the way of.

    A short wait is paid once, and a degraded shape on every request.
    """
    ledger = job.ledger
    degraded = 0 if best is None else degradation(job, best)
    may_wake = any(holder.resident.parked for holder in ledger.yielding.values())
    if best is None or not isinstance(best.action, Start):
        hopeful = best is None and ledger.any_protected
    else:
        hopeful = (ledger.any_protected and (degraded > 0 or may_wake)) or (
            degraded > 0 and any(holder.resident.drain_s for holder in ledger.holders.values())
        )
    offers = search(job, PATIENT) if hopeful else []
    if not offers:
        return None
    patient = _with_short_waits(job, offers[0])
    if best is None or degradation(job, patient) < degraded:
        return patient
    wakes = not isinstance(patient.action, Start)
    return patient if wakes and patient.total_s < best.total_s else None


def _with_short_waits(job: Job, offer: Offer) -> Offer:
    holders = [move.holder for move in offer.clearing.moves]
    whole_s, counted_s = (
        max([holder.wait_s(outlook) for holder in holders], default=0.0)
        for outlook in (EVICTING, PATIENT)
    )
    drain_s = offer.cost.drain_s + job.prices.waiters * (whole_s - counted_s)
    cost = replace(offer.cost, drain_s=drain_s)
    return offer._replace(cost=cost, total_s=cost.total_s)
