import asyncio
import contextlib
import ctypes
import mmap
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from fit.launch import Engine
from fit.units import MiB
from placement.catalogue import EngineSettings
from serve_apps.engines import discover
from serve_apps.engines.cores import FreeCores, Shares, divide
from tests.support.engines import load, order_for, post, running_host
from tests.support.llama_server_shim import write_program

MADV_COLLAPSE = 25


def launchers():
    children = psutil.Process().children()
    return {child.pid for child in children if "xllamacpp" in " ".join(command_of(child))}


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


async def until(condition):
    async with asyncio.timeout(30):
        while not (value := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return value


async def test_the_spare_becomes_the_next_engine_and_is_replaced_only_when_all_is_quiet(host, tiny):
    host.keep_spare(True)
    host.keep_spare(True)
    (spare,) = await until(launchers)
    await until(lambda: "libgomp" in Path(f"/proc/{spare}/maps").read_text())
    await until(lambda: psutil.Process(spare).status() == psutil.STATUS_SLEEPING)
    peak_kib = Path(f"/proc/{spare}/status").read_text().split("VmHWM:")[1].split()[0]
    assert int(peak_kib) * 1024 < host.spare_bytes
    engine = await load(host, order_for(tiny))
    assert engine.pid == spare
    host.share_cores([engine])
    await asyncio.sleep(0.2)
    assert launchers() == {spare}
    host.share_cores([])
    await until(lambda: len(launchers()) == 2)
    host.keep_spare(False)
    await until(lambda: launchers() == {spare})


async def test_a_dead_spare_or_one_with_the_wrong_environment_is_not_used(host, tiny):
    host.keep_spare(True)
    (spare,) = await until(launchers)
    own = await load(host, order_for(tiny, spec={"env": {"MINE": "1"}}))
    assert own.pid != spare
    os.kill(spare, signal.SIGKILL)
    await until(lambda: not psutil.pid_exists(spare))
    await asyncio.sleep(0.05)
    assert (await load(host, order_for(tiny))).pid != spare


@pytest.mark.parametrize(
    ("cores", "limits", "shares"),
    [
        (2, [2], [2]),
        (2, [2, 2], [1, 1]),
        (2, [2, 2, 2], [1, 1, 1]),
        (16, [16, 16, 16], [5, 5, 6]),
        (16, [16, 2], [14, 2]),
        (8, [], []),
    ],
)
def test_cores_are_divided_evenly_within_each_limit(cores, limits, shares):
    assert divide(cores, limits) == shares


async def test_a_busy_engine_computes_on_its_share_of_the_cores(host, tiny):
    first, second = [await load(host, order_for(tiny)) for _ in range(2)]
    if first.max_threads < 2:
        pytest.skip("needs two cores")

    def ran_ns():
        tasks = Path(f"/proc/{first.pid}/task").iterdir()
        return {task.name: int((task / "schedstat").read_text().split()[0]) for task in tasks}

    async def computing_threads(busy):
        host.share_cores(busy)
        await first.wake()
        before = ran_ns()
        body = {"prompt": list(range(3, 1503)), "max_tokens": 1, "cache_prompt": False}
        await post(first, "/v1/completions", body)
        spent = [ns - before.get(task, 0) for task, ns in ran_ns().items()]
        return sum(ns > max(spent) / 5 for ns in spent)

    assert await computing_threads([first, second]) == first.max_threads // 2
    assert await computing_threads([first]) == first.max_threads


async def test_prefetch_brings_a_whole_file_into_the_page_cache(tmp_path, tiny):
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
    async with running_host(tmp_path) as host:
        host.prefetch(order.files)
        await until(lambda: resident_bytes() >= tiny.stat().st_size)


async def test_weights_cached_in_small_pages_move_to_huge_ones_only_when_quiet(
    host, tiny, tmp_path
):
    def copy_in_small_pages(name):
        with (tmp_path / name).open("wb", buffering=0) as file:
            for start in range(0, len(data), 4096):
                file.write(data[start : start + 4096])
            os.fsync(file.fileno())
        return tmp_path / name

    def in_huge_pages(path, advice=None):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            with contextlib.suppress(OSError):
                mapped.madvise(advice or mmap.MADV_NORMAL, 0, 2 * MiB)
            assert mapped[0]
            entry = Path("/proc/self/smaps").read_text().rpartition(str(path))[2]
            return int(entry.split("FilePmdMapped:")[1].split()[0]) > 0

    data = tiny.read_bytes()
    model = copy_in_small_pages("model.gguf")
    if in_huge_pages(model) or not in_huge_pages(copy_in_small_pages("trial"), MADV_COLLAPSE):
        pytest.skip("this kernel or file system cannot gather a file's pages")
    host.share_cores([await load(host, order_for(tiny))])
    await load(host, order_for(model))
    await asyncio.sleep(0.1)
    assert not in_huge_pages(model)
    host.share_cores([])
    await until(lambda: in_huge_pages(model))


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


def test_discovery_imports_no_engine_and_no_ray():
    code = "import sys, serve_apps.engines as e; e.discover({}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ray", "xllamacpp", "llama_cpp", "vllm", "torch", "numpy"} & set(modules)


class Listening:
    """Stands in for an engine that computes nothing, and notes what it is told."""

    pid, max_threads, told = os.getpid(), 8, None

    def use_threads(self, batch, single):
        self.told = (batch, single)


async def test_decoding_leaves_alone_the_cores_that_other_programs_take(monkeypatch):
    free = [5.1]
    monkeypatch.setattr(FreeCores, "read", lambda self, engines: free[0])
    shares, engine = Shares(8), Listening()
    shares.update([engine], reserved=0)
    assert engine.told == (8, 8)
    for free[0], told in ((5.1, (8, 5)), (0.5, (8, 4)), (7.8, (8, 8))):
        await until(lambda told=told: engine.told == told)
    shares.update([engine], reserved=1)
    assert engine.told == (7, 7)


def test_a_core_in_use_is_free_only_if_an_engine_is_using_it():
    # Work at a low priority gives way to engines, so it always counts as free.
    if os.nice(0) > 0:
        pytest.skip("running at a low priority")
    cpus = len(os.sched_getaffinity(0))
    for engines, judge in ((set(), lambda f: f < cpus - 0.2), ({os.getpid()}, lambda f: f > 0.2)):
        meter = FreeCores()
        meter.read(engines)
        until_s = time.process_time() + 0.1
        while time.process_time() < until_s:
            pass
        assert judge(meter.read(engines))


async def test_busy_binaries_take_turns_and_an_idle_one_is_never_left_paused(tmp_path, tiny):
    binary = write_program(tmp_path / "engine", "echo 'srv: model loaded'; exec sleep 600")
    async with running_host(tmp_path, {Engine.LLAMA_CPP: EngineSettings(binary=binary)}) as host:
        engines = [await load(host, order_for(tiny)) for _ in range(3)]

        def running():
            return [e for e in engines if psutil.Process(e.pid).status() != psutil.STATUS_STOPPED]

        host.share_cores(engines)
        for engine in engines:
            await until(lambda engine=engine: running() == [engine])
        host.share_cores(engines[:1])
        await until(lambda: running() == engines)
