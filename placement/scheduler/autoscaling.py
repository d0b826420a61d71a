"""Asking for nodes when demand lacks room, and letting empty ones go."""

from fit.plan import Refusal
from fit.snapshot import Snapshot
from placement.scheduler.commands import AskForNode, ReleaseNode
from placement.scheduler.model import ModelState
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
