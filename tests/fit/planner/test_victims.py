"""Parking, waking, replacing, and who may be moved."""

import gc
from dataclasses import replace

import pytest

from fit import FitPolicy, Plan, as_json, plan_fit
from fit.launch import Engine, Measured
from fit.plan import Part
from fit.room import room_bytes
from fit.snapshot import RAM
from fit.units import GiB
from roost.cli.plan_text import render
from tests.fit.planner.checker import check
from tests.support.clusters import ask, cluster, gguf, gpu_need, node, resident, safetensors

VLLM = safetensors("8b")
LLAMA = gguf("8b")


def outcome_of(nodes, request, policy=FitPolicy()):  # noqa: B008
    outcome = plan_fit(cluster(*nodes), request, policy)
    check(cluster(*nodes), request, policy, outcome)
    return outcome


def moves(plan):
    return [(victim.id, "park" if victim.park else "stop") for victim in plan.victims]


def sleeper(name, gpu=0, **state):
    """A vLLM engine, which parks its weights in RAM."""
    state = {"requests_per_s": 0.01} | state
    return resident(name, {gpu: 18, RAM: 5}, parks_to={gpu: 1.5, RAM: 20}, start_s=38, **state)


def test_room_counts_what_a_load_has_claimed_but_not_yet_taken():
    (gpu,) = node([(24, 6)], [resident("loading", {0: 10}, seen={"gpu0": 4 * GiB})]).gpus
    assert room_bytes(gpu, [(10 * GiB, 4 * GiB)], FitPolicy(gpu_headroom_bytes=0)) == 8 * GiB


def test_a_victim_that_will_be_back_is_parked_if_ram_and_the_policy_allow():
    def card(ram, **state):
        return [node([24], [sleeper("old", **state)], ram=ram)]

    assert moves(outcome_of(card(64), ask(VLLM))) == [("old", "park")]
    assert moves(outcome_of(card(24), ask(VLLM))) == [("old", "stop")]
    assert moves(outcome_of(card(64), ask(VLLM), FitPolicy(parking=False))) == [("old", "stop")]
    forgotten = card(64, requests_per_s=0, idle_s=86_400)
    assert moves(outcome_of(forgotten, ask(VLLM))) == [("old", "stop")]


def test_a_cold_parked_model_is_stopped_to_make_ram_for_a_warmer_one_to_park():
    residents = [sleeper("a-warm"), sleeper("cold", parked=True, requests_per_s=0)]
    plan = outcome_of([node([24], residents, ram=40)], ask(VLLM))
    assert moves(plan) == [("cold", "stop"), ("a-warm", "park")]

    residents[1] = replace(residents[1], priority=1)
    assert moves(outcome_of([node([24], residents, ram=40)], ask(VLLM))) == [("a-warm", "stop")]


def test_a_parked_gpu_engine_moves_its_weights_to_ram():
    vllm = outcome_of([node([24])], ask(VLLM)).placement.parts[0]
    assert vllm.parked_claims["gpu0"] < 2 * GiB
    assert vllm.parked_claims[RAM] - vllm.claims[RAM] >= VLLM[Engine.VLLM].weight_bytes
    assert outcome_of([node([24])], ask(LLAMA)).placement.parts[0].parked_claims is None


@pytest.mark.parametrize("engine", [Engine.LLAMA_CPP, Engine.LLAMA_CPP_PYTHON])
def test_a_parked_cpu_engine_keeps_all_but_its_mapped_weights(engine):
    shapes = gguf("8b", "Q4_0")
    weights = shapes[engine].weight_bytes
    plain, repacked = (
        outcome_of([node()], ask(shapes, engine=engine, repack=repack)).placement
        for repack in (False, True)
    )
    ready, parked = plain.parts[0].claims[RAM], plain.parts[0].parked_claims[RAM]
    assert parked == ready - weights
    assert repacked.parts[0].parked_claims[RAM] > parked + 0.8 * weights
    assert plain.park_s == 0 < repacked.wake_s < plain.wake_s < plain.start_s


def test_an_instant_wake_and_untouched_pages_do_not_cheapen_a_parked_cpu_engine():
    first = outcome_of([node()], ask(LLAMA)).placement
    seen = Measured(parked_host_bytes=1, wake_s=0.0, park_s=0.0)
    assert outcome_of([node()], ask(LLAMA, measured={first.launch: seen})).placement == first


def test_a_parked_instance_is_woken_and_needs_only_what_it_gave_back():
    parked = resident("new", {RAM: 5}, parks_to={RAM: 1}, parked=True)
    neighbour = resident("neighbour", {RAM: 5})
    plan = outcome_of([node([], [parked, neighbour], limit=10)], ask(LLAMA))
    assert (plan.wakes, plan.placement, plan.victims) == ("new", parked.placement, ())

    plan = outcome_of([node([], [parked, neighbour], limit=9.9)], ask(LLAMA))
    assert (plan.wakes, moves(plan)) == ("new", [("neighbour", "stop")])


