"""Situations in which other schedulers went wrong. Sizes are GiB, and 0.5 of a GPU is headroom."""

import pytest

from fit import FitPolicy, Plan, Refusal, describe, plan_fit
from fit.estimate import estimate
from fit.launch import Engine
from fit.snapshot import RAM
from fit.units import GiB
from tests.fit.planner.checker import check
from tests.support.clusters import ask, cluster, gguf, gpu_need, node, resident, safetensors

EIGHT_B = gguf("8b")
NEED = gpu_need(EIGHT_B)


def planned(nodes, request, expected=Plan):
    snapshot = cluster(*nodes) if isinstance(nodes, list) else cluster(nodes)
    outcome = plan_fit(snapshot, request)
    assert isinstance(outcome, expected), describe(outcome)
    check(snapshot, request, FitPolicy(), outcome)
    return outcome


def victims(plan):
    return [victim.model for victim in plan.victims]


def gpus(plan):
    return [gpu for part in plan.placement.parts for gpu in part.gpus]


def test_an_empty_gpu_beside_a_full_one_costs_no_victim():
    plan = planned(node([24, 24], [resident("old", {0: 23}, idle_s=86_400)]), ask(EIGHT_B))
    assert (victims(plan), gpus(plan)) == ([], ["gpu1"])


def test_a_resident_of_higher_priority_is_never_the_victim():
    precious = resident("precious", {0: 22}, priority=100, idle_s=86_400)
    refusal = planned(node([24], [precious]), ask(EIGHT_B), Refusal)
    assert (refusal.kind, refusal.blockers, refusal.transient) == ("blocked", ("precious",), False)

    popular = resident("popular", {1: 22}, requests_per_s=10)
    assert victims(planned(node([24, 24], [precious, popular]), ask(EIGHT_B))) == ["popular"]
    assert victims(planned(node([24], [precious]), ask(EIGHT_B, priority=100))) == ["precious"]


def test_the_unpopular_model_goes_though_it_was_used_last():
    popular = resident("popular", {0: 11}, idle_s=2, requests_per_s=100_000 / 86_400)
    unpopular = resident("unpopular", {0: 11}, idle_s=1, requests_per_s=1 / 86_400)
    assert victims(planned(node([24], [popular, unpopular]), ask(EIGHT_B))) == ["unpopular"]


def test_a_small_victim_is_enough_for_a_small_shortfall():
    card = 22 + 2 + 0.5 + NEED - 1
    residents = [resident("large", {0: 22}, idle_s=70), resident("small", {0: 2}, idle_s=60)]
    assert victims(planned(node([card], residents), ask(EIGHT_B))) == ["small"]


@pytest.mark.parametrize("offload", ["auto", "eager"])
def test_a_few_seconds_wait_beats_loading_six_of_32_layers(offload):
    shapes = gguf("8b", "BF16")
    request = ask(shapes, offload=offload, min_gpu_share=0.1)
    pinned = node([24], [resident("only", {0: 19}, pinned=True)])
    instead = planned(pinned, ask(shapes, offload="eager", min_gpu_share=0.1))
    assert 5 <= sum(instead.placement.launch.gpu_layers) <= 8

    plan = planned(node([24], [resident("only", {0: 19}, drain_s=4, idle_s=0)]), request)
    assert (victims(plan), plan.placement.degraded, plan.cost.drain_s) == (["only"], False, 4)

    in_its_turn = node([24], [resident("only", {0: 19}, protected=True)])
    refusal = planned(in_its_turn, request, Refusal)
    assert (refusal.transient, refusal.blockers) == (True, ("only",))


def test_short_by_a_hundredth_it_shrinks_only_as_far_as_needed():
    full = gpu_need(EIGHT_B, 32768)
    neighbour = resident("neighbour", {0: 23.5 - full + 0.01})
    plan = planned(node([24], [neighbour]), ask(EIGHT_B, (8192, 32768)))
    assert victims(plan) == []
    assert (plan.placement.launch.context, plan.placement.degraded) == (32768 - 256, True)


def test_once_a_victim_makes_room_anyway_it_takes_the_full_context():
    least = gpu_need(EIGHT_B, 8192)
    neighbour = resident("neighbour", {0: 23.5 - least + 0.01})
    plan = planned(node([24], [neighbour]), ask(EIGHT_B, (8192, 32768)))
    assert victims(plan) == ["neighbour"]
    assert (plan.placement.launch.context, plan.placement.degraded) == (32768, False)


def test_a_model_that_can_never_fit_at_its_context_unloads_nothing():
    card = node([24], [resident("innocent", {0: 10})])
    refusal = planned(card, ask(gguf("32b"), 131072, offload="never"), Refusal)
    assert (refusal.kind, refusal.blockers) == ("never", ())
    assert refusal.need_bytes == pytest.approx(gpu_need(gguf("32b"), 131072) * GiB)
    assert refusal.room_bytes == 23.5 * GiB

    assert refusal.suggestion.key == "context"
    nearest = refusal.suggestion.value
    planned(card, ask(gguf("32b"), nearest, offload="never"))
    planned(card, ask(gguf("32b"), nearest + 256, offload="never"), Refusal)


