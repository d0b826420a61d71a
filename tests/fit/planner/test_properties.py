"""Random clusters, checked by an independent checker and against brute force."""

import os
import pickle
from dataclasses import replace
from math import inf

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fit import FitPolicy, Plan, Refusal, as_json, plan_fit, speed
from fit.estimate import estimate
from fit.launch import Engine, Launch
from fit.plan import Tier
from fit.snapshot import RAM
from fit.units import GiB
from roost.cli.plan_text import render
from tests.fit.planner import checker
from tests.support.clusters import ask, cluster, gguf, node, only, resident, safetensors

seeded = settings(
    max_examples=int(os.environ.get("ROOST_PLANNER_EXAMPLES", "200")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
# One draw for a whole cluster: a thousand small draws would take longer than the planning.
dice = st.randoms(use_true_random=True)


def random_resident(rng, name, node_name, pools, left, *, twins):
    """Takes its claims out of `left`, so that no pool holds more than it has."""
    chosen = rng.sample(pools, min(len(pools), rng.choice([1, 1, 1, 2])))
    sizes = {pool: left[pool] * rng.uniform(0.1, 0.9) for pool in chosen}
    sizes.setdefault(RAM, left[RAM] * rng.uniform(0.01, 0.1))
    parks_to = {pool: size * rng.uniform(0.05, 0.3) for pool, size in sizes.items()}
    if chosen != [RAM]:
        parks_to[RAM] = min(left[RAM], sum(sizes.values()))
    parked = rng.random() < 0.2
    for pool, size in (parks_to if parked else sizes).items():
        left[pool] -= size
    made = resident(
        "new" if twins and rng.random() < 0.08 else name,
        sizes,
        id=name,
        node=node_name,
        parks_to=parks_to if parked or rng.random() < 0.5 else None,
        parked=parked,
        context=rng.choice([4096, 16384]),
        start_s=rng.choice([None, 40.0]) or 2 + sum(sizes.values()),
        priority=rng.choice([0, 0, 0, 0, 0, 1]),
        pinned=not parked and rng.random() < 0.1,
        protected=rng.random() < 0.1,
        protected_s=5.0 if twins else 600.0,  # A short one is waited out to spare a dearer victim.
        drain_s=0 if parked else rng.choice([0, 0, 0, 3, 200]),
        idle_s=rng.uniform(0, 3000),
        requests_per_s=rng.choice([0, 0.001, 0.05]),
        cache_s=rng.choice([0, 0, 100]),
    )
    placement = made.placement
    if placement.tiers and placement.parts[0].gpus and rng.random() < 0.6:
        claims = {**placement.tiers[0].claims, RAM: placement.parts[0].claims[RAM]}
        dropped = Tier(claims, placement.wake_s * 4, 0.1, drops_weights=True)
        made = replace(made, placement=replace(placement, other_tier=dropped))
    taken = rng.choice([1, 1, 0.4, 0])
    return replace(made, seen={key: int(size * taken) for key, size in made.claims.items()})


def random_node(rng, name, *, most_gpus=4, most_residents=5, plain=False):
    unified = not plain and rng.random() < 0.1
    count = 0 if unified else rng.randint(int(plain), most_gpus)
    sizes = [rng.choice([8, 12, 24, 24, 48, 80]) for _ in range(count)]
    gpus = [(size, rng.choice([0, 0, 0, size * rng.random()])) for size in sizes]
    ram, others = rng.choice([16, 32, 64, 256]), rng.choice([0, 0, 10])
    left = {index: size - foreign for index, (size, foreign) in enumerate(gpus)} | {
        RAM: ram - others
    }
    residents = [
        random_resident(
            rng, f"{name}{at}", name, list(range(count)) or [RAM], left, twins=not plain
        )
        for at in range(rng.randint(0, most_residents))
    ]
    engines = None
    if not plain:
        gpus = [(size, None if rng.random() < 0.04 else foreign) for size, foreign in gpus]
        lacks = rng.choice(["gpu", "multi_gpu", "multi_node", "layer_offload", "expert_offload"])
        engines = only(Engine.LLAMA_CPP, **{lacks: False}) if rng.random() < 0.2 else None
    limit = ram * 0.8 if rng.random() < 0.2 else None
    return node(
        gpus, residents, name=name, ram=(ram, others), limit=limit, unified=unified, engines=engines
    )


def random_case(rng):
    snapshot = cluster(*(random_node(rng, name) for name in "abc"[: rng.randint(1, 3)]))
    size = rng.choice(["1b", "8b", "8b", "32b", "70b", "30b-moe"])
    own = [r.id for r in checker.residents_of(snapshot).values() if r.placement.model == "new"]
    request = ask(
        rng.choice([gguf, gguf, safetensors])(size),
        rng.choice([4096, 16384, (4096, 32768), (2000, 100_000)]),
        device=rng.choice(["auto"] * 5 + ["any", "cpu", "gpu"]),
        offload=rng.choice(["auto", "auto", "eager", "never"]),
        priority=rng.choice([0, 0, 1]),
        may_evict=rng.random() < 0.9,
        replaces=rng.choice([None, *own]),
        min_context=rng.choice([0, 0, 3000]),
        waiters=rng.choice([1, 1, 8]),
        requests_per_s=rng.choice([0, 0.1]),
    )
    policy = FitPolicy(parking=rng.random() < 0.8, split_across_nodes=rng.random() < 0.4)
    return snapshot, request, policy


@seeded
@given(dice)
def test_every_plan_fits_and_moves_only_victims_that_it_may_and_must(rng):
    snapshot, request, policy = random_case(rng)
    outcome = plan_fit(snapshot, request, policy)
    checker.check(snapshot, request, policy, outcome)
    assert pickle.loads(pickle.dumps(outcome)) == outcome
    assert request.model in render(as_json(outcome, snapshot, policy))


@seeded
@given(dice)
def test_the_order_of_the_input_changes_nothing(rng):
    snapshot, request, policy = random_case(rng)

    def shuffled(items):
        return tuple(rng.sample(list(items), len(items)))

    nodes = [
        replace(each, gpus=shuffled(each.gpus), residents=shuffled(each.residents))
        for each in shuffled(snapshot.nodes)
    ]
    other = replace(request, shapes=dict(shuffled(request.shapes.items())))
    assert plan_fit(cluster(*nodes), other, policy) == plan_fit(snapshot, request, policy)


@seeded
@given(dice)
def test_more_free_memory_never_turns_a_plan_into_a_refusal(rng):
    snapshot, request, policy = random_case(rng)

    def freer(pool, residents):
        if pool.free_bytes is None:
            return pool
        most = pool.total_bytes - sum(each.seen.get(pool.key, 0) for each in residents)
        gain = int((most - pool.free_bytes) * rng.choice([0, rng.random(), 1]))
        return replace(pool, free_bytes=pool.free_bytes + gain)

    nodes = [
        replace(
            each,
            ram=freer(each.ram, each.residents),
            gpus=tuple(freer(gpu, each.residents) for gpu in each.gpus),
        )
        for each in snapshot.nodes
    ]
    after = plan_fit(cluster(*nodes), request, policy)
    if isinstance(plan_fit(snapshot, request, policy), Plan):
        # A transient refusal is a short wait for a better plan.
        assert isinstance(after, Plan) or after.transient


@seeded
@given(dice)
def test_a_refusal_tells_the_truth_about_its_blockers_and_its_suggestion(rng):
    snapshot, request, policy = random_case(rng)
    refusal = plan_fit(snapshot, request, policy)
    if not isinstance(refusal, Refusal):
        return
    if refusal.kind == "never":
        emptied = [
            replace(
                each,
                residents=tuple(
                    replace(
                        r,
                        pinned=False,
                        protected=False,
                        priority=0,
                        placement=replace(r.placement, model=r.id),
                    )
                    for r in each.residents
                ),
            )
            for each in snapshot.nodes
        ]
        again = plan_fit(cluster(*emptied), replace(request, may_evict=True), policy)
        assert isinstance(again, Refusal)
    if refusal.transient:
        calm = [
            replace(each, residents=tuple(replace(r, protected=False) for r in each.residents))
            for each in snapshot.nodes
        ]
        assert isinstance(plan_fit(cluster(*calm), request, policy), Plan)
    if suggestion := refusal.suggestion:
        key, value = suggestion.key, suggestion.value
        if key == "policy.trusted_network":
            policy = replace(policy, split_across_nodes=True)
        else:
            change = dict.fromkeys(
                ["context_min", "context_max"] if key == "context" else [key], value
            )
            request = replace(request, rules=replace(request.rules, **change))
        followed = plan_fit(snapshot, request, policy)
        assert isinstance(followed, Plan) or followed.transient


def test_memory_that_another_program_gives_back_never_ends_an_offload_beside_a_pin():
    def placed(foreign):
        card = node([(24, foreign)], [resident("pin", {0: 4}, pinned=True)])
        return isinstance(plan_fit(cluster(card), ask(gguf("8b", "BF16"))), Plan)

    outcomes = [placed(foreign) for foreign in range(20, -1, -1)]
    assert outcomes == sorted(outcomes)
    assert outcomes.count(True) > 10


def packed_node(rng, gpus, each):
    """Full cards of small residents, where the greedy choice of victims is often not the best."""
    residents = []
    for gpu in range(gpus):
        shares = [rng.uniform(1, 4) for _ in range(each)]
        residents += [
            resident(
                f"m{gpu}-{at}",
                {gpu: 23 * share / sum(shares)},
                idle_s=rng.uniform(0, 300),
                drain_s=rng.choice([0, 0, 1]),
            )
            for at, share in enumerate(shares)
        ]
    return node([24] * gpus, residents)


@seeded
@given(dice)
def test_no_victim_can_be_spared_where_the_search_settles_early(rng):
    snapshot = cluster(packed_node(rng, rng.randint(2, 3), rng.randint(4, 14)))
    request = ask(gguf(rng.choice(["32b", "70b"])), rng.choice([4096, (4096, 65536)]))
    checker.check(snapshot, request, FitPolicy(), plan_fit(snapshot, request))


def whole_claims(shape, engine, each, layers_by_gpu):
    launch = Launch(engine=engine, context=4096, gpu_layers=tuple(layers_by_gpu.values()))
    footprint = estimate(shape, launch)
    sizes = zip(layers_by_gpu, footprint.gpus, strict=True)
    return {(each.name, RAM): footprint.host.total} | {
        (each.name, key): usage.total for key, usage in sizes
    }


@seeded
@given(dice)
def test_the_devices_and_victims_are_the_cheapest_that_brute_force_finds(rng):
    engine = rng.choice([Engine.LLAMA_CPP, Engine.VLLM])
    shapes = rng.choice([safetensors("3b"), safetensors("8b")])
    nodes = [random_node(rng, n, most_gpus=2, most_residents=3, plain=True) for n in "ab"]
    nodes = nodes if rng.random() < 0.5 else [random_node(rng, "a", most_residents=6, plain=True)]
    nodes = nodes if rng.random() < 0.7 else [packed_node(rng, 1, 7)]
    snapshot = cluster(*(replace(each, engines=only(engine, multi_gpu=False)) for each in nodes))
    request, policy = ask(shapes, offload="never", waiters=rng.choice([1, 5])), FitPolicy()
    shape, residents = shapes[engine], checker.residents_of(snapshot)
    layers = shape.layers + (engine is Engine.LLAMA_CPP)
    places = [whole_claims(shape, engine, n, {g.key: layers}) for n in nodes for g in n.gpus]

    rooms = checker.rooms_after(snapshot, policy, {})

    def in_the_way(instance, claims):
        """Only a parked model is stopped merely so that another can park."""
        victim = residents[instance]
        pools = checker.claims_of(victim.placement).keys() & claims.keys()
        return victim.parked or any(claims[pool] > rooms[pool] for pool in pools)

    def held_up_s(claims):
        """Requests to a GPU's parked models wait for half of a start there, on average."""
        start_s = speed.start_s(shape, Launch(engine=engine, context=4096, gpu_layers=(layers,)))
        gpus = {pool for pool in claims if pool[1] != RAM}
        parked = (
            r
            for r in residents.values()
            if r.parked and gpus & checker.claims_of(r.placement).keys()
        )
        return sum(r.requests_per_s for r in parked) * start_s**2 / 2

    least_s = least_allowed_s = inf
    for moves in checker.every_set_of_moves(snapshot, request, policy):
        moves_s = checker.moves_cost_s(residents, moves, request, policy)
        for claims in places if moves_s < least_allowed_s else ():
            cost_s = moves_s + held_up_s(claims)
            if cost_s < least_allowed_s and checker.fits(snapshot, policy, moves, claims):
                least_s = min(least_s, cost_s)
                if all(in_the_way(instance, claims) for instance in moves):
                    least_allowed_s = cost_s

    outcome = plan_fit(snapshot, request, policy)
    assert isinstance(outcome, Plan) == (least_s < inf)
    if isinstance(outcome, Plan):
        cost_s = outcome.cost.victims_s + outcome.cost.drain_s
        assert least_s - 1e-6 <= cost_s <= least_allowed_s + 1e-6


@seeded
@given(dice)
def test_a_split_is_found_whenever_some_division_of_the_layers_fits(rng):
    shapes = gguf(rng.choice(["8b", "32b", "30b-moe"]))
    shape, policy = shapes[Engine.LLAMA_CPP], FitPolicy()
    pooled = shape.weight_bytes / GiB * rng.uniform(1, 1.15) + 2.5
    share = rng.uniform(0.1, 0.9)
    each = node([(48, 48 - pooled * share), (48, 48 - pooled * (1 - share))])
    smaller, larger = sorted(each.gpus, key=lambda gpu: gpu.free_bytes)
    total = shape.layers + 1
    divisions = [{larger.key: total}]
    divisions += [{smaller.key: count, larger.key: total - count} for count in range(1, total)]
    possible = any(
        checker.fits(cluster(each), policy, {}, whole_claims(shape, Engine.LLAMA_CPP, each, layers))
        for layers in divisions
    )
    assert isinstance(plan_fit(cluster(each), ask(shapes, offload="never")), Plan) == possible
