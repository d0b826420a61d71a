"""Converts a plan into orders, estimates its timing, and keeps split instances in step."""

from collections.abc import Iterator
from dataclasses import replace

from fit.engines import DESCRIPTIONS
from fit.explain import describe
from fit.plan import Placement, Plan, Victim
from fit.snapshot import RAM
from placement.protocol import orders
from placement.protocol.reports import GOING, STOPPED, InstanceReport, Phase
from placement.scheduler.inspection import missing_files
from placement.scheduler.model import ModelState, PoolId
from placement.scheduler.state import SchedulerState

FREE_ATTEMPTS = 3
"""After this many starts and wakes in a row without success, each further one is delayed."""
WAKE_LEAD_S = 0.5
"""A wake is ordered this long before its GPU is expected to be free for it."""


def order_plan(cluster: SchedulerState, model: ModelState, plan: Plan, why: str) -> str | None:
    """Order the plan. If a node lacks the files, evict nothing and return what to wait for."""
    placement = plan.placement
    action: orders.Start | orders.Wake
    if plan.wakes is not None:
        action = orders.Wake(instance=plan.wakes)
    elif awaited := missing_files(cluster, model, placement):
        return awaited
    else:
        inspection = model.files.answers[placement.parts[0].node]
        action = orders.Start(
            instance=f"{cluster.unique_number():x}",
            placement=placement,
            revision=model.revision,
            fingerprint="" if isinstance(inspection, str) else inspection.fingerprint,
            priority=model.spec.priority,
            pinned=model.spec.floor > 0,
        )
    cluster.note(model.name, f"{describe(plan)} {why}.")
    hosts = {part.node for part in placement.parts}
    for node in sorted(nodes_of(cluster, plan)):
        ledger = cluster.nodes[node]
        if (ahead := ledger.instances.get(ledger.ahead or "")) and ahead.phase not in GOING:
            cluster.stop(ahead, f"it was only started ahead, and {model.name} is wanted")
        victims = tuple(v for v in plan.victims if v.id in ledger.instances)
        evict = replace(action, victims=victims) if node in hosts else orders.Evict(victims=victims)
        cluster.order(node, evict)
    for victim, instance in victim_parts(cluster, plan):
        part = instance.placement.parts[0]
        key, kept = (*part.gpus, RAM)[0], (victim.park and part.parked_claims) or {}
        cluster.evicted[victim.model] = part.claims.get(key, 0) - kept.get(key, 0)
        if instance.placement.launch.pool and victim.model != model.name:
            # The victim loses its enlarged KV pool, and may well fit again without it.
            cluster.evicted[victim.model] = 0
            cluster.models[victim.model].pool_short_until = cluster.now
    cluster.evicted.pop(model.name, None)
    model.attempts += 1
    if model.attempts > FREE_ATTEMPTS:
        model.not_before = cluster.now + min(0.01 * model.attempts**2, 2.0)
    return None


def prefetch(cluster: SchedulerState, model: ModelState, plan: Plan) -> bool:
    """Have the node read the weights while the victims finish. False if it lacks the files."""
    placement = plan.placement
    if plan.wakes is None and missing_files(cluster, model, placement):
        return False
    if plan.wakes is None or not placement.launch.uses_gpu:
        cluster.order(placement.parts[0].node, orders.Prefetch(placement=placement))
    return True


def nodes_of(cluster: SchedulerState, plan: Plan) -> set[str]:
    nodes = {part.node for part in plan.placement.parts}
    for victim in plan.victims:
        if model := cluster.models.get(victim.model):
            nodes.update(model.parts[victim.id])
    return nodes


def pools_of(placement: Placement) -> frozenset[PoolId]:
    """The placement's GPUs, and the RAM of each part that has no GPU."""
    return frozenset((part.node, key) for part in placement.parts for key in part.gpus or (RAM,))


def early_s(cluster: SchedulerState, plan: Plan) -> float:
    """How long the plan can be postponed for free, because other models are loading on its GPUs."""
    if plan.wakes is None:
        return start_delay_s(cluster, plan) - clearing_s(cluster, plan)
    # Clearing time is not subtracted: victims cannot park during another model's wake.
    part = plan.placement.parts[0]
    return cluster.nodes[part.node].waking_s(part.gpus, cluster.now) - WAKE_LEAD_S


def start_delay_s(cluster: SchedulerState, plan: Plan) -> float:
    """How long another start will keep this one from its GPUs."""
    if plan.wakes is not None:
        return 0.0
    delays = (
        cluster.view(cluster.nodes[part.node]).starting_s.get(gpu, 0.0)
        for part in plan.placement.parts
        for gpu in part.gpus
    )
    return max(delays, default=0.0)


def victim_parts(cluster: SchedulerState, plan: Plan) -> Iterator[tuple[Victim, InstanceReport]]:
    """Each part of each victim. A part that will park has the figures of its planned tier."""
    for victim in plan.victims:
        if model := cluster.models.get(victim.model):
            for part in model.parts[victim.id].values():
                if victim.park:
                    part = replace(part, placement=part.placement.parked_as(victim.drops_weights))
                yield victim, part


def clearing_s(cluster: SchedulerState, plan: Plan) -> float:
    """How long its victims will take to drain and park."""
    times = (p.drain_s + v.park * p.placement.park_s for v, p in victim_parts(cluster, plan))
    return max(times, default=0.0)


def align_parts(cluster: SchedulerState, model: ModelState) -> None:
    """Keep the parts of each split instance in step, so that all of them run or none does."""
    for id, parts in list(model.parts.items()):
        planned = [part.node for part in next(iter(parts.values())).placement.parts]
        if len(planned) == 1:
            continue
        living = {node: part for node, part in parts.items() if part.phase not in STOPPED}
        if len(living) < len(planned):
            if any(part.phase not in GOING for part in living.values()):
                cluster.note(model.name, f"Stopping {model.name}: one of its parts was lost.")
            for node in living:
                cluster.order(node, orders.Halt(instance=id))
            continue
        first, *later = (parts[node] for node in planned)
        if first.phase not in GOING and any(part.phase in GOING for part in later):
            cluster.stop(first, "one of its parts has to go")
        elif first.phase is Phase.START_QUEUED and all(map(_reachable, later)):
            proceed = orders.Proceed(instance=id, peers=tuple(part.address for part in later))
            if proceed not in (order.action for order in cluster.nodes[planned[0]].pending):
                cluster.order(planned[0], proceed)


def _reachable(part: InstanceReport) -> bool:
    """Whether the first part may start. Ranks connect while loading; other parts must be ready."""
    if DESCRIPTIONS[part.placement.launch.engine].ranks and part.phase is Phase.STARTING:
        return part.pid is not None
    return part.phase is Phase.READY
