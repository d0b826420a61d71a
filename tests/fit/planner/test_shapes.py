"""Which engine, devices and settings a launch gets."""

import platform
from dataclasses import replace

import pytest

from fit import FitPolicy, Plan, Snapshot, describe, plan_fit
from fit.estimate import estimate
from fit.launch import Engine, Measured
from fit.planner.sizing import context_band
from fit.request import ModelRules
from fit.shape import Projector
from fit.snapshot import RAM, CpuSpeed, GpuSpeed, Speeds
from fit.units import GiB, MiB
from tests.fit.planner.checker import check
from tests.support.clusters import ask, cluster, gguf, gpu_need, node, only, resident, safetensors

TRUSTED = FitPolicy(split_across_nodes=True)
LLAMA = Engine.LLAMA_CPP


def placed(nodes, request, policy=FitPolicy()):  # noqa: B008
    snapshot = cluster(*nodes)
    plan = plan_fit(snapshot, request, policy)
    assert isinstance(plan, Plan), describe(plan)
    check(snapshot, request, policy, plan)
    return plan.placement


@pytest.mark.parametrize(
    ("train", "rules", "band"),
    [
        (131072, {}, (4096, 32768)),
        (8192, {}, (4096, 8192)),
        (2048, {}, (2048, 2048)),
        (131072, {"context_min": 65536}, (65536, 65536)),
        (131072, {"context_max": 1024}, (1024, 1024)),
    ],
)
def test_an_unset_end_of_the_context_band_stays_within_the_training_context(train, rules, band):
    shape = replace(gguf("1b")[LLAMA], train_context=train)
    assert context_band(shape, ModelRules(**rules)) == band


@pytest.mark.parametrize(
    ("shapes", "host", "settings", "engine"),
    [
        (gguf("3b"), node([24]), {}, LLAMA),
        (safetensors("3b"), node([24]), {}, Engine.VLLM),
        (safetensors("3b"), node([24], engines=only(LLAMA)), {}, LLAMA),
        (safetensors("3b"), node(), {}, LLAMA),
        (safetensors("3b"), node([24]), {"kv_type": "q8_0"}, LLAMA),
        (gguf("3b"), node([24]), {"engine": Engine.LLAMA_CPP_PYTHON}, Engine.LLAMA_CPP_PYTHON),
    ],
)
def test_the_engine_follows_the_files_and_the_node(shapes, host, settings, engine):
    launch = placed([host], ask(shapes, **settings)).launch
    assert launch.engine is engine
    assert launch.slots == (1 if engine is Engine.LLAMA_CPP_PYTHON else 4)


@pytest.mark.parametrize(
    ("nodes", "settings", "obstacle", "words"),
    [
        ([node([24], engines=only(LLAMA, gpu=False))], {}, "cpu_only_build", "roost doctor --fix"),
        ([node()], {"device": "gpu"}, "no_gpu", "no node has a GPU"),
        ([node(engines=only(Engine.LLAMA_CPP_PYTHON))], {}, "no_engine", "has llama.cpp"),
        ([node()], {"nodes": frozenset()}, "no_files", "its files"),
        ([node()], {"kv_type": "q8_0", "flash_attn": False}, "bad_launch", "flash attention"),
        ([node()], {"min_context": 5000}, "prompt_too_long", "5000"),
        ([], {}, "no_nodes", "no node has reported"),
    ],
)
def test_a_refusal_that_is_not_about_room_says_what_it_is_about(nodes, settings, obstacle, words):
    refusal = plan_fit(Snapshot(nodes=tuple(nodes)), ask(gguf("1b"), **settings))
    assert (refusal.kind, refusal.obstacle) == ("never" if nodes else "unknown", obstacle)
    assert words in describe(refusal)


def test_only_device_any_falls_back_to_the_cpu():
    nodes = [node([24], [resident("pin", {0: 23}, pinned=True)]), node(name="b")]
    refusal = plan_fit(cluster(*nodes), ask(gguf("8b")))
    assert (refusal.suggestion.key, refusal.suggestion.value) == ("device", "any")
    placement = placed(nodes, ask(gguf("8b"), device="any"))
    assert (placement.launch.gpu_layers, placement.degraded) == ((), True)
    assert placed([node([24])], ask(gguf("8b"), device="any")).launch.gpu_layers


def test_eager_offload_spares_a_popular_victim_and_auto_does_not():
    shapes = gguf("8b")
    card = cluster(node([24], [resident("hot", {0: 24 - gpu_need(shapes)}, requests_per_s=1)]))
    eager, auto = (plan_fit(card, ask(shapes, offload=mode)) for mode in ("eager", "auto"))
    assert (eager.placement.offloaded, eager.victims) == (True, ())
    assert (auto.placement.offloaded, len(auto.victims)) == (False, 1)


