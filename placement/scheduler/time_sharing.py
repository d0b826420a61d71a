"""Whose turn it is: which waiting model goes first, and when a busy one must give way to it."""

from math import sqrt

from fit.plan import Plan
from placement.scheduler.model import ModelState
from placement.scheduler.placing import victim_parts
from placement.scheduler.state import SchedulerState

LEAST_S = 1e-3
OVERDUE_WEIGHT = 2.0
MOST_PATIENT_VISITS = 8
FOLLOWERS = 6
"""A busy model is taken to get this many more requests in the time that one takes, beyond what
its rate says. So a few waiters let it finish by itself, which costs its own users nothing."""


def visit_s(cluster: SchedulerState, model: ModelState) -> float:
    """The time to bring the model in and serve one round of requests."""
    wakes = (part.placement.wake_s for parts in model.parts.values() for part in parts.values())
    return max(min(wakes, default=model.start_s or cluster.start_s) + model.service_s, LEAST_S)


def queue_rank(cluster: SchedulerState, model: ModelState) -> tuple[int, float, str]:
    """Priority; then the most waiting ended for each second spent.

    Numbers count by their square root, so a rare model's lone request soon has its turn too. The
    overdue do not simply go first: under overload all are, and the popular models would time out.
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
    return model.waiters.since + cluster.policy.queue_timeout * cluster.tuning.overdue_share


def pressure(cluster: SchedulerState, model: ModelState) -> float:
    """Its waiters, each counted once more for every swap there and back that they have waited."""
    age_s = cluster.now - model.waiters.since
    return len(model.waiters) * (1 + age_s / (2 * visit_s(cluster, model)))


def patience_ends_at(cluster: SchedulerState, model: ModelState, needed: float) -> float:
    """When its pressure reaches `needed` if no more waiters come, or it has waited long enough."""
    visits = min(2 * (needed / len(model.waiters) - 1), MOST_PATIENT_VISITS)
    return min(model.waiters.since + visits * visit_s(cluster, model), overdue_at(cluster, model))


def resistance(cluster: SchedulerState, model: ModelState, plan: Plan) -> float:
    """The pressure that draining the plan's busy victims takes: the mean of their own waiters.

    A drain turns away requests that would have been served at once, and they wait for a return.
    """
    placement = plan.placement
    stay_s = (placement.wake_s if plan.wakes else placement.start_s) + model.service_s
    waiters = 0.0
    for victim, part in victim_parts(cluster, plan):
        other, was = cluster.models[victim.model], part.placement
        yields = other is model or other.spec.priority < model.spec.priority
        if part.running and len(other.routes) == 1 and not yields:
            away_s = (
                part.drain_s + stay_s + (was.park_s + was.wake_s if victim.park else was.start_s)
            )
            request_s = max(other.service_s, part.drain_s, LEAST_S)
            waiters += (other.demand.per_s(cluster.now) + FOLLOWERS / request_s) * away_s / 2
    return waiters * cluster.tuning.patience
