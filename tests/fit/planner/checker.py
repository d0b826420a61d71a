"""Checks an outcome against the rules alone, with none of the planner's code but the estimator."""

from itertools import product
from math import inf

from fit import Plan
from fit.estimate import estimate, launch_problem
from fit.launch import Engine
from fit.room import headroom_bytes
from fit.snapshot import RAM

KEEP, PARK, DROP, STOP = "keep", "park", "drop", "stop"


def move_of(victim):
    return (DROP if victim.drops_weights else PARK) if victim.park else STOP


def tiers_of(resident):
    return {DROP if tier.drops_weights else PARK: tier for tier in resident.placement.tiers}


def residents_of(snapshot):
    return {resident.id: resident for node in snapshot.nodes for resident in node.residents}


def rooms_after(snapshot, policy, moves):
    """By (node, key): the room once `moves` are done, worked out from a hypothetical sample."""
    rooms = {}
    for node in snapshot.nodes:
        for pool in (node.ram, *(() if node.unified else node.gpus)):
            if pool.free_bytes is None:
                rooms[node.name, pool.key] = -inf
                continue
            free, untaken, claimed = pool.free_bytes, 0, 0
            for resident in node.residents:
                claim, seen = resident.claims.get(pool.key, 0), resident.seen.get(pool.key, 0)
                move = moves.get(resident.id, KEEP)
                if move != KEEP:
                    free, seen = free + seen, 0
                    claim = 0 if move == STOP else tiers_of(resident)[move].claims.get(pool.key, 0)
                untaken += max(0, claim - seen)
                claimed += claim
            headroom = headroom_bytes(pool, policy)
            limit = inf if pool.limit_bytes is None else pool.limit_bytes
            rooms[node.name, pool.key] = min(free - headroom - untaken, limit - claimed)
    return rooms


def claims_of(placement):
    return {(p.node, key): size for p in placement.parts for key, size in p.claims.items()}


def fits(snapshot, policy, moves, claims, woken=None):
    """Every pool takes what is added to it, by the newcomer or by a victim that parks."""
    before = rooms_after(snapshot, policy, {})
    rooms = rooms_after(snapshot, policy, moves)
    for pool, room in rooms.items():
        need = claims.get(pool, 0)
        if woken and pool[0] == woken.placement.parts[0].node:
            need -= woken.claims.get(pool[1], 0)
        if room < (need if need > 0 else min(0, before[pool])):
            return False
    return True


def gives_way(resident, request):
    parked_twin = resident.placement.model == request.model and resident.parked
    return resident.id == request.replaces or (parked_twin and not resident.protected)


def may_move(resident, request):
    return request.may_evict and not (
        resident.pinned
        or resident.protected
        or resident.priority > request.rules.priority
        or resident.placement.model == request.model
    )


def ways_to_park(resident, policy):
    return tuple(tiers_of(resident)) if policy.parking and not resident.parked else ()


def check(snapshot, request, policy, outcome):
    residents = residents_of(snapshot)
    if not isinstance(outcome, Plan):
        names = {r.placement.model for r in residents.values() if not may_move(r, request)}
        assert set(outcome.blockers) <= names
        assert bool(outcome.blockers) == (outcome.kind == "blocked")
        assert outcome.obstacle or outcome.need_bytes > outcome.room_bytes
        return
    for plan in (outcome, *outcome.runners_up):
        check_plan(snapshot, request, policy, plan, residents)


def check_plan(snapshot, request, policy, plan, residents):
    moves = {victim.id: move_of(victim) for victim in plan.victims}
    claims, woken = claims_of(plan.placement), residents.get(plan.wakes)
    assert len(moves) == len(plan.victims), "a victim is promised twice"
    assert fits(snapshot, policy, moves, claims, woken)
    for instance, move in moves.items():
        resident = residents[instance]
        if gives_way(resident, request):
            assert move == STOP
            assert woken is None
            continue
        assert may_move(resident, request)
        assert move in (STOP, *ways_to_park(resident, policy))
        spared = {other: move for other, move in moves.items() if other != instance}
        assert not fits(snapshot, policy, spared, claims, woken), f"{instance} could be spared"
    if woken:
        assert woken.parked
        assert plan.placement == woken.placement
    else:
        check_launch(snapshot, request, policy, plan.placement)


def check_launch(snapshot, request, policy, placement):
    launch, rules = placement.launch, request.rules
    shape = request.shapes[launch.engine]
    nodes = {node.name: node for node in snapshot.nodes}
    assert launch_problem(shape, launch) is None
    assert max(rules.context_min, request.min_context) <= launch.context <= rules.context_max
    assert len(placement.parts) == 1 or policy.split_across_nodes

    footprint = estimate(shape, launch)
    wanted = {(placement.parts[0].node, RAM): footprint.host.total}
    devices = [
        (part.node, RAM if nodes[part.node].unified else key)
        for at, part in enumerate(placement.parts)
        for key in part.gpus or [RAM][:at]
    ]
    for pool, usage in zip(devices, footprint.gpus, strict=True):
        wanted[pool] = wanted.get(pool, 0) + usage.total
    assert all(claims_of(placement)[pool] >= size for pool, size in wanted.items())

    on_gpu = any(part.gpus for part in placement.parts)
    any_gpu = any(node.gpus for node in snapshot.nodes)
    assert rules.device == "any" or on_gpu == {"gpu": True, "cpu": False}.get(rules.device, any_gpu)
    partial = launch.engine is not Engine.VLLM and sum(launch.gpu_layers) <= shape.layers
    offloaded = on_gpu and bool(partial or launch.cpu_moe or launch.cpu_offload_bytes)
    assert placement.offloaded == offloaded
    assert not offloaded or rules.offload != "never" or rules.fixes_layers
    for part in placement.parts:
        node = nodes[part.node]
        capabilities = node.engines[launch.engine]
        assert capabilities.gpu if part.gpus else capabilities.cpu
        assert len(part.gpus) < 2 or capabilities.multi_gpu
        assert len(placement.parts) < 2 or capabilities.multi_node
        assert not launch.cpu_moe or capabilities.expert_offload
        assert not (on_gpu and partial) or capabilities.layer_offload
        if node.unified and part.gpus:
            assert not offloaded
            assert all(tier.drops_weights and {*tier.claims} == {RAM} for tier in placement.tiers)


def moves_cost_s(residents, moves, request, policy):
    """The documented price of a set of victims."""
    total = drain = 0.0
    for instance, move in moves.items():
        resident = residents[instance]
        placement, horizon = resident.placement, policy.horizon_s
        returns = horizon * resident.requests_per_s + 0.5 * horizon / (resident.idle_s + horizon)
        cache = resident.cache_s * returns / (1 + returns)
        if tier := tiers_of(resident).get(move):
            total += returns * tier.wake_s + request.waiters * tier.park_s
            total += cache if placement.parts[0].gpus else 0
        else:
            total += returns * (placement.start_s - resident.parked * placement.wake_s) + cache
            if placement.parts[0].gpus and placement.tiers:
                slowest_wake = max(tier.wake_s for tier in placement.tiers)
                total += returns * 6 * max(0, placement.start_s - slowest_wake)
        total += 0.001
        drain = max(drain, request.waiters * resident.drain_s)
    return total + drain


def every_set_of_moves(snapshot, request, policy):
    residents = [r for r in residents_of(snapshot).values() if may_move(r, request)]
    options = [(KEEP, STOP, *ways_to_park(r, policy)) for r in residents]
    for chosen in product(*options):
        yield {r.id: move for r, move in zip(residents, chosen, strict=True) if move != KEEP}
