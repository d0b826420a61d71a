"""Layers, experts and GPUs that the user fixes: obeyed, checked, and made room for."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fit import FitPolicy, Plan, Refusal, describe, plan_fit
from fit.launch import Engine
from tests.fit.planner.checker import check
from tests.fit.planner.test_scenarios import EIGHT_B, gpus, planned, victims
from tests.support.clusters import ask, cluster, gguf, node, resident, safetensors

MOE = gguf("30b-moe")


def test_fixed_layers_are_kept_though_all_would_fit():
    placement = planned(node([80]), ask(MOE, gpu_layers=40, cpu_moe=12)).placement
    assert (placement.launch.gpu_layers, placement.launch.cpu_moe) == ((40,), 12)
    assert (placement.offloaded, placement.degraded) == (True, False)


def test_more_layers_than_the_model_has_mean_all_and_a_dense_model_has_no_experts():
    placement = planned(node([24]), ask(EIGHT_B, gpu_layers=999, cpu_moe=999)).placement
    assert (placement.launch.gpu_layers, placement.launch.cpu_moe) == ((33,), 0)
    assert not placement.offloaded


def test_fixed_layers_choose_the_engine_that_can_keep_them():
    launch = planned(node([80]), ask(safetensors("8b"), gpu_layers=20)).placement.launch
    assert (launch.engine, launch.gpu_layers) == (Engine.LLAMA_CPP, (20,))


@pytest.mark.parametrize(
    ("shapes", "key", "value", "closer"),
    [(MOE, "cpu_moe", 4, -1), (gguf("32b"), "gpu_layers", 60, 1)],
)
def test_what_does_not_fit_is_refused_with_the_nearest_value_that_does(shapes, key, value, closer):
    refusal = planned(node([12]), ask(shapes, **{key: value}), Refusal)
    assert (refusal.kind, refusal.suggestion.key) == ("never", key)
    planned(node([12]), ask(shapes, **{key: refusal.suggestion.value}))
    planned(node([12]), ask(shapes, **{key: refusal.suggestion.value + closer}), Refusal)


@pytest.mark.parametrize("name", [1, "gpu1"])
def test_a_named_gpu_is_cleared_though_another_is_empty(name):
    plan = planned(node([24, 24], [resident("old", {1: 23})]), ask(EIGHT_B, gpus=(name,)))
    assert (gpus(plan), victims(plan)) == (["gpu1"], ["old"])


def test_every_named_gpu_is_used_and_an_offload_stays_on_them():
    assert sorted(gpus(planned(node([24] * 3), ask(EIGHT_B, gpus=(2, 0))))) == ["gpu0", "gpu2"]
    plan = planned(node([80, 12]), ask(gguf("32b"), gpus=(1,)))
    assert (gpus(plan), plan.placement.offloaded) == (["gpu1"], True)


def test_only_a_node_that_has_the_named_gpus_is_chosen():
    plan = planned([node([80]), node([24, 24], name="b")], ask(EIGHT_B, gpus=(1,)))
    assert plan.placement.parts[0].node == "b"
    refusal = planned(node([24, 24]), ask(EIGHT_B, gpus=(1, 2), device="gpu"), Refusal)
    assert "no node has the GPUs of `gpus: [1, 2]`" in describe(refusal)


def test_a_pinned_model_on_a_named_gpu_is_named_as_the_blocker():
    card = node([24, 24], [resident("kept", {1: 23.4}, pinned=True)])
    assert planned(card, ask(EIGHT_B, gpus=(0, 1)), Refusal).blockers == ("kept",)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from([8, 24]), st.sampled_from([0, 7.9, None])), max_size=3),
    st.booleans(),
    st.sampled_from([EIGHT_B, MOE, safetensors("8b")]),
    st.none() | st.integers(3, 60),
    st.none() | st.integers(0, 60),
    st.lists(st.integers(0, 2), unique=True),
)
def test_any_plan_obeys_what_is_fixed(cards, pinned, shapes, gpu_layers, cpu_moe, named):
    residents = (
        [resident("old", {0: 6}, pinned=pinned)] if cards[:1] in ([(8, 0)], [(24, 0)]) else []
    )
    snapshot = cluster(node(cards, residents))
    fixed = {"gpu_layers": gpu_layers, "cpu_moe": cpu_moe, "gpus": tuple(named)}
    request = ask(shapes, (2048, 8192), device="gpu", **fixed)
    outcome = plan_fit(snapshot, request)
    check(snapshot, request, FitPolicy(), outcome)
    if isinstance(outcome, Plan):
        launch = outcome.placement.launch
        layers = shapes[launch.engine].layers + (launch.engine is not Engine.VLLM)
        assert not named or sorted(gpus(outcome)) == [f"gpu{index}" for index in sorted(named)]
        if request.rules.fixes_layers:
            assert sum(launch.gpu_layers) == min(gpu_layers or layers, layers)
            assert launch.cpu_moe == (min(cpu_moe or 0, 48) if shapes is MOE else 0)
