"""llama.cpp's memory estimate: where each byte goes, and the settings that it refuses."""

import pickle
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fit.engines import BUILT_IN
from fit.estimate import estimate, launch_problem
from fit.launch import Engine, Launch
from fit.units import MiB
from placement.headers import read_gguf, read_safetensors, shape_as_gguf
from tests.support import configs
from tests.support.header_files import gguf_file

LLAMA = shape_as_gguf(configs.LLAMA_8B, "Q4_K_M")
MOE = shape_as_gguf(configs.QWEN_MOE, "Q4_K_M")
GEMMA = shape_as_gguf(configs.GEMMA3_4B, "Q4_K_M")
SHAPES = [shape_as_gguf(config, "Q4_K_M") for config in configs.ALL]
NATIVE = [read_safetensors(config, []) for config in configs.ALL]


@st.composite
def launches(draw, engines=BUILT_IN):
    engine = draw(st.sampled_from(engines))
    vllm = engine is Engine.VLLM
    shape = draw(st.sampled_from(NATIVE if vllm else SHAPES))
    layers = shape.layers if vllm else draw(st.integers(0, shape.layers + 1))
    cuts = sorted(draw(st.sets(st.integers(0, layers), max_size=3)) | {0, layers})
    launch = Launch(
        engine=engine,
        context=draw(st.integers(1, 200_000)),
        slots=draw(st.integers(1, 32)),
        kv_type=draw(st.sampled_from(["f16", "fp8" if vllm else "q8_0"])),
        flash_attn=draw(st.booleans()),
        ubatch=draw(st.sampled_from([64, 512, 2048])),
        gpu_layers=tuple(map(int.__sub__, cuts[1:], cuts)),
        cpu_moe=draw(st.integers(0, shape.layers)) if engine is Engine.LLAMA_CPP else 0,
        repack=draw(st.booleans()),
    )
    assume(launch_problem(shape, launch) is None)
    return shape, launch


@settings(derandomize=True, deadline=None, max_examples=300)
@given(launches(), st.integers(1, 5000))
def test_no_pool_shrinks_as_the_context_grows(case, more):
    shape, launch = case
    small = estimate(shape, launch)
    large = estimate(shape, replace(launch, context=launch.context + more))
    assert len(small.gpus) == launch.gpu_count
    for before, after in zip((*small.gpus, small.host), (*large.gpus, large.host), strict=True):
        assert 0 < before.total <= after.total


@settings(derandomize=True, deadline=None, max_examples=200)
@given(launches([Engine.LLAMA_CPP]))
def test_every_weight_and_cache_is_in_exactly_one_place(case):
    shape, launch = case
    split = estimate(shape, launch)
    pools = (*split.gpus, split.host)
    repeated = shape.tied_bytes if launch.gpu_layers else 0
    assert sum(pool.weights for pool in pools) == shape.weight_bytes + repeated
    assert sum(pool.kv for pool in pools) == estimate(shape, replace(launch, gpu_layers=())).host.kv
    assert split.mapped_bytes == split.host.weights


def test_one_gpu_layer_is_the_output_alone():
    (gpu,) = estimate(LLAMA, Launch(context=4096, gpu_layers=(1,))).gpus
    assert (gpu.weights, gpu.kv) == (LLAMA.output_bytes, 0)


def test_experts_in_ram_leave_all_kv_on_the_gpu():
    whole = Launch(context=32768, gpu_layers=(49,))
    offloaded = estimate(MOE, replace(whole, cpu_moe=48))
    assert offloaded.gpus[0].kv == 3072 * MiB
    assert offloaded.host.weights == MOE.input_bytes + MOE.expert_bytes
    assert offloaded.gpus[0].compute > estimate(MOE, whole).gpus[0].compute
    assert MOE.active_bytes < MOE.weight_bytes / 8


@pytest.mark.parametrize(("kv_type", "mib"), [("f16", 1024), ("q8_0", 544), ("q4_0", 288)])
def test_quantised_kv_pays_for_its_scales(kv_type, mib):
    assert estimate(LLAMA, Launch(context=8000, kv_type=kv_type)).host.kv == mib * MiB


def test_recurrent_state_grows_with_slots():
    shape = shape_as_gguf(configs.QWEN35_9B, "Q4_K_M")
    assert estimate(shape, Launch(context=65536, kv_type="q8_0")).host.kv == (1088 + 201) * MiB


def test_repacking_is_overhead_that_parking_cannot_free():
    plain, repacked = (estimate(LLAMA, Launch(context=512, repack=on)) for on in (False, True))
    assert repacked.mapped_bytes == plain.mapped_bytes
    copy = repacked.host.overhead - plain.host.overhead
    assert 0.6 * LLAMA.weight_bytes < copy <= LLAMA.weight_bytes - LLAMA.input_bytes


def test_llama_cpp_python_keeps_one_window_and_no_prompt_cache():
    one = estimate(GEMMA, Launch(context=8192, slots=1)).host
    launch = Launch(engine=Engine.LLAMA_CPP_PYTHON, context=8192, prompt_cache_bytes=999 * MiB)
    python = estimate(GEMMA, launch).host
    assert python.kv == one.kv
    assert one.overhead < python.overhead < one.overhead + 100 * MiB


def test_cpus_on_other_nodes_need_no_cuda_runtime():
    launch = Launch(context=512, gpu_layers=(16,))
    on_gpu, on_cpus = estimate(LLAMA, launch), estimate(LLAMA, replace(launch, cpu_devices=True))
    assert on_cpus.host.overhead < on_gpu.host.overhead
    assert on_cpus.gpus[0].weights == on_gpu.gpus[0].weights


def test_an_unknown_architecture_is_marked_and_leans_high():
    keys, launch = {"attention.sliding_window": 64}, Launch(context=65536)
    known = estimate(read_gguf([gguf_file("llama", keys)]), launch)
    unknown = estimate(read_gguf([gguf_file("novel", keys)]), launch)
    assert (known.cautious, unknown.cautious) == (False, True)
    assert unknown.host.kv == known.host.kv
    assert unknown.host.total > known.host.total + known.host.compute


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_type": "q8_0", "flash_attn": False}, "needs flash attention"),
        ({"kv_type": "q8_0"}, "multiples of 32"),
        ({"kv_type": "fp8"}, "no KV type 'fp8'"),
        ({"slots": 300}, "at most 256"),
        ({"tensor_parallel": 2}, "needs vllm"),
        ({"engine": Engine.LLAMA_CPP_PYTHON, "cpu_moe": 1}, "cannot keep experts"),
    ],
)
def test_settings_that_the_engine_refuses_are_named(settings, cause):
    assert cause in launch_problem(read_gguf([gguf_file()]), Launch(context=512, **settings))


def test_a_shape_survives_pickling():
    shape = replace(NATIVE[-2], draft=LLAMA)
    assert pickle.loads(pickle.dumps(shape)) == shape
