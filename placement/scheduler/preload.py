"""Starting the models that are likely to be asked for, in idle time and room, and parking them.

Their first request then pays for a wake in place of a start. Until it is parked, such an instance
is hidden from the planner, and it is stopped as soon as anything else is ordered on its node.
"""

from heapq import nsmallest

from fit.engines import DESCRIPTIONS
from fit.plan import Plan, Victim
from fit.snapshot import RAM
from placement.protocol import orders
from placement.protocol.reports import AT_REST, COMING, TO_PARK, Phase
from placement.scheduler.ledger import Ledger
from placement.scheduler.model import ModelState
from placement.scheduler.plan_orders import carry_out
from placement.scheduler.plan_search import find_plan, fit_request
from placement.scheduler.state import SchedulerState

IDLE_S = 5.0
"""How long no request must have waited for an instance. It is also the time between reviews."""
WORTH_S = 10.0
"""A start must take this much longer than a wake."""
RETRY_S = 120.0
"""Between two tries for one model. It doubles each time, until the model is asked for."""
MOST_DOUBLINGS = 6
UNASKED_RAM_SHARE = 0.5
"""Of a node's RAM. Past it, only models that have been asked for in this run are started."""
CANDIDATES = 3


def start_ahead(cluster: SchedulerState) -> None:
    """Called on each tick."""
    under_way = [node for node, ledger in cluster.nodes.items() if ledger.ahead]
    for node in under_way:
        _follow_up(cluster, node)
    # Where nodes come and go, an instance that nobody asked for would keep a rented one.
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
            if not carry_out(cluster, model, plan, "Started ahead, in idle time, to be parked"):
                [cluster.nodes[plan.placement.parts[0].node].ahead] = model.parts
            return


def note_request(cluster: SchedulerState, model: ModelState) -> None:
    """A request waits for the model. If it is being started ahead, that becomes a usual start."""
    cluster.ahead_at = model.ahead_at = cluster.now + IDLE_S
    model.ahead_tries = 0
    for instance, parts in model.parts.items():
        for ledger in map(cluster.nodes.__getitem__, parts):
            if ledger.ahead == instance:
                ledger.ahead = None
                ledger.touch()


def _follow_up(cluster: SchedulerState, node: str) -> None:
    """Park the instance that was started ahead there, unless it has been asked for meanwhile."""
    ledger = cluster.nodes[node]
    instance = ledger.instances.get(ledger.ahead or "")
    if (
        instance is None
        or instance.arrived
        or instance.phase not in {Phase.READY, *COMING, *TO_PARK}
    ):
        ledger.ahead = None
        ledger.touch()
    elif instance.phase is Phase.READY:
        model = instance.placement.model
        drops = any(tier.drops_weights for tier in instance.placement.tiers)
        victim = Victim(id=instance.id, model=model, park=True, drops_weights=drops)
        cluster.order(node, orders.Evict(victims=(victim,)))


def _likely(cluster: SchedulerState) -> list[ModelState]:
    """The most asked for; then those that have run here before; then the catalogue's order.

    A Roost that has never served any of its models knows nothing of its users, and stays idle.
    """
    models = cluster.models.values()
    ran = {setup.files for setup in cluster.measurements.by_setup}
    known = {m.name for m in models if m.files.reading and m.files.reading.fingerprint in ran}
    room_bytes = max(
        (max(rooms.values(), default=0) for rooms in cluster.kinds.values()), default=0
    )
    return nsmallest(
        CANDIDATES if known else 0,
        (model for model in models if _may_start(cluster, model, room_bytes)),
        key=lambda model: (-model.demand.lasting_per_s(cluster.now), model.name not in known),
    )


def _may_start(cluster: SchedulerState, model: ModelState, room_bytes: int) -> bool:
    """With an `idle_timeout`, its user wants it gone while nobody asks for it."""
    if model.parts or cluster.now < model.ahead_at or not (reading := model.files.reading):
        return False
    if model.spec.floor or model.spec.idle_timeout is not None or model.failure:
        return False
    return any(
        DESCRIPTIONS[engine].abilities.parks_on_gpu and shape.weight_bytes < room_bytes
        for engine, shape in reading.shapes.items()
    )


def _at_rest(ledger: Ledger) -> bool:
    return all(instance.phase in AT_REST for instance in ledger.instances.values())


def _suits(cluster: SchedulerState, model: ModelState, plan: Plan) -> bool:
    """It can park, is worth parking, needs no download, and its node has nothing under way."""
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
