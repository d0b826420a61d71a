"""Keeps the parts of an instance that is split across nodes in step: all run, or none does."""

from fit.engines import DESCRIPTIONS
from placement.protocol import orders
from placement.protocol.reports import GOING, STOPPED, InstanceReport, Phase
from placement.scheduler.model import ModelState
from placement.scheduler.state import SchedulerState


def align_parts(cluster: SchedulerState, model: ModelState) -> None:
    for id, parts in list(model.parts.items()):
        planned = [part.node for part in next(iter(parts.values())).placement.parts]
        if len(planned) == 1:
            continue
        living = {node: part for node, part in parts.items() if part.phase not in STOPPED}
        if len(living) < len(planned):
            if any(part.phase not in GOING for part in living.values()):
                cluster.note(model.name, f"Stopping {model.name}: one of its parts was lost.")
            for node in living:
                cluster.order(node, orders.Halt(instance=id))
            continue
        first, *later = (parts[node] for node in planned)
        if first.phase not in GOING and any(part.phase in GOING for part in later):
            cluster.stop(first, "one of its parts has to go")
        elif first.phase is Phase.START_QUEUED and all(map(_reachable, later)):
            proceed = orders.Proceed(instance=id, peers=tuple(part.address for part in later))
            if proceed not in (order.action for order in cluster.nodes[planned[0]].pending):
                cluster.order(planned[0], proceed)


def _reachable(part: InstanceReport) -> bool:
    """Ranks meet while they load. Any other later part must already listen."""
    if DESCRIPTIONS[part.placement.launch.engine].ranks and part.phase is Phase.STARTING:
        return part.pid is not None
    return part.phase is Phase.READY