def test_an_offload_evicts_the_idle_model_and_spares_the_popular_one():
    residents = [resident("hot", {0: 6}, requests_per_s=5), resident("idle", {0: 6}, idle_s=9000)]
    plan = plan_fit(cluster(node([24], residents)), ask(gguf("70b")))
    assert plan.placement.offloaded
    assert [victim.model for victim in plan.victims] == ["idle"]


def test_an_offload_stops_at_the_least_gpu_share():
    shapes, small = gguf("70b"), [node([8])]
    refusal = plan_fit(cluster(*small), ask(shapes))
    assert (refusal.kind, refusal.suggestion.key) == ("never", "min_gpu_share")
    launch = placed(small, ask(shapes, min_gpu_share=refusal.suggestion.value)).launch
    on_gpu = estimate(shapes[LLAMA], launch).gpus[0].weights / shapes[LLAMA].weight_bytes
    assert on_gpu == pytest.approx(refusal.suggestion.value, abs=0.015)


def test_an_offload_needs_its_ram_too():
    refusal = plan_fit(cluster(node([24], ram=8)), ask(gguf("70b")))
    (offload,) = [miss for miss in refusal.candidates if miss.shape == "offload"]
    assert (offload.pools, offload.room_bytes) == ((("a", RAM),), 7 * GiB)


def test_an_engine_without_expert_offload_moves_whole_layers():
    request = ask(gguf("30b-moe"), engine=Engine.LLAMA_CPP_PYTHON)
    launch = placed([node([12])], request).launch
    assert (launch.cpu_moe, sum(launch.gpu_layers) < 48) == (0, True)


def test_vllm_splits_equal_cards_by_tensors_and_unequal_ones_by_layers():
    equal = placed([node([48, 48])], ask(safetensors("32b"))).launch
    assert (equal.tensor_parallel, equal.gpu_layers) == (2, (64,))
    unequal = placed([node([24, 48])], ask(safetensors("32b"))).launch
    assert unequal.tensor_parallel == 1
    assert unequal.gpu_layers[0] < unequal.gpu_layers[1]
    assert placed([node([28] * 3)], ask(safetensors("32b"))).launch.tensor_parallel == 1


def test_mig_instances_are_never_combined():
    host = node([24, 24])
    host = replace(host, gpus=tuple(replace(gpu, key=f"MIG-{gpu.index}") for gpu in host.gpus))
    assert plan_fit(cluster(host), ask(gguf("70b"), offload="never")).kind == "never"


@pytest.mark.parametrize(
    ("shapes", "nodes"),
    [
        (gguf("70b"), [node([24], name=name) for name in "abc"]),
        (safetensors("70b"), [node([48, 48], name=name) for name in "ab"]),
        (gguf("1b"), [node(name=name, limit=0.85) for name in "ab"]),
    ],
    ids=["llama.cpp on GPUs", "vllm", "llama.cpp under RAM caps"],
)
def test_a_model_too_large_for_any_node_spans_two_on_a_trusted_network(shapes, nodes):
    request = ask(shapes, offload="never")
    assert plan_fit(cluster(*nodes), request).kind == "never"
    placement = placed(nodes, request, TRUSTED)
    assert len(placement.parts) == 2
    assert not placement.degraded
    assert all(part.parked_claims is None for part in placement.parts)


def test_a_trusted_network_is_suggested_when_nothing_milder_would_do():
    refusal = plan_fit(cluster(*(node(name=name, ram=32) for name in "ab")), ask(gguf("70b")))
    assert refusal.suggestion.key == "policy.trusted_network"


def test_the_node_with_the_files_leads_a_split():
    nodes = [node([24], name=name) for name in "ab"]
    request = ask(gguf("70b"), offload="never", nodes=frozenset("b"))
    assert [part.node for part in placed(nodes, request, TRUSTED).parts] == ["b", "a"]


def test_a_model_that_fits_one_node_is_not_split_across_two():
    nodes = [node([24], [resident(n, {0: 14}, node=n, requests_per_s=9)], name=n) for n in "ab"]
    assert len(placed(nodes, ask(gguf("8b", "BF16")), TRUSTED).parts) == 1


def test_a_cheap_victim_where_the_bytes_are_beats_a_download():
    nodes = [node([24], name="a"), node([24], [resident("idle", {0: 22}, node="b")], name="b")]
    assert placed(nodes, ask(gguf("8b"))).parts[0].node == "a"
    assert placed(nodes, ask(gguf("8b"), on_disk=frozenset("b"))).parts[0].node == "b"


def test_replicas_spread_over_devices():
    first = resident("new", {0: 6})
    assert placed([node([24, 48], [first])], ask(gguf("8b"))).parts[0].gpus == ("gpu1",)