def test_under_a_ram_cap_the_bars_show_the_models_share_alone():
    snapshot = cluster(node([], [resident("old", {RAM: 4})], ram=512, limit=8))
    text = render(as_json(plan_fit(snapshot, ask(LLAMA)), snapshot))
    assert "512.00 GiB, of which models may use 8.00 GiB" in text
    assert f"before [{'A' * 20}{'.' * 20}]" in text


def test_a_parked_instance_too_small_for_the_prompt_gives_way_to_a_new_one():
    parked = resident("new", {RAM: 5}, parks_to={RAM: 1}, parked=True, context=4096)
    plan = outcome_of([node([], [parked])], ask(LLAMA, (4096, 16384), min_context=9000))
    assert (plan.wakes, moves(plan)) == (None, [("new", "stop")])


@pytest.mark.parametrize(("protected_s", "waits"), [(2, True), (300, False)])
def test_a_short_wait_for_a_wake_beats_a_cold_start_elsewhere(protected_s, waits):
    in_its_turn = sleeper("other", protected=True, protected_s=protected_s)
    outcome = outcome_of([node([24, 24], [sleeper("new", parked=True), in_its_turn])], ask(VLLM))
    if waits:
        assert (outcome.transient, outcome.blockers) == (True, ("other",))
    else:
        assert (outcome.placement.parts[0].gpus, moves(outcome)) == (("gpu1",), [("new", "stop")])


@pytest.mark.parametrize("state", [{"protected": True}, {"drain_s": 6}], ids=str)
def test_a_short_wait_is_no_reason_to_shrink_the_context(state):
    neighbour = resident("neighbour", {0: 23.5 - gpu_need(LLAMA, 4096)}, idle_s=3000, **state)
    outcome = outcome_of([node([24], [neighbour])], ask(LLAMA, (4096, 32768)))
    if isinstance(outcome, Plan):
        assert (outcome.placement.launch.context, outcome.cost.drain_s) == (32768, 6)
    else:
        assert outcome.transient


def test_a_long_wait_is_a_reason_to_shrink_the_context():
    neighbour = resident("neighbour", {0: 23.5 - gpu_need(LLAMA, 4096)}, drain_s=600)
    plan = outcome_of([node([24], [neighbour])], ask(LLAMA, (4096, 32768)))
    assert (plan.placement.launch.context, plan.victims) == (4096, ())


def test_a_request_that_may_not_evict_moves_only_the_instance_that_it_replaces():
    own = resident("new", {0: 5}, id="new-1", pinned=True)
    request = ask(LLAMA, 32768, may_evict=False, replaces="new-1")
    roomy = node([24], [own, resident("other", {0: 23 - gpu_need(LLAMA, 32768)})])
    assert moves(outcome_of([roomy], request)) == [("new-1", "stop")]

    tight = node([24], [own, resident("other", {0: 18})])
    refusal = outcome_of([tight], request)
    assert (refusal.blockers, refusal.transient) == (("other",), False)


def test_a_resident_on_two_nodes_is_one_victim_and_frees_both():
    def share(name):
        made = resident("wide", {0: 22}, node=name)
        parts = tuple(Part(node=each, gpus=("gpu0",), claims=made.claims) for each in "ab")
        return replace(made, placement=replace(made.placement, parts=parts))

    nodes = [node([24], [share(name)], name=name) for name in "ab"]
    policy = FitPolicy(split_across_nodes=True)
    plan = outcome_of(nodes, ask(gguf("70b"), offload="never"), policy)
    assert (len(plan.placement.parts), moves(plan)) == (2, [("wide", "stop")])


def test_among_a_hundred_nodes_the_one_cheap_victim_is_found():
    def full(number):
        name, rate = f"n{number}", 0 if number == 73 else 0.1
        return node([24], [resident(name, {0: 23}, node=name, requests_per_s=rate)], name=name)

    assert moves(outcome_of([full(number) for number in range(100)], ask(LLAMA))) == [
        ("n73", "stop")
    ]
    assert gc.isenabled()


def test_thousands_of_residents_in_one_pool_still_give_the_fewest_victims():
    residents = [resident(f"m{at:04}", {RAM: 0.1}, idle_s=at) for at in range(2000)]
    plan = plan_fit(cluster(node([], residents, ram=201)), ask(LLAMA))
    wanted = -(-plan.placement.parts[0].claims[RAM] // residents[0].claims[RAM])
    assert [victim.id for victim in plan.victims] == [each.id for each in residents[-wanted:]]
