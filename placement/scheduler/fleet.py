"""Asking for nodes when demand lacks room, and letting empty ones go."""

from fit.explain import describe
from fit.plan import Plan, Refusal
from fit.snapshot import Snapshot
from placement.protocol.reports import COMING, InstanceReport, Phase
from placement.scheduler.commands import AskForNode, ReleaseNode
from placement.scheduler.events import Drain
from placement.scheduler.inspection import survey
from placement.scheduler.model import ModelState
from placement.scheduler.plan_orders import align_parts, carry_out
from placement.scheduler.plan_search import find_plan, fit_request
from placement.scheduler.state import SchedulerState

ASK_EVERY_S = 4.0
CROWDED_AFTER_S = 10.0
"""A model that other models have kept waiting this long lacks room, though its turn will come."""
RELEASE_AFTER_S = 300.0
NEW_NODE = "a new node"


def new_node_helps(refusal: Refusal, snapshot: Snapshot) -> bool:
    """A model too large for every node is refused, unless the GPU nodes are all yet to come."""
    if refusal.obstacle:
        return refusal.obstacle == "no_gpu"
    if refusal.kind == "never":
        return not any(node.gpus for node in snapshot.nodes)
    return refusal.kind == "blocked"


def ask_for_node(cluster: SchedulerState, model: ModelState, need_bytes: int = 0) -> None:
    reading = model.files.reading
    if reading is None or cluster.now - model.asked_at < ASK_EVERY_S:
        return
    model.asked_at = cluster.now
    weight_bytes = min((shape.weight_bytes for shape in reading.shapes.values()), default=0)
    device = model.spec.device
    gpus = any(ledger.report.gpus for ledger in cluster.nodes.values())
    cluster.out.append(
        AskForNode(
            model=model.name,
            gpu=device == "gpu" or (gpus and device != "cpu"),
            need_bytes=max(need_bytes, weight_bytes),
        )
    )


def review_nodes(cluster: SchedulerState) -> None:
    for model in cluster.waiting.values():
        if model.wait.nodes and cluster.now - model.waiters.since > CROWDED_AFTER_S:
            ask_for_node(cluster, model)
    for ledger in cluster.nodes.values():
        if ledger.instances or cluster.waiting:
            ledger.used_at = cluster.now
        elif cluster.now - ledger.used_at >= RELEASE_AFTER_S:
            ledger.used_at = cluster.now
            cluster.out.append(ReleaseNode(node=ledger.name))


# JOINED from draining.py:
# Emptying a drained node: a model is started elsewhere first, and only then stopped here.

RETRY_S = 2.0
IN_USE_S = 60.0
"""A model that has been idle for longer is moved only into room that nothing else holds."""


def move_models(cluster: SchedulerState) -> set[str]:
    """Called on each tick. Returns the models that are moving, which upkeep must leave alone."""
    names = {
        instance.placement.model
        for node in cluster.drains.keys() & cluster.nodes.keys()
        for instance in cluster.nodes[node].instances.values()
    }
    cluster.unmovable = {name: why for name, why in cluster.unmovable.items() if name in names}
    moving = set()
    for name in sorted(names & cluster.models.keys()):
        model = cluster.models[name]
        for instance in model.instances():
            if _drains_of(cluster, instance):
                moving.add(name)
                _move(cluster, model, instance)
        align_parts(cluster, model)
    return moving


def _drains_of(cluster: SchedulerState, instance: InstanceReport) -> set[Drain]:
    return {cluster.drains[p.node] for p in instance.placement.parts if p.node in cluster.drains}


def _move(cluster: SchedulerState, model: ModelState, instance: InstanceReport) -> None:
    if instance.phase is Phase.PARKED:
        cluster.stop(instance, "its node is drained")
        return
    if instance.phase is not Phase.READY or cluster.leased(instance):
        return
    elsewhere = [other for other in model.serving() if not _drains_of(cluster, other)]
    if any(other.phase in COMING for other in elsewhere):
        return
    if len(elsewhere) >= max(model.spec.floor, 1):
        cluster.stop(instance, "it now runs on another node")
    elif cluster.now >= model.reviewed_at + RETRY_S:
        model.reviewed_at = cluster.now
        cluster.unmovable.pop(model.name, None)
        if obstacle := _replace(cluster, model, instance):
            if elsewhere or _drains_of(cluster, instance) != {Drain.GENTLE}:
                cluster.stop(instance, "its node is drained")
            else:
                cluster.unmovable[model.name] = obstacle


def _replace(cluster: SchedulerState, model: ModelState, instance: InstanceReport) -> str | None:
    """Take the next step towards an instance on another node. Returns why there can be none."""
    if cluster.now < model.not_before and model.failure:
        return model.failure
    if (request := fit_request(cluster, model, runners_up=0)) is None:
        return None if survey(cluster, model) else model.files.error
    outcome, _ = find_plan(cluster, model, request)
    if not isinstance(outcome, Plan) and not outcome.transient:
        return describe(outcome)
    wanted = model.spec.floor or instance.running or instance.idle_s < IN_USE_S
    if isinstance(outcome, Plan) and (wanted or not outcome.victims):
        carry_out(cluster, model, outcome, "Its node is drained")
    elif not model.spec.floor:
        cluster.stop(instance, "its node is drained, and it takes its turn on the others")
    return None
