"""A sample of `benchmarks/estimate_engine.py`, against the engine that Roost ships."""

from dataclasses import replace
from importlib.util import find_spec
from random import Random

import pytest

from fit.estimate import estimate
from fit.launch import Engine, Launch
from fit.units import MiB
from placement.config.catalogue import ModelSpec
from placement.headers import with_companions
from placement.models.store.fetching import fetch
from tests.support import models
from tests.support.engines import order_for
from tests.support.figures import engine_weights_and_kv_mib
from tests.support.loras import write_lora
from tests.support.peaks import measured_peak_bytes
from tests.support.standins import StandinSpec, shape_of, write, write_projector, write_standin


@pytest.mark.parametrize(
    ("name", "launch"),
    [
        ("gpt-oss-20b", Launch(context=9000, slots=3, kv_type="q8_0")),
        ("deepseek-v2-lite", Launch(context=32768, flash_attn=False)),
        ("qwen3.5-9b", Launch(context=4096, slots=5, kv_type="q4_0")),
    ],
)
def test_weights_and_kv_are_the_engine_s_own(name, launch, tmp_path):
    path = write_standin(name, tmp_path / "model.gguf")
    host = estimate(shape_of(path), launch).host
    assert (host.weights // MiB, host.kv // MiB) == engine_weights_and_kv_mib(path, launch)


async def assert_covers_the_peak(order, log_dir, more_prompts=()):
    peak = await measured_peak_bytes(order, log_dir, more_prompts)
    total = estimate(order.files.shape, order.placement.launch).host.total
    assert peak <= total <= peak + max(64 * MiB, peak // 20)


@pytest.fixture
def tiny(tmp_path):
    return write_standin("tiny", tmp_path / "tiny.gguf", fill=True)


async def test_the_total_covers_a_real_model(tmp_path):
    await assert_covers_the_peak(order_for(models.smol_gguf(), context=512), tmp_path)


async def test_the_total_covers_an_encoder(tmp_path):
    await assert_covers_the_peak(order_for(models.minilm_gguf(), context=512), tmp_path)


async def test_the_total_covers_attention_scores_repacking_and_a_draft_model(tiny, tmp_path):
    shape = replace(shape_of(tiny), draft=shape_of(tiny))
    order = order_for(tiny, files={"shape": shape, "draft": tiny}, flash_attn=False, repack=True)
    await assert_covers_the_peak(order, tmp_path)


async def test_the_total_covers_an_adapter(tiny, tmp_path):
    lora = write_lora(tmp_path / "lora.gguf", 1, rank=2048)
    files = fetch(ModelSpec(source=tiny, lora=lora), Engine.LLAMA_CPP)
    assert sum(files.shape.loras.layer_bytes) > 64 * MiB
    order = order_for(tiny, spec={"lora": lora}, context=512)
    await assert_covers_the_peak(replace(order, files=files), tmp_path)


async def test_the_total_covers_the_first_image(tiny, tmp_path):
    path = write_projector(tmp_path / "mmproj.gguf", side=448, width=256, ffn=4096)
    with path.open("rb") as file:
        shape = with_companions(shape_of(tiny), file, None)
    order = order_for(tiny, files={"shape": shape, "projector": path}, context=512)
    await assert_covers_the_peak(order, tmp_path)


async def test_the_prompt_cache_stays_within_its_charge(tmp_path):
    """Entries of mixed sizes pass through the cache several times over, which fragments a heap."""
    path = tmp_path / "model.gguf"
    write(StandinSpec("llama", 8, 32, 8, 8, 256, 32, 512, 8192), path, fill=True)
    order = order_for(path, context=256, ubatch=64, kv_type="f32", prompt_cache_bytes=128 * MiB)
    random = Random(0)
    lengths = [random.choice([30, 60, 120, 240]) - random.randrange(10) for _ in range(40)]
    await assert_covers_the_peak(order, tmp_path, lengths)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("llama_cpp"), reason="needs the llama-cpp-python extra")
async def test_the_total_covers_llama_cpp_python(tiny, tmp_path):
    await assert_covers_the_peak(order_for(tiny, engine=Engine.LLAMA_CPP_PYTHON), tmp_path)
