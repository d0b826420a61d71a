"""Asks for new nodes, releases empty ones, and moves models off drained ones."""

from fit.explain import describe
from fit.plan import Plan, Refusal
from fit.snapshot import Snapshot
from placement.protocol.reports import COMING, InstanceReport, Phase
from placement.scheduler.commands import AskForNode, ReleaseNode
from placement.scheduler.events import Drain
from placement.scheduler.inspection import survey
from placement.scheduler.model import ModelState
from placement.scheduler.plan_orders import align_parts, order_plan
from placement.scheduler.plan_search import find_plan, fit_request
from placement.scheduler.state import SchedulerState

ASK_EVERY_S = 4.0
CROWDED_AFTER_S = 10.0
"""A model that has waited this long for other models' room asks for a new node."""
RELEASE_AFTER_S = 300.0
RETRY_S = 2.0
IN_USE_S = 60.0
"""A model that has been idle for longer than this is moved only if that evicts nothing."""


def new_node_helps(refusal: Refusal, snapshot: Snapshot) -> bool:
    """Whether a new node could help. It cannot if the model is too large for the GPU nodes."""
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
    """Called on each tick of a cluster that can grow."""
    for model in cluster.waiting.values():
        if model.wait.nodes and cluster.now - model.waiters.since > CROWDED_AFTER_S:
            ask_for_node(cluster, model)
    for ledger in cluster.nodes.values():
        if ledger.instances or cluster.waiting:
            ledger.used_at = cluster.now
        elif cluster.now - ledger.used_at >= RELEASE_AFTER_S:
            ledger.used_at = cluster.now
            cluster.out.append(ReleaseNode(node=ledger.name))


def move_models(cluster: SchedulerState) -> set[str]:
    """Move models off drained nodes, starting each elsewhere before stopping it there.

    Called on each tick. Returns the models that are moving, which `reconcile` must leave alone.
    """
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
    """Take the next step towards an instance on another node. Returns why none can start."""
    if cluster.now < model.not_before and model.failure:
        return model.failure
    if (request := fit_request(cluster, model, runners_up=0)) is None:
        return None if survey(cluster, model) else model.files.error
    outcome, _ = find_plan(cluster, model, request)
    if not isinstance(outcome, Plan) and not outcome.transient:
        return describe(outcome)
    wanted = model.spec.floor or instance.running or instance.idle_s < IN_USE_S
    if isinstance(outcome, Plan) and (wanted or not outcome.victims):
        order_plan(cluster, model, outcome, "Its node is drained")
    elif not model.spec.floor:
        cluster.stop(instance, "its node is drained; it will load elsewhere when asked for")
    return None
