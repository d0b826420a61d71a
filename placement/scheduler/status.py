"""Builds the status record, which `roost status` shows, from the scheduler's state."""

from collections.abc import Iterable
from functools import partial

from fit.room import room_bytes
from fit.snapshot import Pool
from placement.protocol.pickling import PROTOCOL
from placement.protocol.reports import InstanceReport
from placement.protocol.status import (
    ClusterStatus,
    InstanceStatus,
    LostNode,
    ModelStatus,
    NodeStatus,
    PoolStatus,
)
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import ModelState
from placement.scheduler.model_checks import problem_of, review_room
from placement.scheduler.state import SchedulerState
from placement.scheduler.wait_queue import queue_rank

STATE_ORDER = ("ready", "loading", "draining", "parked", "stopping", "unloaded")
"""A model with several instances has the first of these states that any of them is in."""


def status(cluster: SchedulerState, now: float, lost: Iterable[LostNode] = ()) -> ClusterStatus:
    """The caller supplies `lost`, because the scheduler forgets a node that stops reporting."""
    cluster.now = now
    review_room(cluster)
    ledgers = [ledger for _, ledger in sorted(cluster.nodes.items())]
    return {
        "nodes": [_node(cluster, ledger) for ledger in ledgers],
        "instances": [
            _instance(ledger, instance)
            for ledger in ledgers
            for instance in ledger.report.instances
        ],
        "queue": [
            {
                "model": model.name,
                "requests": len(model.waiters),
                "waited_s": now - model.waiters.since,
                "waiting_for": model.wait.reason,
            }
            for model in sorted(cluster.waiting.values(), key=partial(queue_rank, cluster))
        ],
        "models": [_model(cluster, model, now) for model in cluster.models.values()],
        "decisions": [
            {"age_s": now - decision.at, "model": decision.model, "message": decision.message}
            for decision in reversed(cluster.decisions)
        ],
        "protocol": PROTOCOL,
        "lost_nodes": list(lost),
    }


def _node(cluster: SchedulerState, ledger: Ledger) -> NodeStatus:
    report, description = ledger.report, cluster.descriptions.get(ledger.name)
    models = {instance.placement.model for instance in report.instances}
    drained = ledger.name in cluster.drains

    def pool_status(pool: Pool) -> PoolStatus:
        held = [(i.claims.get(pool.key, 0), i.seen.get(pool.key, 0)) for i in report.instances]
        ours = sum(seen for _, seen in held)
        free = pool.free_bytes
        return {
            "key": pool.key,
            "index": pool.index,
            "name": pool.name,
            "total": pool.total_bytes,
            "free": free,
            "limit": pool.limit_bytes,
            "claimed": sum(claim for claim, _ in held),
            "foreign": None if free is None else max(0, pool.total_bytes - free - ours),
            "room": room_bytes(pool, held, cluster.policy.fit),
        }

    return {
        "name": ledger.name,
        "address": description.address if description else None,
        "labels": dict(description.labels) if description else {},
        "gpus_held_back": description.gpus_held_back if description else None,
        "outdated": bool(description and description.outdated),
        "boot": str(report.boot),
        "drain": ("draining" if models else "drained") if drained else None,
        "unmovable": {m: why for m, why in cluster.unmovable.items() if drained and m in models},
        "cores": report.cores,
        "unified": report.unified,
        "ram": pool_status(report.ram),
        "gpus": [pool_status(gpu) for gpu in report.gpus],
        "engines": {str(engine): each.build for engine, each in report.engines.items()},
    }


def _instance(ledger: Ledger, instance: InstanceReport) -> InstanceStatus:
    placement = instance.placement
    capabilities = ledger.report.engines.get(placement.launch.engine)
    return {
        "id": instance.id,
        "model": placement.model,
        "node": ledger.name,
        "state": instance.phase.state,
        "phase": str(instance.phase),
        "phase_s": instance.phase_s,
        "pid": instance.pid,
        "engine": str(placement.launch.engine),
        "build": capabilities.build if capabilities else None,
        "sha256": instance.activity.sha256,
        "context": placement.launch.context,
        "pool": placement.launch.pool_tokens,
        "slots": placement.launch.slots,
        "offloaded": placement.offloaded,
        "degraded": placement.degraded,
        "claims": dict(instance.claims),
        "expected_start_s": placement.start_s,
        "requests": instance.arrived,
        "running": instance.running,
        "waiting": instance.waiting,
        "waiting_for": instance.waiting_for or None,
        "waited_s": instance.waited_s,
        "pause": instance.pause,
        "idle_s": instance.idle_s,
        "stage": instance.activity.stage,
        "done_tokens": instance.activity.done_tokens,
        "total_tokens": instance.activity.total_tokens,
    }


def state_of(model: ModelState) -> str:
    states = [part.phase.state for part in model.all_parts()]
    return min(states, key=STATE_ORDER.index, default="unloaded")


def _model(cluster: SchedulerState, model: ModelState, now: float) -> ModelStatus:
    shapes = model.files.reading.shapes.values() if model.files.reading else ()
    return {
        "name": model.name,
        "task": next(map(model.spec.task_for, shapes), None),
        "state": state_of(model),
        "pinned": model.spec.floor > 0,
        "priority": model.spec.priority,
        "requests_per_minute": model.demand.per_s(now) * 60,
        "problem": problem_of(cluster, model),
        "warning": model.files.warning,
    }
