"""When an instance is worth restarting with a larger KV pool, and what room that may take."""

from fit.planner.pool import whole_gpu_bytes
from fit.request import FitRequest
from placement.protocol.reports import InstanceReport
from placement.scheduler.model import ModelState
from placement.scheduler.state import SchedulerState

LEAST_WAIT_S = 1.0
BUSY_RESTARTS = 10
"""A busy instance is drained once the waiting has cost this many drains and restarts."""
MOST_OTHER_MODELS = 64


def others_bytes(cluster: SchedulerState, model: ModelState) -> int | None:
    """About what the other models that are not ready would take; None if some are unread."""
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


def outgrew_pool(instance: InstanceReport) -> bool:
    """Whether waiting for room in its pool has cost its users more than a restart would."""
    launch, restart_s = instance.placement.launch, max(instance.placement.start_s, LEAST_WAIT_S)
    if instance.running:
        restart_s = BUSY_RESTARTS * (restart_s + instance.drain_s)
    return instance.pool_wait_s > restart_s and launch.pool_tokens < launch.slots * launch.context
