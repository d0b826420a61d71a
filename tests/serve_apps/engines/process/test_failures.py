"""How failed loads and dead engines are diagnosed and reported."""

import hashlib
import os
import signal
from pathlib import Path

import pytest

from fit.launch import Engine
from placement.config.catalogue import EngineSettings
from placement.protocol.failures import Cause
from serve_apps.engines.interface import EngineFailed
from serve_apps.engines.llama_cpp import adapter
from serve_apps.engines.llama_cpp.server import full_batch_requests
from serve_apps.engines.process.log import read_logs
from serve_apps.engines.registry import discover
from tests.support.engines import load, order_for, post, running_host
from tests.support.llama_server_shim import write_program, write_shim
from tests.support.standins import shape_of, write_projector

UUIDS = ("GPU-bbbb", "GPU-aaaa")
NO_DEVICE = 'for word; do shift; case $word in CUDA*) word=none;; esac; set -- "$@" "$word"; done'


async def failure_of(host, order):
    with pytest.raises(EngineFailed) as raised:
        await load(host, order)
    failure = raised.value.failure
    assert failure.advice
    return failure


def settings_for(binary, **more):
    return {Engine.LLAMA_CPP: EngineSettings(binary=binary, **more)}


@pytest.fixture
def fail_with(tmp_path, tiny):
    """The failure of a binary that is this shell script."""

    async def run(shell, **order):
        binary = write_program(tmp_path / "llama-server", f"[ $# -lt 5 ] && exit\n{shell}")
        async with running_host(tmp_path, settings_for(binary)) as host:
            return await failure_of(host, order_for(tiny, **order))

    return run


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], Cause.BAD_FILE),
        (lambda data: data[:100], Cause.BAD_FILE),
        (lambda data: b"<html>" + data, Cause.BAD_FILE),
        (lambda data: data.replace(b"llama", b"zebra", 1), Cause.UNSUPPORTED_ARCHITECTURE),
    ],
)
async def test_a_file_that_llama_cpp_rejects_is_classed(host, tiny, tmp_path, damage, cause):
    path = tmp_path / "bad.gguf"
    path.write_bytes(damage(tiny.read_bytes()))
    failure = await failure_of(host, order_for(path, files={"shape": shape_of(tiny)}))
    assert failure.cause is cause
    assert "llama.cpp for chat" in failure.message
    (log,) = read_logs(tmp_path / "logs", "chat", 1000)
    assert failure.log_tail.splitlines()[-1] in log["text"]


async def test_a_projector_that_is_none_is_a_bad_file(host, tiny):
    failure = await failure_of(host, order_for(tiny, files={"projector": tiny}))
    assert failure.cause is Cause.BAD_FILE


@pytest.mark.parametrize("args", [{"top-k": "many"}, {"chat-template-file": "/no/such.jinja"}])
async def test_a_value_that_llama_cpp_rejects_names_its_argument(host, tiny, args):
    failure = await failure_of(host, order_for(tiny, spec={"args": args}))
    assert failure.cause is Cause.BAD_ARGUMENT
    assert next(iter(args)) in failure.message


async def test_a_real_allocation_failure_is_out_of_memory(tmp_path, tiny):
    binary = write_shim(tmp_path, before="ulimit -v 3000000")
    async with running_host(tmp_path, settings_for(binary)) as host:
        failure = await failure_of(host, order_for(tiny, context=2**21))
    assert failure.cause is Cause.OUT_OF_MEMORY
    assert "`context`" in failure.advice


async def test_a_cpu_only_build_fails_a_gpu_plan_and_does_not_fall_back(host, tiny):
    if discover({})[Engine.LLAMA_CPP].gpu:
        pytest.skip("a GPU build is installed")
    failure = await failure_of(host, order_for(tiny, gpus=UUIDS[:1], gpu_layers=(5,)))
    assert failure.cause is Cause.CPU_ONLY_BUILD
    assert "roost doctor --fix" in failure.advice


@pytest.mark.parametrize(
    ("shell", "named"),
    [
        (
            "echo 'load_tensors: offloaded 0/33 layers to GPU'; echo 'srv: model loaded'; sleep 60",
            "0 of 33 layers",
        ),
        (
            "echo 'ggml_cuda_init: failed to initialize CUDA: driver version is insufficient'\n"
            "echo 'error while handling argument \"--device\": invalid device: CUDA0'; exit 1",
            "driver version is insufficient",
        ),
    ],
)
async def test_layers_that_miss_the_gpu_are_a_failed_load(fail_with, shell, named):
    failure = await fail_with(shell, gpus=UUIDS[:1], gpu_layers=(33,))
    assert failure.cause is Cause.MISPLACED
    assert named in failure.message


