"""Engine discovery, reading ahead into the page cache, and core sharing."""

import asyncio
import ctypes
import mmap
import os
import subprocess
import sys

import psutil
import pytest

from fit.launch import Engine
from placement.config.catalogue import EngineSettings
from serve_apps.engines.process import page_cache
from serve_apps.engines.process.page_cache import read_ahead
from serve_apps.engines.registry import discover
from tests.support.engines import load, order_for, running_host
from tests.support.llama_server_shim import write_program


async def until(condition):
    async with asyncio.timeout(30):
        while not (value := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return value


async def test_prefetch_brings_a_whole_file_into_the_page_cache(tiny):
    def resident_bytes():
        size = tiny.stat().st_size
        flags = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        with tiny.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
            start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
            ctypes.CDLL(None).mincore(start, ctypes.c_size_t(size), flags)
        return sum(flag & 1 for flag in flags.raw) * mmap.PAGESIZE

    order = order_for(tiny)
    with tiny.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if resident_bytes():
        pytest.skip("this file system keeps files in RAM")
    read_ahead(order.files, 0)
    await until(lambda: not page_cache._reading)
    assert resident_bytes() == 0
    read_ahead(order.files)
    await until(lambda: resident_bytes() >= tiny.stat().st_size)


def test_discovery_runs_a_binary_once_for_each_version_of_it(tmp_path):
    (tmp_path / "bin").mkdir()
    runs = tmp_path / "runs"
    script = f"echo >> {runs}; echo 'version: 7 (abc)'"
    binary = write_program(tmp_path / "bin/llama-server", script)
    settings = {Engine.LLAMA_CPP: EngineSettings(binary=binary)}
    first = discover(settings)[Engine.LLAMA_CPP]
    count = len(runs.read_text())
    assert (first.build, first.gpu) == ("llama-server 7 (abc)", False)
    assert discover(settings)[Engine.LLAMA_CPP] == first
    assert len(runs.read_text()) == count
    write_program(binary, "echo 'ggml_cuda_init: failed to initialize CUDA: no device'")
    assert discover(settings)[Engine.LLAMA_CPP].gpu


def test_a_binary_that_crashes_is_not_taken_for_a_gpu_build(tmp_path):
    binary = write_program(tmp_path / "llama-server", "kill -SEGV $$")
    found = discover({Engine.LLAMA_CPP: EngineSettings(binary=binary)})[Engine.LLAMA_CPP]
    assert (found.gpu, found.build) == (False, "a llama-server that does not run")


def test_discovery_imports_no_engine_and_no_ray():
    code = "import sys, serve_apps.engines.registry as e; e.discover({}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ray", "xllamacpp", "llama_cpp", "vllm", "torch", "numpy"} & set(modules)


async def test_busy_binaries_share_the_cores_and_an_idle_one_is_never_left_paused(tmp_path, tiny):
    script = "[ $# -lt 5 ] && exit; echo 'srv: model loaded'; exec sleep 600"
    binary = write_program(tmp_path / "engine", script)
    async with running_host(tmp_path, {Engine.LLAMA_CPP: EngineSettings(binary=binary)}) as host:
        engines = [await load(host, order_for(tiny)) for _ in range(3)]

        def running():
            return [e for e in engines if psutil.Process(e.pid).status() != psutil.STATUS_STOPPED]

        host.share_cores(engines)
        for engine in engines:
            await until(lambda engine=engine: running() == [engine])
        assert all(engine.shares_cores for engine in engines)
        host.share_cores(engines[:1])
        assert not any(engine.shares_cores for engine in engines)
        await until(lambda: running() == engines)
