"""Gets a plan for a model from `fit`: builds the request, and picks the nodes to offer it."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from heapq import nlargest
from itertools import islice
from typing import Any
from zlib import crc32

from fit.launch import Engine, Launch, Measured
from fit.plan import Plan, Refusal
from fit.planner.sizing import whole_gpu_bytes
from fit.request import FitRequest
from fit.snapshot import Snapshot
from placement.config.catalogue import ModelSpec
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import ModelState
from placement.scheduler.state import SchedulerState
from placement.storage.measurements import Setup

WHOLE_CLUSTER_NODES = 16
NODES_PER_REASON = 3
MOST_OTHER_MODELS = 64


def fit_request(cluster: SchedulerState, model: ModelState, **changes: Any) -> FitRequest | None:
    """The planner's request for a model, without measurements. None until a node has read it."""
    files = model.files
    if (reading := files.reading) is None:
        return None
    having = frozenset(n for n, a in files.answers.items() if not isinstance(a, str) and a.on_disk)
    return FitRequest(
        model=model.name,
        shapes=reading.shapes,
        rules=model.spec.rules,
        requests_per_s=model.demand.per_s(cluster.now),
        nodes=frozenset(cluster.nodes.keys() - files.barred) if files.barred else None,
        on_disk=having if model.on_hub else None,
        measured=dict(model.raised),
        others_bytes=others_bytes(cluster, model),
        pool_is_short=cluster.now < model.pool_short_until,
        **changes,
    )


def find_plan(
    cluster: SchedulerState, model: ModelState, request: FitRequest
) -> tuple[Plan | Refusal, Snapshot]:
    """Plan on the shortlist. Before refusing a model that is needed, try every node."""
    few = _shortlist(cluster, model)
    snapshot = cluster.snapshot(few)
    outcome = plan_on(cluster, model, request, snapshot)
    final = isinstance(outcome, Refusal) and not outcome.transient
    if few is not None and final and (model.waiters or len(model.parts) < model.spec.floor):
        snapshot = cluster.snapshot()
        outcome = plan_on(cluster, model, request, snapshot)
    if isinstance(outcome, Plan):
        model.start_s = cluster.start_s = outcome.placement.start_s
    return outcome, snapshot


def plan_on(
    cluster: SchedulerState, model: ModelState, request: FitRequest, snapshot: Snapshot
) -> Plan | Refusal:
    """Plan on this snapshot, judging each node by what was measured on nodes like it.

    If the measurements refuse a model that is needed, plan again on estimates alone, since only a
    new start can correct a wrong measurement.
    """
    if isinstance(allowed := _eligible(cluster, model, snapshot), Refusal):
        return allowed
    snapshot = allowed
    plan, policy = cluster.tuning.plan, cluster.policy.fit
    variants = list(_variants(cluster, model, request, snapshot))
    outcomes = [plan(snapshot, variant, policy) for variant in variants]
    if not outcomes:
        return plan(snapshot, request, policy)
    best = min(outcomes, key=_rank)
    if isinstance(best, Plan) or best.transient:
        return best
    needed = bool(model.waiters) or not model.serving()
    could_wait = not request.may_evict and best.kind == "blocked"
    if variants == [request] or could_wait or not needed:
        return best
    return plan(snapshot, request, policy)


def _variants(
    cluster: SchedulerState, model: ModelState, request: FitRequest, snapshot: Snapshot
) -> Iterator[FitRequest]:
    """One copy of the request for each group of nodes with the same shapes and measurements."""
    alike: dict[Hashable, list[str]] = {}
    for node in snapshot.nodes:
        if reading := model.files.reading_on(node.name):
            alike.setdefault((id(reading), cluster.nodes[node.name].kind), []).append(node.name)
    groups: list[tuple[FitRequest, list[str]]] = []
    for nodes in alike.values():
        reading = model.files.reading_on(nodes[0])
        assert reading
        measured = _measured(cluster, model, reading.fingerprint, cluster.nodes[nodes[0]])
        variant = replace(request, shapes=reading.shapes, measured=measured | model.raised)
        if group := next((group for group in groups if group[0] == variant), None):
            group[1].extend(nodes)
        else:
            groups.append((variant, nodes))
    for variant, nodes in groups:
        yield replace(variant, nodes=frozenset(nodes)) if groups[1:] else variant


def setup_of(model: ModelState, files: str, ledger: Ledger, engine: Engine) -> Setup:
    return Setup(files, model.settings, ledger.report.engines[engine].build, ledger.hardware)


