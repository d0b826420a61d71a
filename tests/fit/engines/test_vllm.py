"""The expected figures are those that vLLM logged on NVIDIA cards."""

from dataclasses import replace

import pytest

from fit.engines.vllm import token_bytes, vllm_kv_bytes
from fit.estimate import estimate, launch_problem
from fit.launch import Engine, Launch
from fit.units import GiB, KiB
from placement.headers import read_safetensors
from tests.support.configs import DEEPSEEK_LITE, GEMMA3_4B, GPT_OSS, LLAMA_8B, QWEN35_9B, QWEN_7B


def vllm(config, **settings):
    shape = read_safetensors(config, [])
    defaults = {"engine": Engine.VLLM, "context": 8192, "gpu_layers": (shape.layers,)}
    return shape, Launch(**defaults | settings)


def quantised(**keys):
    return LLAMA_8B | {"quantization_config": keys}


W4A16 = {"group_0": {"weights": {"num_bits": 4, "group_size": 128, "type": "int"}}}


@pytest.mark.parametrize(
    ("config", "settings", "weights_gib", "token_kib"),
    [
        (LLAMA_8B, {}, 14.99, 128),
        (LLAMA_8B | {"torch_dtype": "float32"}, {"kv_type": "fp8"}, 14.99, 64),
        (LLAMA_8B, {"tensor_parallel": 4}, 3.77, 32),
        (LLAMA_8B, {"gpu_layers": (8, 8, 8, 8)}, 4.26, 32),
        (quantised(quant_method="fp8"), {}, 8.49, 128),
        (quantised(quant_method="gptq", bits=4, group_size=128), {}, 5.38, 128),
        (quantised(quant_method="compressed-tensors", config_groups=W4A16), {}, 5.38, 128),
        (QWEN_7B, {"tensor_parallel": 2}, 7.12, 28),
        (GEMMA3_4B, {}, 8.58, 140),
        (GPT_OSS, {}, 13.72, 48),
        (GPT_OSS, {"tensor_parallel": 2}, 7.01, 24),
    ],
)
def test_weights_and_kv_per_token(config, settings, weights_gib, token_kib):
    shape, launch = vllm(config, **settings)
    assert estimate(shape, launch).gpus[0].weights / GiB == pytest.approx(weights_gib, rel=0.02)
    assert token_bytes(shape, launch) == token_kib * KiB


def test_the_pool_holds_the_context_beside_the_page_that_the_engine_sets_aside():
    shape, launch = vllm(LLAMA_8B, context=8190, slots=1)
    assert (8192 + 64) * 128 * KiB <= vllm_kv_bytes(shape, launch) <= 8448 * 128 * KiB


def test_the_page_set_aside_is_larger_on_a_cpu_and_with_mla():
    for config, settings in ((LLAMA_8B, {"gpu_layers": ()}), (DEEPSEEK_LITE, {})):
        shape, launch = vllm(config, context=1000, slots=1, **settings)
        assert vllm_kv_bytes(shape, launch) >= (1024 + 128) * token_bytes(shape, launch)


def test_windows_and_recurrent_state_do_not_grow_with_the_context():
    for config, growing_kib in ((GPT_OSS, 24), (QWEN35_9B, 32)):
        short, long = (vllm_kv_bytes(*vllm(config, context=n)) for n in (32768, 131072))
        assert (long - short) / (131072 - 32768) == pytest.approx(growing_kib * KiB, rel=0.01)


def test_kv_is_not_divided_past_its_heads():
    assert token_bytes(*vllm(LLAMA_8B, tensor_parallel=16)) == 16 * KiB
    assert token_bytes(*vllm(DEEPSEEK_LITE, tensor_parallel=4)) == 27 * 576 * 2


def test_every_stage_gets_the_pool_of_the_longest():
    first, second = estimate(*vllm(LLAMA_8B, gpu_layers=(24, 8))).gpus
    assert first.kv == second.kv >= 8192 * 96 * KiB
    assert first.weights > 2 * second.weights


def test_offloaded_weights_move_to_ram_from_every_gpu():
    shape, launch = vllm(LLAMA_8B, tensor_parallel=2)
    whole, part = estimate(shape, launch), estimate(shape, replace(launch, cpu_offload_bytes=GiB))
    assert part.gpus[1].total == whole.gpus[1].total - GiB
    assert part.host.total == whole.host.total + 2 * GiB


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel": 8}, "28 attention heads"),
        ({"tensor_parallel": 7}, "4 KV heads"),
        ({"kv_type": "q8_0"}, "no KV type"),
        ({"gpu_layers": (20,)}, "all 28 layers"),
        ({"cpu_moe": 2}, "experts"),
    ],
)
def test_settings_that_vllm_refuses_are_named(settings, cause):
    assert cause in launch_problem(*vllm(QWEN_7B, **settings))
    assert launch_problem(*vllm(QWEN_7B, tensor_parallel=4, gpu_layers=(9, 19))) is None
