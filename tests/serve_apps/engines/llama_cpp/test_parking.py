"""Parking and waking llama.cpp on the CPU."""

import asyncio
import ctypes
import os
import shutil

import psutil
import pytest

from fit.estimate import estimate
from placement.probes.processes import resident_bytes
from serve_apps.engines.llama_cpp import server
from tests.support.engines import CHAT, chat, load, order_for, post, text_of
from tests.support.models import smol_gguf

STORY = " ".join(f"Ship {number} carried {number * 7} crates." for number in range(30))


async def test_a_parked_engine_keeps_its_conversation_in_its_private_memory(host):
    order = order_for(smol_gguf(), slots=1)
    engine = await load(host, order)
    first = await post(engine, CHAT, chat(STORY))
    await engine.park()
    footprint = estimate(order.files.shape, order.placement.launch)
    assert resident_bytes([engine.pid])[0] < footprint.host.total - footprint.mapped_bytes
    await engine.wake()
    again = await post(engine, CHAT, chat(STORY))
    assert text_of(again) == text_of(first)
    assert again["timings"]["prompt_n"] == 1


async def test_a_wake_reads_the_weights_ahead_only_if_the_kernel_took_them(
    host, tmp_path, monkeypatch
):
    path = shutil.copy(smol_gguf(), tmp_path / "model.gguf")
    with path.open("rb") as file:
        os.fsync(file.fileno())
    engine, read = await load(host, order_for(path)), []
    expected = text_of(await post(engine, CHAT, chat("Hello")))
    monkeypatch.setattr(server, "read_ahead", read.append)
    await engine.wake()
    assert not read
    if not page_out(engine.pid, path):
        pytest.skip("paging out another process needs root")
    await engine.wake()
    assert read == [engine.order.files]
    assert text_of(await post(engine, CHAT, chat("Hello"))) == expected


def page_out(pid, path):
    """Has the kernel take a process's pages of a file, as it does when RAM is short."""
    process_madvise, madv_pageout = 440, 21
    [mapping] = [m for m in psutil.Process(pid).memory_maps(grouped=False) if m.path == str(path)]
    start, end = (int(bound, 16) for bound in mapping.addr.split("-"))
    span = (ctypes.c_size_t * 2)(start, end - start)
    with os.fdopen(os.pidfd_open(pid), "rb") as process:
        return (
            ctypes.CDLL(None).syscall(process_madvise, process.fileno(), span, 1, madv_pageout, 0)
            > 0
        )


async def test_an_idle_engine_uses_no_cpu(host, tiny):
    engine = await load(host, order_for(tiny))
    await post(engine, "/v1/completions", {"prompt": [5, 6], "max_tokens": 4})
    process = psutil.Process(engine.pid)
    before_s = sum(process.cpu_times()[:2])
    await asyncio.sleep(0.5)
    assert sum(process.cpu_times()[:2]) - before_s < 0.05
