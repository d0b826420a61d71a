"""Emptying a drained node: a model is started elsewhere first, and only then stopped here."""

from typing import Any

from fit.explain import describe
from fit.plan import Plan
from placement.protocol.reports import COMING, InstanceReport, Phase
from placement.scheduler.events import Drain
from placement.scheduler.inspecting import fit_request, survey
from placement.scheduler.model import ModelState
from placement.scheduler.placing import carry_out, find_plan
from placement.scheduler.splits import align_parts
from placement.scheduler.state import SchedulerState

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


def describe_node(cluster: SchedulerState, node: str) -> dict[str, Any]:
    """What status says of a node beside its memory."""
    description = cluster.descriptions.get(node)
    held = {i.placement.model for i in cluster.nodes[node].report.instances}
    drained = node in cluster.drains
    return {
        "address": description and description.address,
        "labels": dict(description.labels) if description else {},
        "gpus_held_back": description and description.gpus_held_back,
        "outdated": bool(description and description.outdated),
        "boot": str(cluster.nodes[node].report.boot),
        "drain": ("draining" if held else "drained") if drained else None,
        "unmovable": {m: why for m, why in cluster.unmovable.items() if drained and m in held},
    }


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
