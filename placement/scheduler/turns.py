"""Whose turn it is: how hard a model's waiters press, and how much a swap would hurt others."""

from fit.plan import Plan
from placement.reports import Phase
from placement.scheduler.cluster import Cluster
from placement.scheduler.model import Model


def pressure(cluster: Cluster, model: Model) -> float:
    """The seconds of waiting that a swap now saves, over swaps that gather more waiters first.

    Holding back pays only while more requests join, so a rare model presses hard at once.
    """
    waiters, now = model.waiters, cluster.now
    gap_s = 1 / max(model.demand.per_s(now), 1e-3)
    age_s = now - waiters.since
    base = len(waiters) * (age_s + gap_s) - waiters.waited_s(now)
    return base * (1 + (age_s / cluster.tactics.age_s) ** 2)


def harm(cluster: Cluster, model: Model, plan: Plan) -> float:
    """The seconds that the victims' own requests will wait while the newcomer has its turn."""
    placement = plan.placement
    stay_s = (placement.wake_s if plan.wakes else placement.start_s) + model.service_s
    total = 0.0
    for victim in plan.victims:
        if (other := cluster.models.get(victim.model)) is None or len(other.routes) != 1:
            continue
        for part in other.parts[victim.id].values():
            if part.phase is Phase.READY:
                was = part.placement
                back_s = was.park_s + was.wake_s if victim.park else was.start_s
                away_s = part.drain_s + stay_s + back_s
                weight = 1.0 if part.running else cluster.tactics.idle_patience
                total += weight * other.demand.per_s(cluster.now) * away_s**2 / 2
    return total * cluster.tactics.patience


def overdue_at(cluster: Cluster, model: Model) -> float:
    return model.waiters.since + cluster.policy.queue_timeout * cluster.tactics.overdue_share


def queue_rank(cluster: Cluster, model: Model) -> tuple[int, int, float, str]:
    """Priority; then the overdue, by age; then the most pressure for each second of loading."""
    if cluster.tactics.by_arrival or cluster.now >= overdue_at(cluster, model):
        return -model.spec.priority, 0, model.waiters.since, model.name
    wakes = (p.placement.wake_s for parts in model.parts.values() for p in parts.values())
    load_s = min(wakes, default=model.start_s) + model.service_s
    return -model.spec.priority, 1, -pressure(cluster, model) / max(load_s, 1e-3), model.name