def test_a_start_under_way_on_one_gpu_sends_the_next_to_another():
    host = replace(node([24, 24]), starting_s={"gpu0": 20.0})
    assert placed([host], ask(gguf("8b"))).parts[0].gpus == ("gpu1",)


def test_a_long_prompt_raises_the_bottom_of_the_band():
    shapes = gguf("8b")
    hot = resident("hot", {0: 23.5 - gpu_need(shapes, 9000)}, requests_per_s=1)
    card = cluster(node([24], [hot]))
    assert not plan_fit(card, ask(shapes, (4096, 32768))).victims
    plan = plan_fit(card, ask(shapes, (4096, 32768), min_context=20_000))
    assert (len(plan.victims), plan.placement.launch.context) == (1, 32768)


def test_repacking_and_a_prompt_cache_come_only_out_of_plentiful_ram():
    request = ask(gguf("1b", "Q4_0"))
    roomy, capped = (placed([node(ram=64, limit=cap)], request).launch for cap in (None, 2))
    assert (roomy.repack, roomy.prompt_cache_bytes) == (True, 256 * MiB)
    assert (capped.repack, capped.prompt_cache_bytes) == (False, 0)
    told = ask(gguf("1b", "Q4_0"), repack=False, prompt_cache_bytes=MiB, ubatch=64)
    launch = placed([node(ram=64)], told).launch
    assert (launch.repack, launch.prompt_cache_bytes, launch.ubatch) == (False, MiB, 64)


def test_an_encoder_takes_its_longest_input_in_one_batch():
    shapes = {LLAMA: replace(gguf("1b")[LLAMA], encoder=True)}
    launch = placed([node()], ask(shapes, 1024)).launch
    assert (launch.ubatch, launch.prompt_cache_bytes) == (1024, 0)
    assert context_band(shapes[LLAMA], ModelRules()) == (512, 2048)

    by_its_last_token = {LLAMA: replace(shapes[LLAMA], pooling="last")}
    assert placed([node()], ask(by_its_last_token, 8192)).launch.ubatch == 256


def test_measurements_replace_the_estimate_and_the_modelled_times():
    nodes, request = [node([24])], ask(safetensors("8b"))
    first = placed(nodes, request)
    seen = Measured(gpu_bytes=(16 * GiB,), parked_gpu_bytes=(GiB,), start_s=75.0, wake_s=0.5)
    again = plan_fit(cluster(*nodes), replace(request, measured={first.launch: seen})).placement
    assert (again.launch, again.start_s, again.wake_s) == (first.launch, 75.0, 0.5)
    assert (again.parts[0].claims["gpu0"], again.parts[0].parked_claims["gpu0"]) == (16 * GiB, GiB)


def test_a_launch_that_took_more_than_estimated_corrects_its_siblings():
    nodes, request = [node([9])], ask(gguf("8b"), (4096, 32768))
    first = placed(nodes, request)
    raised = Measured(gpu_bytes=(first.parts[0].claims["gpu0"] + GiB,), start_s=2 * first.start_s)
    second = placed(nodes, replace(request, measured={first.launch: raised}))
    assert gpu_need(gguf("8b"), second.launch.context) + 1 <= 8.5
    assert second.start_s == pytest.approx(2 * first.start_s)


def with_heads(heads, kv_heads, keys, values):
    shape = gguf("1b")[LLAMA]
    dims = replace(shape.dims, heads=heads, kv_heads=kv_heads, key_length=keys, value_length=values)
    return {LLAMA: replace(shape, dims=dims)}


@pytest.mark.parametrize(
    ("heads", "has_kernel"),
    [
        ((32, 8, 128, 128), True),
        ((16, 1, 576, 512), True),
        ((64, 8, 192, 128), True),
        ((16, 16, 192, 128), False),
        ((8, 8, 512, 512), False),
        ((12, 12, 32, 32), False),
        ((32, 32, 100, 100), False),
        ((40, 40, 96, 64), False),
    ],
)
def test_a_gpu_goes_without_flash_attention_where_cuda_has_no_kernel(heads, has_kernel):
    shapes = with_heads(*heads)
    on_gpu = placed([node([24])], ask(shapes))
    assert on_gpu.launch.flash_attn is has_kernel
    without = placed([node([24])], ask(shapes, flash_attn=False))
    assert (on_gpu.parts[0].claims["gpu0"] < without.parts[0].claims["gpu0"]) is has_kernel
    assert placed([node()], ask(shapes)).launch.flash_attn


@pytest.mark.parametrize(
    ("size", "kv_type", "advice"), [(32, "q8_0", "use f16"), (64, "iq4_nl", "use q4_0")]
)
def test_a_quantised_cache_that_a_gpu_would_leave_to_the_cpu_is_refused(size, kv_type, advice):
    request = ask(with_heads(12, 12, size, size), kv_type=kv_type)
    assert advice in describe(plan_fit(cluster(node([24])), request))
    assert placed([node()], request).launch.kv_type == kv_type


