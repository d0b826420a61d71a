"""Memory that is easy to leave out of an estimate: windows, MLA, projectors and prompt caches."""

from dataclasses import replace

from fit.engines.llama_cpp import host_caches
from fit.estimate import estimate
from fit.launch import Launch
from fit.units import GiB, MiB
from placement.headers import read_gguf, shape_as_gguf, with_companions
from tests.support.configs import DEEPSEEK_LITE, GEMMA3_4B, LLAMA_8B
from tests.support.header_files import gguf_file
from tests.support.standins import standin_shape, write_projector


def test_both_caches_of_a_sliding_window_model_are_counted():
    shape = shape_as_gguf(GEMMA3_4B, "Q4_K_M")
    (gpu,) = estimate(shape, Launch(context=131072, slots=1, gpu_layers=(35,))).gpus
    assert gpu.kv == (2560 + 174) * MiB


def test_mla_uses_the_declared_key_length_and_counts_scratch():
    launch = Launch(context=32768, gpu_layers=(28,))
    for shape in (standin_shape("deepseek-v2-lite"), shape_as_gguf(DEEPSEEK_LITE, "Q4_K_M")):
        (gpu,) = estimate(shape, launch).gpus
        assert gpu.kv == 27 * 576 * 2 * 32768
        assert gpu.compute > 100 * MiB
        scores = 16 * 32768 * 512 * 4
        assert estimate(shape, replace(launch, flash_attn=False)).gpus[0].compute > scores


def test_an_mla_file_without_the_compressed_cache_uses_both_declared_lengths():
    keys = {"block_count": 27, "embedding_length": 2048, "attention.kv_lora_rank": 512}
    keys |= {"attention.head_count": 16, "attention.head_count_kv": 16}
    keys |= {"attention.key_length": 192, "attention.value_length": 128}
    shape = read_gguf([gguf_file("deepseek2", keys)])
    assert estimate(shape, Launch(context=16384)).host.kv == 4320 * MiB


def test_the_projector_and_the_draft_model_are_reserved_on_the_card(tmp_path):
    text, draft = shape_as_gguf(LLAMA_8B, "Q8_0"), shape_as_gguf(GEMMA3_4B, "Q4_0")
    launch = Launch(context=32768, gpu_layers=(33,))
    path = write_projector(tmp_path / "mmproj.gguf", text_width=4096)
    with path.open("rb") as file:
        seeing = with_companions(text, file, None)

    alone, with_images = (estimate(shape, launch).gpus[0] for shape in (text, seeing))
    assert alone.total < 12 * GiB < with_images.total
    assert abs(with_images.weights - alone.weights - path.stat().st_size) < MiB
    assert with_images.compute - alone.compute > 4096 * 4304 * 4

    drafted = estimate(with_companions(seeing, None, draft), launch).gpus[0]
    (its_own,) = estimate(draft, replace(launch, gpu_layers=(35,))).gpus
    assert drafted.total == with_images.total + its_own.total - its_own.overhead


def test_the_prompt_cache_of_a_model_on_the_gpu_is_bounded_and_charged_to_ram():
    shape = shape_as_gguf(LLAMA_8B, "Q4_K_M")
    launch = Launch(context=8192, gpu_layers=(33,))
    caching = replace(launch, prompt_cache_bytes=GiB)
    without, with_cache = estimate(shape, launch), estimate(shape, caching)
    assert with_cache.host.total == without.host.total + GiB
    assert with_cache.gpus == without.gpus
    assert host_caches(shape, launch) == (0, 0)
    assert host_caches(shape, caching) == (0, 1024)


def test_checkpoints_come_out_of_the_same_bound():
    shape = shape_as_gguf(GEMMA3_4B, "Q4_K_M")
    window_mib = 29 * 4
    launch = Launch(context=8192, slots=4, prompt_cache_bytes=GiB)
    assert host_caches(shape, launch) == (2, 1024 - 2 * 4 * window_mib)
    assert host_caches(shape, replace(launch, prompt_cache_bytes=256 * MiB)) == (0, 256)
