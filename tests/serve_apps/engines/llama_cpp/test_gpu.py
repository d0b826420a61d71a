"""llama.cpp on real GPUs, run by `pytest -m gpu`. Needs a CUDA build, and no Ray."""

import pytest

from fit.estimate import estimate
from fit.launch import Engine
from placement.probes import Prober
from placement.protocol.failures import Cause
from serve_apps.engines.interface import EngineFailed
from serve_apps.engines.registry import discover
from tests.serve_apps.engines.contract import CAPITAL, EngineCase, EngineContract
from tests.support.engines import CHAT, chat, load, order_for, post, text_of
from tests.support.models import smol_gguf
from tests.support.standins import write_standin

pytestmark = pytest.mark.gpu
WHOLE = 31


@pytest.fixture(scope="module")
def gpus():
    found = [pool.key for pool in Prober(None).sample({}).gpus if pool.free_bytes is not None]
    if not found:
        pytest.skip("no NVIDIA GPU")
    assert discover({})[Engine.LLAMA_CPP].gpu, "run `roost doctor --fix` for a GPU build"
    return found


def free_bytes(gpu):
    return next(pool.free_bytes for pool in Prober(None).sample({}).gpus if pool.key == gpu)


class TestOnAGpu(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def engine_case(cls, gpus):
        order = order_for(smol_gguf(), gpus=gpus[:1], gpu_layers=(WHOLE,))
        return EngineCase(order=order, parks=False)


@pytest.mark.parametrize("layers", [(WHOLE,), (12,), (20, 11)])
async def test_each_gpu_holds_its_layers_within_the_estimate_until_the_end(host, gpus, layers):
    if len(layers) > len(gpus):
        pytest.skip("needs two GPUs")
    used = gpus[: len(layers)][::-1]
    before = list(map(free_bytes, used))
    order = order_for(smol_gguf(), gpus=used, gpu_layers=layers)
    engine = await load(host, order)
    assert "Paris" in text_of(await post(engine, CHAT, chat(CAPITAL)))
    footprint = estimate(order.files.shape, order.placement.launch)
    for gpu, free, usage in zip(used, before, footprint.gpus, strict=True):
        assert usage.weights + usage.kv < free - free_bytes(gpu) <= usage.total
    engine.kill()
    await engine.exited()
    assert list(map(free_bytes, used)) == pytest.approx(before, abs=footprint.gpus[0].weights)


async def test_experts_left_in_ram_spare_the_gpu(host, gpus, tmp_path):
    path = write_standin("qwen3-30b-a3b", tmp_path / "moe.gguf", layers=4)
    taken = []
    for cpu_moe in (0, 4):
        before = free_bytes(gpus[0])
        order = order_for(path, gpus=gpus[:1], gpu_layers=(5,), cpu_moe=cpu_moe)
        await load(host, order)
        taken.append(before - free_bytes(gpus[0]))
    assert taken[0] - taken[1] > order.files.shape.expert_bytes / 2


async def test_a_gpu_that_cuda_cannot_see_fails_the_load(host, gpus):
    absent = ["GPU-00000000-0000-0000-0000-000000000000"]
    with pytest.raises(EngineFailed) as raised:
        await load(host, order_for(smol_gguf(), gpus=absent, gpu_layers=(WHOLE,)))
    assert raised.value.failure.cause is Cause.MISPLACED
