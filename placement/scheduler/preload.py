"""Loads models before they are asked for, in idle time and unused room.

`load_ahead` brings evicted models back. `start_ahead` starts likely models and parks them, so that
their first request pays for a wake instead of a start. Until such an instance is parked, it is
hidden from the planner, and any other start or wake on its node stops it.
"""

from heapq import nlargest, nsmallest

from fit.engines import DESCRIPTIONS
from fit.plan import Plan, Victim
from fit.snapshot import RAM
from placement.protocol import orders
from placement.protocol.reports import AT_REST, COMING, TO_PARK, Phase
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import ModelState
from placement.scheduler.plan_orders import order_plan
from placement.scheduler.plan_search import find_plan, fit_request
from placement.scheduler.reconcile import background_plan, review_is_due, starts_cleanly
from placement.scheduler.state import SchedulerState

IDLE_S = 5.0
"""Starting ahead needs this long without a waiter. It is also the time between attempts."""
WORTH_S = 10.0
"""A model is started ahead only if its start takes this much longer than its wake."""
RETRY_S = 120.0
"""The time between two tries for one model. It doubles each time, until the model is asked for."""
MOST_DOUBLINGS = 6
UNASKED_RAM_SHARE = 0.5
"""Once claims pass this share of a node's RAM, only models that have had a request are started."""
CANDIDATES = 3
AHEAD_REQUESTS_PER_S = 1 / 300
"""An evicted model is loaded ahead only if it is asked for at least this often."""


def load_ahead(cluster: SchedulerState) -> None:
    """Load the most requested of the evicted models that fits without evicting another."""
    rates = {name: cluster.models[name].demand.per_s(cluster.now) for name in cluster.evicted}
    for name, rate in rates.items():
        if rate < AHEAD_REQUESTS_PER_S:
            del cluster.evicted[name]
    room = cluster.most_room_bytes()
    hopeful = (name for name, need_bytes in cluster.evicted.items() if need_bytes <= room)
    for name in nlargest(CANDIDATES, hopeful, key=rates.__getitem__):
        model = cluster.models[name]
        settled = all(part.phase is Phase.PARKED for part in model.all_parts())
        if settled and review_is_due(cluster, model):
            plan = background_plan(cluster, model, may_evict=False)
            if starts_cleanly(plan, cluster) and not plan.victims:
                order_plan(cluster, model, plan, "Loaded ahead, into idle room")
                return


def start_ahead(cluster: SchedulerState) -> None:
    """Called on each tick. At most one instance in the cluster is being started ahead at a time."""
    under_way = [node for node, ledger in cluster.nodes.items() if ledger.ahead]
    for node in under_way:
        _follow_up(cluster, node)
    # Under autoscaling, an instance that nobody asked for would keep a rented node alive.
    if not cluster.policy.start_ahead or cluster.can_grow or cluster.unadopted:
        return
    if under_way or cluster.waiting or cluster.now < cluster.ahead_at:
        return
    if not any(map(_at_rest, cluster.nodes.values())):
        return
    cluster.ahead_at = cluster.now + IDLE_S
    for model in _likely(cluster):
        model.ahead_at = cluster.now + RETRY_S * 2**model.ahead_tries
        model.ahead_tries = min(model.ahead_tries + 1, MOST_DOUBLINGS)
        request = fit_request(
            cluster, model, runners_up=0, may_evict=False, crowded=True, to_park=True
        )
        plan = request and find_plan(cluster, model, request)[0]
        if isinstance(plan, Plan) and _suits(cluster, model, plan):
            if not order_plan(cluster, model, plan, "Started ahead, in idle time, to be parked"):
                [cluster.nodes[plan.placement.parts[0].node].ahead] = model.parts
            return


def note_request(cluster: SchedulerState, model: ModelState) -> None:
    """Called for each new waiter. If its model is being started ahead, that start is taken over."""
    cluster.ahead_at = model.ahead_at = cluster.now + IDLE_S
    model.ahead_tries = 0
    for instance, parts in model.parts.items():
        for ledger in map(cluster.nodes.__getitem__, parts):
            if ledger.ahead == instance:
                ledger.ahead = None
                ledger.invalidate_view()


def _follow_up(cluster: SchedulerState, node: str) -> None:
    """Park the instance that was started ahead there, unless it has been asked for meanwhile."""
    ledger = cluster.nodes[node]
    instance = ledger.instances.get(ledger.ahead or "")
    on_its_way = {Phase.READY, *COMING, *TO_PARK}
    if instance is None or instance.arrived or instance.phase not in on_its_way:
        ledger.ahead = None
        ledger.invalidate_view()
    elif instance.phase is Phase.READY:
        model = instance.placement.model
        drops = any(tier.drops_weights for tier in instance.placement.tiers)
        victim = Victim(id=instance.id, model=model, park=True, drops_weights=drops)
        cluster.order(node, orders.Evict(victims=(victim,)))


def _likely(cluster: SchedulerState) -> list[ModelState]:
    """The candidates: most requested first, then those that have run before, then catalogue order.

    There are none until some model of the catalogue has run, since nothing is known of its users.
    """
    models = cluster.models.values()
    ran = {setup.files for setup in cluster.measurements.by_setup}
    known = {m.name for m in models if m.files.reading and m.files.reading.fingerprint in ran}
    room_bytes = cluster.most_room_bytes()
    return nsmallest(
        CANDIDATES if known else 0,
        (model for model in models if _may_start(cluster, model, room_bytes)),
        key=lambda model: (-model.demand.lasting_per_s(cluster.now), model.name not in known),
    )


def _may_start(cluster: SchedulerState, model: ModelState, room_bytes: int) -> bool:
    """A model with an `idle_timeout` is left out: its user wants it unloaded while unused."""
    if model.parts or cluster.now < model.ahead_at or not (reading := model.files.reading):
        return False
    if model.spec.floor or model.spec.idle_timeout is not None or model.failure:
        return False
    return any(
        DESCRIPTIONS[engine].capabilities.parks_on_gpu and shape.weight_bytes < room_bytes
        for engine, shape in reading.shapes.items()
    )


def _at_rest(ledger: Ledger) -> bool:
    return all(instance.phase in AT_REST for instance in ledger.instances.values())


def _suits(cluster: SchedulerState, model: ModelState, plan: Plan) -> bool:
    """Whether the model can park, is worth parking, needs no download, and its node is quiet."""
    placement, part = plan.placement, plan.placement.parts[0]
    if plan.victims or placement.degraded or not (part.gpus and placement.tiers):
        return False
    ledger, files = cluster.nodes[part.node], model.files.answers.get(part.node)
    if files is None or isinstance(files, str) or placement.launch.engine not in files.on_disk:
        return False
    if not _at_rest(ledger):
        return False
    ram = ledger.report.ram
    claimed_bytes = part.claims[RAM] + sum(i.claims.get(RAM, 0) for i in ledger.instances.values())
    modest = claimed_bytes <= UNASKED_RAM_SHARE * (ram.limit_bytes or ram.total_bytes)
    saved_s = placement.start_s - max(tier.wake_s for tier in placement.tiers)
    return saved_s >= WORTH_S and (modest or model.demand.lasting_per_s(cluster.now) > 0)
