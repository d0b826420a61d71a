"""Which of a node's instances may keep their weights in RAM when they are parked.

A parked process turns a start into a reload, and its weights in RAM turn that into a much shorter
wake. Both need RAM, and a sleeper cannot give up its weights without waking. If each eviction took
what was best for its own victim, the first few would fill the RAM, and the other models would have
to be stopped. So the RAM is shared out in advance, by the waiting that each byte saves.
"""

from collections.abc import Collection, Mapping
from heapq import nlargest

from fit.request import FitPolicy
from fit.room import room_bytes
from fit.snapshot import RAM
from placement.protocol.reports import InstanceReport, NodeReport
from placement.scheduler.model import ModelState

PINNED_BONUS = 2.0
"""Setting RAM aside is slow, so an instance that has done it keeps that RAM against its equals."""
LEAST_PER_S = 1 / 3600
"""Added to the rate of a model that has no instance, since it may be asked for all the same."""


def keeping_weights(
    report: NodeReport, models: Mapping[str, ModelState], policy: FitPolicy, now: float
) -> set[str]:
    """Among the instances that can park both with their weights and without."""
    choosing = [
        i for i in report.instances if i.placement.other_tier and i.placement.model in models
    ]
    if not choosing:
        return set()
    holdings = [(i.claims.get(RAM, 0), i.seen.get(RAM, 0)) for i in report.instances]
    room = room_bytes(report.ram, holdings, policy) or 0
    bids: list[tuple[float, int, str]] = []
    """The waiting that each byte saves, the bytes, and the instance if they are its weights."""
    for instance in choosing:
        placement, demand = instance.placement, models[instance.placement.model].demand
        kept, dropped = placement.tiers[:: -1 if placement.drops_weights else 1]
        process_bytes, held_bytes = dropped.claims[RAM], instance.claims.get(RAM, 0)
        weight_bytes = max(1, kept.claims[RAM] - process_bytes)
        room += held_bytes
        process_gain = (placement.start_s - dropped.wake_s) / process_bytes
        weights_gain = (dropped.wake_s - kept.wake_s) / weight_bytes
        if held_bytes > process_bytes + weight_bytes // 2:
            weights_gain *= PINNED_BONUS
        bids.append(((demand.lasting_per_s(now) + LEAST_PER_S) * process_gain, process_bytes, ""))
        # A model that is never displaced has no use for the RAM, however popular it is.
        bids.append((demand.cold_per_s(now) * weights_gain, weight_bytes, instance.id))
    # The models that have no instance are taken to be like the last of these.
    absent = (model.demand.lasting_per_s(now) for model in models.values() if not model.parts)
    for per_s in nlargest(_most_sleepers(report, choosing) - len(choosing), absent):
        bids.append(((per_s + LEAST_PER_S) * process_gain, process_bytes, ""))
    winners = set()
    for _, size_bytes, instance_id in sorted(bids, reverse=True):
        if size_bytes <= room:
            room -= size_bytes
            winners.add(instance_id)
    return winners - {""}


def _most_sleepers(report: NodeReport, instances: Collection[InstanceReport]) -> int:
    """About how many instances the GPUs hold, with one on each awake and the others parked."""
    parts = [instance.placement.parts[0] for instance in instances]
    awake_bytes = max(part.claims[part.gpus[0]] for part in parts)
    parked_bytes = max((part.parked_claims or {}).get(part.gpus[0], 0) for part in parts)
    spare = (max(0, gpu.total_bytes - awake_bytes) for gpu in report.gpus)
    return sum(1 + size // max(1, parked_bytes) for size in spare)