async def test_devices_go_by_uuid_in_the_plans_order(fail_with):
    shell = 'echo "$CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES $*"; exit 1'
    told = (await fail_with(shell, gpus=UUIDS, gpu_layers=(3, 1), cpu_moe=2)).log_tail
    assert told.startswith("PCI_BUS_ID GPU-bbbb,GPU-aaaa ")
    for words in ("--device CUDA0,CUDA1", "--gpu-layers 4", "--tensor-split 3,1", "--n-cpu-moe 2"):
        assert f" {words} " in told


async def test_llama_cpp_takes_every_argument_of_a_gpu_launch_but_the_device(tmp_path, tiny):
    """Its parser runs the other options on any build, once the devices are left out."""
    order = order_for(tiny, gpus=UUIDS[:1], gpu_layers=(3,), cpu_moe=2, files={"draft": tiny})
    async with running_host(tmp_path, settings_for(write_shim(tmp_path, NO_DEVICE))) as host:
        engine = await load(host, order)
        assert engine.threads > 0


@pytest.mark.parametrize("task", ["generate", "embed"])
async def test_a_gpu_launch_runs_a_full_batch_the_first_time_and_is_measured_only_then(
    tmp_path, tiny, task
):
    order = order_for(tiny, gpus=UUIDS[:1], gpu_layers=(3,), ubatch=128, spec={"task": task})
    async with running_host(tmp_path, settings_for(write_shim(tmp_path, NO_DEVICE))) as host:
        for first in (True, False):
            engine = await load(host, order)
            slots = await engine.ask("/slots", timeout_s=10)
            longest = max(slot.get("n_prompt_tokens", 0) for slot in slots)
            assert (longest >= 128, engine.measurable) == (first, first)


async def test_the_full_batch_of_a_vision_model_includes_an_image_that_it_takes(
    host, tiny, tmp_path
):
    projector = write_projector(tmp_path / "projector.gguf", side=224, width=64, ffn=64)
    order = order_for(tiny, files={"projector": projector})
    engine = await load(host, order)
    replies = [await post(engine, *asked) for asked in full_batch_requests(order)]
    assert replies[0]["usage"]["prompt_tokens"] > 16


@pytest.mark.parametrize(("kv_type", "told"), [("f16", "auto"), ("q8_0", "on")])
async def test_flash_attention_is_forced_on_a_gpu_only_where_the_cache_needs_it(
    fail_with, kv_type, told
):
    failure = await fail_with('echo "$*"; exit 1', gpus=UUIDS[:1], gpu_layers=(3,), kv_type=kv_type)
    assert f" --flash-attn {told} " in failure.log_tail


@pytest.mark.parametrize(
    ("shell", "cause"),
    [
        ("echo 'ImportError: x.so: undefined symbol: _ZN3c10'; exit 1", Cause.UNDEFINED_SYMBOL),
        ("echo 'symbol lookup error: undefined symbol: ggml_x'; exit 127", Cause.UNDEFINED_SYMBOL),
        ("kill -KILL $$", Cause.OOM_KILLED),
        ("echo 'libcudart.so.13: cannot open shared object file'; exit 127", Cause.MISSING_ENGINE),
        ("echo 'cudaMalloc failed'; echo 'error loading model'; exit 1", Cause.OUT_OF_MEMORY),
        ("printf 'no newline'; kill -SEGV $$", Cause.CRASHED),
    ],
)
async def test_each_way_of_dying_has_its_own_class(fail_with, shell, cause):
    assert (await fail_with(shell)).cause is cause


async def test_an_engine_killed_while_serving_is_put_down_to_the_oom_killer(host, tiny):
    engine = await load(host, order_for(tiny))
    os.kill(engine.pid, signal.SIGKILL)
    assert (await engine.exited()).cause is Cause.OOM_KILLED


async def test_a_missing_binary_is_a_missing_engine(tmp_path, tiny):
    async with running_host(tmp_path, settings_for(tmp_path / "absent")) as host:
        assert (await failure_of(host, order_for(tiny))).cause is Cause.MISSING_ENGINE


async def test_a_binary_that_fails_its_checksum_is_never_run(tmp_path, tiny):
    binary = write_program(tmp_path / "llama-server", f"touch {tmp_path}/ran; exit 3")
    wrong = settings_for(binary, sha256="0" * 64)
    assert "sha256" in discover(wrong)[Engine.LLAMA_CPP].build
    async with running_host(tmp_path, wrong) as host:
        assert str(binary) in (await failure_of(host, order_for(tiny))).message
    assert not (tmp_path / "ran").exists()
    right = settings_for(binary, sha256=hashlib.sha256(binary.read_bytes()).hexdigest())
    async with running_host(tmp_path, right) as host:
        assert "status 3" in (await failure_of(host, order_for(tiny))).message


async def test_a_system_wide_config_file_is_refused_by_name(host, tiny, monkeypatch):
    monkeypatch.setattr(adapter, "SYSTEM_CONFIG", Path(__file__))
    assert __file__ in (await failure_of(host, order_for(tiny))).message
