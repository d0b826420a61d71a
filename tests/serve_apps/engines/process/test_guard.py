"""No engine process outlives the process that started it."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from fit.launch import Engine
from placement.config.catalogue import EngineSettings
from tests import ROOT
from tests.support.engines import load, order_for, running_host
from tests.support.llama_server_shim import write_program
from tests.support.running import alive, eventually

WITH_WORKER = (
    "[ $# -lt 5 ] && exit; (trap '' TERM HUP; exec sleep 600) & echo ': model loaded'; wait"
)
RUNNER = """
import asyncio, os, signal, sys
from pathlib import Path
import psutil
from fit.launch import Engine
from placement.config.catalogue import EngineSettings
from serve_apps.engines.host import EngineHost
from tests.support.engines import load, order_for

async def main(model, binary, folder):
    embedded = EngineHost({}, folder, folder)
    named = EngineHost({Engine.LLAMA_CPP: EngineSettings(binary=binary)}, folder / "b", folder)
    await load(embedded, order_for(model))
    frozen = await load(named, order_for(model))
    frozen.group.register_temp_files([folder / "it's $left"])
    os.killpg(frozen.pid, signal.SIGSTOP)
    while len(psutil.Process().children(recursive=True)) < 5:
        await asyncio.sleep(0.02)
    print("up", flush=True)
    await asyncio.sleep(600)

asyncio.run(main(*map(Path, sys.argv[1:])))
"""


def test_a_killed_runner_leaves_no_engine_worker_guard_or_file(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "b").mkdir()
    (folder / "it's $left").mkdir()
    binary = write_program(folder / "engine", WITH_WORKER)
    command = [sys.executable, "-c", RUNNER, tiny, binary, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as runner:
        try:
            assert runner.stdout.readline() == b"up\n"
            family = psutil.Process(runner.pid).children(recursive=True)
        finally:
            runner.kill()
    assert len(family) == 5
    deadline = time.monotonic() + 10
    while any(map(alive, family)) and time.monotonic() < deadline:
        time.sleep(0.01)
    left = list(filter(alive, family))
    for process in left:
        process.kill()
    assert not left
    assert not (folder / "it's $left").exists()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_guard_that_was_killed_or_frozen_comes_back(host, tiny, fault):
    def guards():
        children = filter(alive, psutil.Process().children())
        return [child for child in children if "roost-guard" in child.cmdline()]

    await load(host, order_for(tiny))
    (guard,) = guards()
    guard.send_signal(fault)
    await asyncio.to_thread(os.waitid, os.P_PID, guard.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    host.revive_guard()
    eventually(lambda: [each.status() for each in guards()] == [psutil.STATUS_SLEEPING])


async def test_an_engine_has_exited_only_when_its_workers_have(tiny, tmp_path):
    binary = write_program(tmp_path / "engine", WITH_WORKER)
    async with running_host(tmp_path, {Engine.LLAMA_CPP: EngineSettings(binary=binary)}) as host:
        for end in (lambda engine: engine.kill(), lambda e: os.kill(e.pid, signal.SIGTERM)):
            engine = await load(host, order_for(tiny))
            (worker,) = psutil.Process(engine.pid).children()
            end(engine)
            await engine.exited()
            assert not alive(worker)


async def test_closing_leaves_no_process_or_descriptor_even_from_a_cancelled_start(tiny, tmp_path):
    me = psutil.Process()
    children, descriptors = set(me.children()), me.num_fds()
    async with running_host(tmp_path) as host:
        await load(host, order_for(tiny))
        starting = asyncio.create_task(host.start(order_for(tiny)))
        await asyncio.sleep(0)
        starting.cancel()
    assert set(me.children()) <= children
    assert me.num_fds() <= descriptors
