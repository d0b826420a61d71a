"""The one route that a gateway may take without the scheduler's word."""

from placement.catalogue import ModelSpec
from placement.node.machine import Node
from placement.reports import Phase
from placement.scheduler.commands import Route
from placement.scheduler.model import revision_of


def route_at_hand(node: Node, model: str, spec: ModelSpec) -> Route | None:
    """To an instance on the gateway's own node that can have a turn there, even if it is parked."""
    for instance in node.instances.values():
        if instance.model == model and instance.pausable:
            serves = instance.phase is Phase.READY or node.may_join(instance)
            if serves and instance.order.revision == revision_of(spec):
                return Route(instance=instance.id, placement=instance.placement, wakes=True)
    return None
