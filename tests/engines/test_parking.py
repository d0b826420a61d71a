import asyncio
import ctypes
import mmap
import os
import signal
from dataclasses import replace

import psutil
import pytest

from fit.units import MiB
from placement.failures import Cause
from serve_apps.engines import EngineFailed, commands
from serve_apps.engines.inside import pages
from tests.support import standins
from tests.support.engines import CHAT, chat, load, order_for, post, request, rss_bytes, text_of
from tests.support.models import smol_gguf

KV_BYTES_PER_TOKEN = 23040
STORY = " ".join(f"Ship {number} carried {number * 7} crates." for number in range(30))


async def test_parking_keeps_the_conversation_and_little_else(host):
    engine = await load(host, order_for(smol_gguf(), context=8192, slots=1))
    assert rss_bytes(engine.pid) < 220 * MiB, "180 MiB of unused KV cells are still held"
    first = await post(engine, CHAT, chat(STORY))
    ready_bytes = rss_bytes(engine.pid)
    await engine.park()
    tokens = first["usage"]["total_tokens"]
    assert rss_bytes(engine.pid) < 42 * MiB + tokens * KV_BYTES_PER_TOKEN < ready_bytes / 3
    await engine.wake()
    again = await post(engine, CHAT, chat(STORY))
    assert text_of(again) == text_of(first)
    assert again["timings"]["prompt_n"] == 1


@pytest.mark.parametrize(
    "name", ["tiny", "gemma3-12b", "qwen3-30b-a3b", "qwen3.5-9b", "deepseek-v2-lite"]
)
async def test_no_kind_of_cache_computes_differently_for_having_parked(host, tmp_path, name):
    shape = standins.SHAPES[name]
    small = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 256}
    keys = shape.keys | (small if "expert_count" in shape.keys else {})
    path = tmp_path / "model.gguf"
    standins.write(replace(shape, layers=4, width=256, ffn=256, vocab=2048, keys=keys), path, True)

    async def conversation(park):
        engine = await load(host, order_for(path, context=512, prompt_cache_bytes=64 * MiB))
        prompt, steps = list(range(300, 340)), []
        for _ in range(3):
            body = {"prompt": prompt, "n_predict": 3, "n_probs": 3, "temperature": 0}
            reply = await post(engine, "/completion", body | {"return_tokens": True})
            prompt += reply["tokens"]
            steps.append((reply["completion_probabilities"], reply["timings"]["prompt_n"]))
            if park:
                await engine.park()
                await engine.wake()
        return steps

    steps = await conversation(park=False)
    assert steps[-1][1] < 10, "the prompt was not cached"
    assert await conversation(park=True) == steps


async def test_parking_waits_for_the_work_of_a_client_that_left(host):
    engine = await load(host, order_for(smol_gguf(), slots=1, ubatch=128))
    body = chat(STORY, stream=True, return_progress=True)
    expected = text_of(await post(engine, CHAT, chat(STORY)))
    await post(engine, CHAT, chat("Forget that.", 1))
    async with request(engine, CHAT, body) as response:
        await response.content.readline()
    await engine.park()
    assert rss_bytes(engine.pid) < 60 * MiB
    await engine.wake()
    assert text_of(await post(engine, CHAT, chat(STORY))) == expected


@pytest.mark.parametrize("threads", [1, 2])
async def test_an_answer_goes_on_unchanged_after_its_weights_were_unmapped(host, threads):
    engine = await load(host, order_for(smol_gguf(), slots=1, spec={"args": {"threads": threads}}))
    body = chat(STORY, 24, cache_prompt=False, ignore_eos=True)
    expected = text_of(await post(engine, CHAT, body))
    answer, process = asyncio.create_task(post(engine, CHAT, body)), psutil.Process(engine.pid)
    pauses = 0
    while not (await asyncio.wait([answer], timeout=0.15))[0]:
        await engine.timeshared.unmap()
        before_s = process.cpu_times().user
        await asyncio.sleep(0.1)
        assert process.cpu_times().user - before_s < 0.05
        assert rss_bytes(engine.pid) < 85 * MiB
        engine.timeshared.resume()
        pauses += 1
    assert pauses > 1
    assert text_of(answer.result()) == expected


async def test_an_idle_engine_uses_no_cpu(host, tiny):
    engine = await load(host, order_for(tiny))
    await post(engine, "/v1/completions", {"prompt": [5, 6], "max_tokens": 4})
    process = psutil.Process(engine.pid)
    before_s = sum(process.cpu_times()[:2])
    await asyncio.sleep(0.5)
    assert sum(process.cpu_times()[:2]) - before_s < 0.05


async def test_an_engine_that_does_not_answer_a_wake_is_stopped(host, tiny, monkeypatch):
    engine = await load(host, order_for(tiny))
    await engine.park()
    monkeypatch.setattr(commands, "_ANSWER_TIMEOUT_S", 0.1)
    os.kill(engine.pid, signal.SIGSTOP)
    await asyncio.to_thread(os.waitid, os.P_PID, engine.pid, os.WSTOPPED | os.WNOWAIT)
    with pytest.raises(EngineFailed, match="did not wake"):
        await engine.wake()
    assert (await engine.exited()).cause is Cause.STALLED


@pytest.mark.parametrize(("start", "size"), [(0, 8192), (100, 50), (100, 20000), (4096, 4097)])
def test_zeroing_touches_no_byte_outside_its_span(start, size):
    memory = mmap.mmap(-1, 32768, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory[:] = b"x" * len(memory)
    pages.zero(ctypes.addressof(ctypes.c_char.from_buffer(memory)) + start, size)
    assert memory[:] == b"x" * start + bytes(size) + b"x" * (len(memory) - start - size)
