"""The nodes worth showing the planner, so that a plan costs the same in a cluster of any size."""

from collections.abc import Iterable
from heapq import nlargest
from itertools import islice
from zlib import crc32

from placement.scheduler.eligibility import is_restricted
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import ModelState
from placement.scheduler.state import SchedulerState

WHOLE_CLUSTER_NODES = 16
NODES_PER_REASON = 3


def shortlist(cluster: SchedulerState, model: ModelState) -> Iterable[Ledger] | None:
    """None for all. Otherwise those with its instances, and a few more for each reason.

    These are: having its files; the most room among nodes of one kind; and a draw from each kind,
    fixed for the model, which offers victims.
    """
    if len(cluster.nodes) <= WHOLE_CLUSTER_NODES or is_restricted(cluster, model):
        return None
    answers = model.files.answers.items()
    having = (node for node, answer in answers if not isinstance(answer, str) and answer.on_disk)
    names = {node for parts in model.parts.values() for node in parts}
    names.update(islice(having, NODES_PER_REASON))
    for rooms in cluster.kinds.values():
        names.update(nlargest(NODES_PER_REASON, rooms, key=rooms.__getitem__))
        start = crc32(model.name.encode()) % max(1, len(rooms) - NODES_PER_REASON + 1)
        names.update(islice(rooms, start, start + NODES_PER_REASON))
    # A split instance can be priced as a victim only with all its parts in sight.
    instances = [i for name in names for i in cluster.nodes[name].instances.values()]
    names.update(part.node for instance in instances for part in instance.placement.parts)
    return [cluster.nodes[name] for name in sorted(names) if name in cluster.nodes]