@pytest.mark.parametrize("gpu", [(24, None), (0, None)], ids=["free memory", "the whole driver"])
def test_nothing_is_loaded_on_unknown_memory(gpu):
    refusal = planned(node([gpu]), ask(EIGHT_B), Refusal)
    assert refusal.kind == "unknown"
    assert "could not be read on a" in describe(refusal)
    assert gpus(planned(node([gpu, 24]), ask(EIGHT_B))) == ["gpu1"]


def test_kv_and_non_expert_tensors_get_the_gpu_before_experts():
    shapes = gguf("30b-moe", "Q8_0")
    shape = shapes[Engine.LLAMA_CPP]
    plan = planned(node([24]), ask(shapes, 65536))
    launch = plan.placement.launch
    footprint = estimate(shape, launch)
    assert (footprint.gpus[0].kv, footprint.host.kv) == (6 * GiB, 0)
    assert launch.gpu_layers == (shape.layers + 1,)
    assert 0 < launch.cpu_moe < shape.layers
    one_layers_experts = shape.expert_bytes / shape.layers
    assert 23.5 * GiB - one_layers_experts < footprint.gpus[0].total <= 23.5 * GiB


def test_unequal_cards_are_split_by_each_ones_own_room():
    shapes = gguf("70b")
    plan = planned(node([(24, 4), 24]), ask(shapes, 4096))
    claims = plan.placement.parts[0].claims
    assert not plan.placement.offloaded
    assert 41 * GiB < claims["gpu0"] + claims["gpu1"] <= 43 * GiB
    assert claims["gpu0"] <= 19.5 * GiB < claims["gpu1"] <= 23.5 * GiB


@pytest.mark.parametrize("taken", [(0, 1, 2, 3), (0, 2, 5, 7)])
def test_cards_filled_by_another_container_are_left_alone(taken):
    cards = [(80, 79 if index in taken else 0) for index in range(8)]
    plan = planned(node(cards, ram=1024), ask(safetensors("70b"), 400_000))
    assert gpus(plan) == [f"gpu{index}" for index in range(8) if index not in taken]
    assert plan.placement.launch.tensor_parallel == 4


@pytest.mark.parametrize(("running", "asked"), [("1b", "32b"), ("32b", "1b")])
def test_two_models_share_a_roomy_cpu_server(running, asked):
    first = planned(node(ram=498), ask(gguf(running), 32768)).placement.parts[0].claims[RAM]
    server = node([], [resident(running, {RAM: first / GiB}, idle_s=86_400)], ram=498)
    plan = planned(server, ask(gguf(asked), 32768))
    assert (victims(plan), plan.placement.degraded) == ([], False)


def test_a_pin_in_the_way_is_named():
    residents = [
        resident("in-the-way", {0: 14}, pinned=True),
        resident("harmless-pin", {0: 0.5}, pinned=True),
        resident("movable", {0: 4}),
    ]
    refusal = planned(node([24], residents), ask(gguf("8b", "BF16")), Refusal)
    assert (refusal.kind, refusal.blockers) == ("blocked", ("in-the-way",))
    assert refusal.room_bytes == 9 * GiB
    assert "in-the-way (pinned)" in describe(refusal)
    assert (refusal.suggestion.key, refusal.suggestion.value) == ("offload", "eager")


def test_a_70b_in_bf16_is_refused_at_once_on_unified_memory():
    refusal = planned(node(ram=120, unified=True), ask(safetensors("70b")), Refusal)
    assert refusal.kind == "never"
    assert (refusal.need_bytes > 131 * GiB, refusal.room_bytes) == (True, 119 * GiB)
    assert "119.00 GiB" in describe(refusal)


def test_a_32b_gets_the_rest_as_kv_less_headroom_for_the_desktop():
    desktop = node(ram=(120, 6), unified=True)
    plan = planned(desktop, ask(safetensors("32b"), (8192, 1_000_000)))
    (part,) = plan.placement.parts
    assert list(part.claims) == [RAM]
    assert 112.9 * GiB < part.claims[RAM] <= 113 * GiB
    assert estimate(safetensors("32b")[Engine.VLLM], plan.placement.launch).gpus[0].kv > 40 * GiB
    assert [tier.drops_weights for tier in plan.placement.tiers] == [True]
    assert part.parked_claims[RAM] < 8 * GiB


def test_a_context_that_took_40_minutes_to_build_counts_in_the_victims_cost():
    def pair(cache_s):
        agent = resident("agent", {0: 11}, idle_s=600, cache_s=cache_s)
        return node([24], [agent, resident("chat", {0: 11}, idle_s=5, requests_per_s=0.02)])

    assert victims(planned(pair(0), ask(EIGHT_B))) == ["agent"]
    assert victims(planned(pair(2400), ask(EIGHT_B))) == ["chat"]


def test_parking_on_a_cpu_keeps_the_context_and_so_costs_little():
    agent = resident("agent", {RAM: 12}, parks_to={RAM: 3}, cache_s=2400)
    chat = resident("chat", {RAM: 12}, requests_per_s=0.02)
    plan = planned(node([], [agent, chat], ram=26), ask(EIGHT_B))
    assert [(victim.model, victim.park) for victim in plan.victims] == [("agent", True)]