def _measured(
    cluster: SchedulerState, model: ModelState, files: str, ledger: Ledger
) -> dict[Launch, Measured]:
    found = dict(cluster.measurements.of(Setup(files)))
    for engine in ledger.report.engines:
        found |= cluster.measurements.of(setup_of(model, files, ledger, engine))
    return found


def _rank(outcome: Plan | Refusal) -> tuple[int, float]:
    """Orders outcomes as the planner does: a short wait is better than a degraded launch."""
    if isinstance(outcome, Plan):
        return 2 if outcome.placement.degraded else 0, outcome.cost_s
    return 1 if outcome.transient else 3 if outcome.kind == "blocked" else 4, 0.0


def _eligible(cluster: SchedulerState, model: ModelState, snapshot: Snapshot) -> Snapshot | Refusal:
    """The nodes of the snapshot that have the model's labels and are not drained."""
    if not (cluster.drains or model.spec.nodes) or not snapshot.nodes:
        return snapshot
    drained = sorted(node for node in cluster.drains if _has_labels(cluster, model, node))
    nodes = tuple(
        node
        for node in snapshot.nodes
        if node.name not in cluster.drains and _has_labels(cluster, model, node.name)
    )
    # `device: auto` means the CPU only where there is no GPU, which a drain does not change.
    loses_gpus = (
        model.spec.device in ("auto", "gpu")
        and not any(node.gpus for node in nodes)
        and any(d.has_gpus for d in map(cluster.descriptions.get, drained) if d)
    )
    if nodes and not loses_gpus:
        return Snapshot(nodes=nodes)
    all_drained = f"every node that could take it is drained ({', '.join(drained)})"
    return Refusal(
        model=model.name,
        kind="never",
        need_bytes=0,
        room_bytes=0,
        obstacle="excluded",
        detail=all_drained if drained else describe_missing_labels(model.spec),
    )


def describe_missing_labels(spec: ModelSpec) -> str:
    labels = (f"{key}={'|'.join(values)}" for key, values in spec.nodes.items())
    return f"no node has the labels that its `nodes` asks for ({', '.join(labels)})"


def _has_labels(cluster: SchedulerState, model: ModelState, node: str) -> bool:
    description = cluster.descriptions.get(node)
    return model.spec.runs_on(description.labels if description else {})


def _shortlist(cluster: SchedulerState, model: ModelState) -> Iterable[Ledger] | None:
    """The nodes to show the planner, so that a plan's cost is bounded. None means all nodes.

    They are the nodes with the model's instances, a few with its files, and for each kind of node
    the roomiest few and a few more to offer victims. Those last are fixed by the model's name.
    """
    if len(cluster.nodes) <= WHOLE_CLUSTER_NODES or cluster.drains or model.spec.nodes:
        return None
    answers = model.files.answers.items()
    having = (node for node, answer in answers if not isinstance(answer, str) and answer.on_disk)
    names = {node for parts in model.parts.values() for node in parts}
    names.update(islice(having, NODES_PER_REASON))
    for rooms in cluster.kinds.values():
        names.update(nlargest(NODES_PER_REASON, rooms, key=rooms.__getitem__))
        start = crc32(model.name.encode()) % max(1, len(rooms) - NODES_PER_REASON + 1)
        names.update(islice(rooms, start, start + NODES_PER_REASON))
    # A split instance can be priced as a victim only if the planner sees all of its parts.
    instances = [i for name in names for i in cluster.nodes[name].instances.values()]
    names.update(part.node for instance in instances for part in instance.placement.parts)
    return [cluster.nodes[name] for name in sorted(names) if name in cluster.nodes]


def others_bytes(cluster: SchedulerState, model: ModelState) -> int | None:
    """Roughly the GPU bytes that the other models that are not serving need. None if unknown."""
    if len(cluster.models) > MOST_OTHER_MODELS:
        return None
    total, ahead = 0, {ledger.ahead for ledger in cluster.nodes.values()}
    for other in cluster.models.values():
        if other is not model and all(instance.id in ahead for instance in other.serving()):
            if (reading := other.files.reading) is None:
                return None
            if other.gpu_bytes[0] is not reading:
                alone = FitRequest(model=other.name, shapes=reading.shapes, rules=other.spec.rules)
                other.gpu_bytes = reading, whole_gpu_bytes(alone)
            total += other.gpu_bytes[1]
    return total
