"""Which nodes may take a model: those that have its labels, and are not drained."""

from fit.plan import Refusal
from fit.snapshot import Snapshot
from placement.config.catalogue import ModelSpec
from placement.scheduler.model import ModelState
from placement.scheduler.state import SchedulerState

AWAITED_NODE = "a node that is starting"


def is_restricted(cluster: SchedulerState, model: ModelState) -> bool:
    return bool(cluster.drains or model.spec.nodes)


def eligible(cluster: SchedulerState, model: ModelState, snapshot: Snapshot) -> Snapshot | Refusal:
    """The part of the snapshot that the planner may use for this model."""
    if not is_restricted(cluster, model) or not snapshot.nodes:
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
    if drained:
        detail = f"every node that could take it is drained ({', '.join(drained)})"
    else:
        detail = unmatched(model.spec)
    return Refusal(
        model=model.name,
        kind="never",
        need_bytes=0,
        room_bytes=0,
        obstacle="excluded",
        detail=detail,
    )


def unmatched(spec: ModelSpec) -> str:
    labels = (f"{key}={'|'.join(values)}" for key, values in spec.nodes.items())
    return f"no node has the labels that its `nodes` asks for ({', '.join(labels)})"


def _has_labels(cluster: SchedulerState, model: ModelState, node: str) -> bool:
    description = cluster.descriptions.get(node)
    return model.spec.runs_on(description.labels if description else {})
