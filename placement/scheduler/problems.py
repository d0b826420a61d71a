"""Why a model cannot be served as things stand. Derived when asked, so it ends with its cause."""

from collections.abc import Hashable, Iterable
from heapq import nsmallest

from fit.explain import describe
from fit.plan import Refusal
from fit.room import room_bytes
from placement.scheduler.inspecting import fit_request
from placement.scheduler.ledger import NEWS_BYTES
from placement.scheduler.model import ModelState
from placement.scheduler.planning import plan_on
from placement.scheduler.state import SchedulerState

PLANNED_NODES = 256
"""Bounds one review, as its plans times the cluster's nodes. The stalest models go first."""


def problem_of(cluster: SchedulerState, model: ModelState) -> str | None:
    """A lack of room is as of the last `review`."""
    if not model.routes:
        if model.files.error:
            return model.files.error
        if model.failure and cluster.now < model.failure_until:
            return model.failure
    return None if _placed(model) else model.verdict.refusal


def review(cluster: SchedulerState, among: Iterable[ModelState] | None = None) -> None:
    """Plan, without acting, for the models whose room may have changed."""
    if not cluster.nodes or cluster.unadopted:
        return
    room = _lasting_room(cluster)
    stale = (
        model
        for model in among or cluster.models.values()
        if model.files.reading and not _placed(model)
        if model.verdict.basis != (room, model.spec, model.files.version)
    )
    count = max(1, PLANNED_NODES // len(cluster.nodes))
    for model in nsmallest(count, stale, key=lambda model: model.verdict.at):
        request = fit_request(cluster, model, runners_up=0)
        assert request
        outcome = plan_on(cluster, model, request, cluster.snapshot())
        lasting = isinstance(outcome, Refusal) and not outcome.transient
        model.verdict.refusal = describe(outcome) if lasting else None
        model.verdict.basis, model.verdict.at = (room, model.spec, model.files.version), cluster.now


def _placed(model: ModelState) -> bool:
    return len(model.serving()) >= max(model.spec.floor, 1)


def _lasting_room(cluster: SchedulerState) -> Hashable:
    """Changes with the instances, and roughly with the room that other programs leave them."""
    found: list[Hashable] = [cluster.policy.fit, frozenset(cluster.drains)]
    for node in cluster.snapshot().nodes:
        found += [node.name, *((r.id, r.parked, r.pinned, r.priority) for r in node.residents)]
        for pool in (node.ram, *node.gpus):
            held = ((r.claims.get(pool.key, 0), r.seen.get(pool.key, 0)) for r in node.residents)
            room = room_bytes(pool, held, cluster.policy.fit)
            found.append(room and room // NEWS_BYTES)
    return hash(tuple(found))