def test_a_model_kept_out_only_by_other_programs_is_not_said_never_to_fit():
    crowded, small = (plan_fit(cluster(node(ram=ram)), ask(gguf("8b"))) for ram in [(16, 13), 3])
    assert (crowded.kind, crowded.foreign, small.foreign) == ("never", True, False)
    assert "beside other programs" in describe(crowded)
    assert "can never fit" in describe(small)


def measured_cpu(plain, repacked, larger_batch=1.0):
    """A node whose selftest found these (prefill, decode) tokens a second for a 1B model."""
    size = gguf("1b")[LLAMA].active_bytes
    rows = [
        CpuSpeed(
            tiled=tiled,
            repack=repack,
            ubatch=ubatch,
            prefill_bytes_s=size * prefill * gain,
            decode_bytes_s=size * decode,
        )
        for tiled in (False, True)
        for repack, (prefill, decode) in ((False, plain), (True, repacked))
        for ubatch, gain in ((256, 1.0), (512, larger_batch))
    ]
    return only(LLAMA, speeds=Speeds(cpu=tuple(rows)))


@pytest.mark.parametrize(
    ("engines", "weights", "rules", "chosen"),
    [
        (measured_cpu((439, 40), (238, 47)), "Q4_K_M", {}, (False, 256)),
        (measured_cpu((100, 30), (200, 40)), "Q4_K_M", {}, (True, 256)),
        (measured_cpu((100, 30), (101, 30), 1.01), "Q4_K_M", {}, (False, 256)),
        (measured_cpu((100, 30), (200, 40), 1.3), "Q4_K_M", {}, (True, 512)),
        (measured_cpu((100, 30), (200, 40), 1.3), "F16", {}, (False, 512)),
        (measured_cpu((100, 30), (200, 40), 1.3), "Q4_0", {"ubatch": 64}, (True, 64)),
        (measured_cpu((100, 30), (200, 40), 1.3), "Q4_0", {"repack": False}, (False, 512)),
    ],
)
def test_repacking_and_the_batch_follow_a_typical_requests_time(engines, weights, rules, chosen):
    launch = placed([node(engines=engines)], ask(gguf("1b", weights), **rules)).launch
    assert (launch.repack, launch.ubatch) == chosen


def test_before_a_selftest_only_weights_without_tiled_kernels_are_repacked():
    assert not gguf("1b", "Q4_0")[LLAMA].tiled
    assert gguf("1b")[LLAMA].tiled is (platform.machine() == "x86_64")
    for tiled in (False, True):
        shapes = {LLAMA: replace(gguf("1b")[LLAMA], tiled=tiled)}
        assert placed([node()], ask(shapes)).launch.repack is not tiled
    assert not placed([node([4])], ask(gguf("8b", "Q4_0"))).launch.repack


def test_a_selftest_corrects_the_memory_start_and_speed_of_its_own_kind_of_card():
    def host(name, card, rate=1e12):
        gpu = GpuSpeed(name="L4", prefill_bytes_s=64 * rate, decode_bytes_s=rate, excess_bytes=GiB)
        view = node([24], name=name, engines=only(LLAMA, speeds=Speeds(gpus=(gpu,), gpu_start_s=9)))
        return replace(view, gpus=(replace(view.gpus[0], name=card),))

    request = ask(gguf("8b"))
    assumed, same, other = (
        placed([view], request) for view in (node([24]), host("a", "L4"), host("a", "H100"))
    )
    assert same.parts[0].claims["gpu0"] == assumed.parts[0].claims["gpu0"] + GiB
    assert other.parts[0].claims == assumed.parts[0].claims
    assert same.start_s == pytest.approx(assumed.start_s + 8)
    assert placed([host("a", "L4", 1e11), host("b", "L4")], request).parts[0].node == "b"


@pytest.mark.parametrize(
    ("flash_attn", "projector", "grows"),
    [
        (True, None, False),
        (False, None, True),
        (True, Projector(weight_bytes=1, compute_bytes=1), True),
    ],
)
def test_a_low_reading_is_not_trusted_of_a_launch_that_grows_later(flash_attn, projector, grows):
    shapes = {LLAMA: replace(gguf("8b")[LLAMA], projector=projector)}
    first = placed([node([24])], ask(shapes, flash_attn=flash_attn))
    estimated = first.parts[0].claims["gpu0"]
    for change in (-GiB // 4, GiB // 4):
        measured = {first.launch: Measured(gpu_bytes=(estimated + change,))}
        again = plan_fit(cluster(node([24])), ask(shapes, flash_attn=flash_attn, measured=measured))
        expected = estimated + (max(0, change) if grows else change)
        assert again.placement.parts[0].claims["gpu0"] == expected
