"""The vLLM adapter on a fake vLLM and, with ROOST_TEST_VLLM, on the real one."""

import asyncio
import json
import os
import shutil
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from fit.engines.vllm import vllm_kv_bytes
from fit.launch import Engine, Measured
from fit.plan import Tier
from fit.units import GiB
from placement.config.catalogue import EngineSettings, ModelSpec
from placement.errors import InputError
from placement.headers import read_safetensors
from placement.headers.safetensors import read_entries
from placement.probes import Prober
from placement.protocol.failures import Cause
from serve_apps.engines.interface import EngineFailed, Unsupported
from serve_apps.engines.registry import check_settings, discover
from serve_apps.engines.vllm import command, server
from serve_apps.engines.vllm.monitoring import ProgressReader
from serve_apps.engines.vllm.options import user_arguments
from tests import ROOT
from tests.serve_apps.engines.contract import EngineCase, EngineContract
from tests.support.configs import GEMMA3_4B, GPT_OSS
from tests.support.engines import CHAT, chat, load, order_for, post, running_host, text_of
from tests.support.fake_nvml import FakeNvml, card
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_vllm_server import CONTEXT_BYTES
from tests.support.models import safetensors_folder
from tests.support.standins import standin_shape


def vllm_order(gpus=(), *, folder=Path("/models/m"), shape=None, parks=True, **settings):
    shape = shape or standin_shape("llama3.2-1b")
    settings.setdefault("gpu_layers", (shape.layers,) if gpus else ())
    order = order_for(folder, gpus=gpus, files={"shape": shape}, engine=Engine.VLLM, **settings)
    part = replace(order.placement.parts[0], parked_claims={} if parks else None)
    other = Tier({}, 1.0, 1.0, drops_weights=True) if parks and gpus else None
    return replace(order, placement=replace(order.placement, parts=(part,), other_tier=other))


def named(binary):
    return {Engine.VLLM: EngineSettings(binary=binary)}


class TestFakeVllm(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def engine_case(cls, tmp_path_factory):
        vllm = FakeVllm(tmp_path_factory.mktemp("vllm"))
        return EngineCase(order=vllm_order(["GPU-a"]), settings=named(vllm.binary))


@pytest.mark.optin
@pytest.mark.timeout(900)
class TestRealVllm(EngineContract):
    """ROOST_TEST_VLLM names the `vllm` command. A GPU build runs on the first GPU."""

    @pytest.fixture(scope="class")
    @classmethod
    def engine_case(cls):
        return real_case(safetensors_folder())


def real_case(folder):
    if not (binary := os.environ.get("ROOST_TEST_VLLM")):
        pytest.skip("ROOST_TEST_VLLM is not set")
    settings = named(Path(binary))
    on_gpu = discover(settings)[Engine.VLLM].gpu
    template = str(ROOT / "tests/serve_apps/gateway/tools.jinja")
    order = vllm_order(
        [Prober().sample({}).gpus[0].key] if on_gpu else [],
        folder=folder,
        shape=read_safetensors(json.loads((folder / "config.json").read_text()), []),
        context=1024,
        spec={"args": {"enforce-eager": not on_gpu, "chat-template": template}},
    )
    return EngineCase(order=order, settings=settings, parks=on_gpu, calls_tools=True)


@pytest.mark.optin
@pytest.mark.timeout(900)
async def test_real_vllm_reads_its_weights_again_and_others_are_noticed(tmp_path, monkeypatch):
    """A CPU build frees nothing in its sleep, but takes the same calls and does reload."""
    case = real_case(Path(shutil.copytree(safetensors_folder(), tmp_path / "model")))
    placement = replace(case.order.placement, other_tier=Tier({}, 1.0, 1.0, drops_weights=True))
    if not case.parks:
        monkeypatch.setattr(server, "sleeps", lambda _: True)
        monkeypatch.setitem(command._FIXED, "VLLM_SERVER_DEV_MODE", "1")
    async with running_host(tmp_path / "logs", case.settings) as host:
        engine = await load(host, replace(case.order, placement=placement))
        await engine.drop_weights()
        await engine.wake()
        assert "Paris" in text_of(await post(engine, CHAT, chat("What is the capital of France?")))
        await engine.drop_weights()
        with (tmp_path / "model/model.safetensors").open("r+b") as file:
            entries, start = read_entries(file)
            begin, end = entries["model.layers.14.mlp.down_proj.weight"].data_offsets
            file.seek(start + begin)
            file.write(bytes(end - begin))
        with pytest.raises(EngineFailed, match="answered differently"):
            await engine.wake()


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    return FakeNvml(tmp_path / "nvml", [card() for _ in range(4)]).install(monkeypatch)


@pytest.fixture
def vllm(tmp_path, nvml):
    return FakeVllm(tmp_path / "vllm", nvml)


@pytest.fixture
async def host(tmp_path, vllm):
    async with running_host(tmp_path / "logs", named(vllm.binary)) as host:
        yield host


def held(engine, gpu):
    return Prober().sample({"a": engine.pid}).held["a"][gpu]


async def test_it_is_told_the_whole_plan(host, vllm, nvml):
    gpus = nvml.uuids[::-1]
    spec = {"args": {"seed": 7, "enforce_eager": True}, "env": {"VLLM_CACHE_ROOT": "/c"}}
    split = {"gpu_layers": (10, 6), "tensor_parallel": 2, "cpu_offload_bytes": GiB // 4}
    order = vllm_order(gpus, spec=spec, kv_type="fp8", parks=False, **split)
    engine = await load(host, order)
    [started] = vllm.events("starting")
    arguments = {
        "uds": str(engine.socket),
        "kv_cache_memory_bytes": vllm_kv_bytes(order.files.shape, order.placement.launch),
        "kv_cache_dtype": "fp8",
        "max_model_len": 2048,
        "max_num_seqs": 2,
        "tensor_parallel_size": 2,
        "pipeline_parallel_size": 2,
        "cpu_offload_gb": 0.25,
        "enable_sleep_mode": None,
        "seed": "7",
        "enforce_eager": True,
    }
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "VLLM_PP_LAYER_PARTITION": "10,6",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CACHE_ROOT": "/c",
    }
    assert arguments.items() <= started["args"].items()
    assert variables.items() <= started["env"].items()
    assert await engine.ask("/is_sleeping", timeout_s=5) is None
    assert engine.adapt(CHAT, chat("hi")) is None
    assert engine.adapt(CHAT, chat("hi", 10**6))["max_tokens"] == 2048
    with pytest.raises(Unsupported, match="task: embed"):
        engine.adapt("/v1/embeddings", {})


async def test_what_sleep_frees_can_be_measured(host, vllm, nvml):
    gpu = nvml.uuids[0]
    vllm.behave("*", weights=18 * GiB)
    engine = await load(host, vllm_order([gpu]))
    ready = held(engine, gpu)
    for left in (CONTEXT_BYTES, 16 * GiB):
        vllm.behave("*", sleep_leaves=left)
        await engine.park()
        assert held(engine, gpu) == left
        await engine.wake()
        assert held(engine, gpu) == ready > 18 * GiB
    assert {event["level"] for event in vllm.events("sleeping")} == {1}


@pytest.mark.parametrize(
    ("fault", "cause"), [("sleep_fails", Cause.CRASHED), ("wake_fails", Cause.OUT_OF_MEMORY)]
)
async def test_a_failed_sleep_or_wake_ends_the_engine(host, vllm, nvml, fault, cause):
    vllm.behave("*", **{fault: True})
    engine = await load(host, vllm_order(nvml.uuids[:1]))
    with pytest.raises(EngineFailed, match=f"failed to {fault.split('_')[0]}") as raised:
        await engine.park()
        await engine.wake()
    assert raised.value.failure.cause is cause
    assert Prober().sample({}).gpus[0].free_bytes == 24 * GiB


async def test_parked_without_its_weights_it_reads_them_again(host, vllm, nvml):
    engine = await load(host, vllm_order(nvml.uuids[:1]))
    for park in (engine.drop_weights, engine.park, engine.drop_weights):
        await park()
        assert held(engine, nvml.uuids[0]) == CONTEXT_BYTES
        await engine.wake()
    assert [event["level"] for event in vllm.events("sleeping")] == [2, 1, 2]
    assert len(vllm.events("reloaded")) == 2


@pytest.mark.parametrize(
    ("fault", "said"),
    [("reload_spoils", "answered differently"), ("reload_fails", "failed to wake")],
)
async def test_a_bad_reload_ends_the_engine_and_is_remembered(host, vllm, nvml, fault, said):
    vllm.behave("*", **{fault: True})
    engine = await load(host, vllm_order(nvml.uuids[:1]))
    await engine.drop_weights()
    with pytest.raises(EngineFailed, match=said) as raised:
        await engine.wake()
    assert raised.value.failure.learned == Measured(reload_fails=True)


@pytest.mark.parametrize(
    ("need", "setting"), [({"kv_needs": GiB // 3}, "kv_scale"), ({"media_tokens": 3000}, "ubatch")]
)
async def test_it_starts_with_what_it_said_it_needed(host, vllm, nvml, need, setting):
    vllm.behave("*", **need)
    with pytest.raises(EngineFailed, match="than was planned") as raised:
        await load(host, vllm_order(nvml.uuids[:1]))
    value = getattr(raised.value.failure.learned, setting)
    await load(host, vllm_order(nvml.uuids[:1], **{setting: value}))
    assert vllm.events("starting")[-1]["args"]["kv_cache_memory_bytes"] < GiB // 3 + GiB // 50


@pytest.mark.parametrize(("config", "stages"), [(GPT_OSS, (24,)), (GEMMA3_4B, (11, 23))])
async def test_it_takes_the_planned_kv_cache_and_refuses_less(host, nvml, tmp_path, config, stages):
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = {"context": 32768, "slots": 1, "gpu_layers": stages, "folder": tmp_path}
    order = partial(vllm_order, nvml.uuids[: len(stages)], shape=read_safetensors(config, []))
    await load(host, order(**settings))
    with pytest.raises(EngineFailed, match="larger KV cache"):
        await load(host, order(**settings, kv_scale=0.95))


async def test_a_worker_and_its_shared_memory_go_with_the_server(host, vllm, nvml):
    vllm.behave("*", worker=True)
    engine = await load(host, vllm_order(nvml.uuids[:1]))
    segment = Path(f"/dev/shm/psm_fake{vllm.events('worker')[0]['pid']}")
    scratch = Path(vllm.events("starting")[0]["env"]["TMPDIR"])
    assert held(engine, nvml.uuids[0]) > GiB
    assert segment.exists() and scratch.exists()
    os.kill(engine.pid, signal.SIGKILL)
    await engine.exited()
    assert Prober().sample({}).gpus[0].free_bytes == 24 * GiB
    assert not segment.exists() and not scratch.exists()


async def test_failed_loads_name_their_cause(host, vllm, nvml):
    cases = {
        Cause.CPU_ONLY_BUILD: {"no_gpu": "announced"},
        Cause.OUT_OF_MEMORY: {"weights": 30 * GiB},
        Cause.UNDEFINED_SYMBOL: {"dies": "ImportError: vllm/_C.abi3.so: undefined symbol: _ZN3c10"},
        Cause.MISPLACED: {"dies": "RuntimeError: Failed to infer device type, please set"},
    }
    for cause, behaviour in cases.items():
        vllm.behave(cause, **behaviour)
    orders = [vllm_order([gpu], name=cause) for gpu, cause in zip(nvml.uuids, cases, strict=True)]
    orders.append(vllm_order(spec={"args": {"no-such-thing": 1}}))
    errors = await asyncio.gather(*(load(host, o) for o in orders), return_exceptions=True)
    assert [error.failure.cause for error in errors] == [*cases, Cause.BAD_ARGUMENT]
    assert all(error.failure.advice for error in errors)


async def test_a_prefill_shows_progress_and_a_hung_core_shows_none(host, vllm, nvml):
    vllm.behave("*", prefill_s=0.002)
    engine = await load(host, vllm_order(nvml.uuids[:1]))
    asking = asyncio.create_task(post(engine, CHAT, chat("word " * 2000)))
    seen = {}
    while len(seen) < 3:
        if progress := await engine.progress():
            seen[progress.counter] = progress
    assert progress.stage == "prefill"
    assert 0 < progress.done_tokens < 2000
    vllm.behave("*", hang=True)
    await asyncio.sleep(0.3)
    before = await engine.progress()
    await asyncio.sleep(0.2)
    assert (await engine.progress()).counter == before.counter
    assert await engine.ask("/health", timeout_s=5, text=True) is not None
    asking.cancel()


def test_cpu_time_counts_as_progress_only_for_as_long_as_a_step_can_take(monkeypatch):
    reader, counters = ProgressReader(2048), []
    for second in range(100, 2000, 10):
        monkeypatch.setattr("time.monotonic", lambda second=second: second)
        counters.append(reader.read("vllm:num_requests_running 1.0", cpu_s=second).counter)
    assert counters[0] < counters[10]
    assert counters[-1] == counters[-10]


def test_builds_are_told_apart_without_running_them(tmp_path):
    official, cpu = FakeVllm(tmp_path / "a"), FakeVllm(tmp_path / "b", version="0.36.0+cpu")
    wrapper = tmp_path / "wrapper"
    wrapper.write_text('#!/bin/sh\nexec vllm "$@"\n')
    found = [discover(named(b))[Engine.VLLM] for b in (official.binary, cpu.binary, wrapper)]
    assert [(each.build, each.gpu, each.cpu, each.parks_on_gpu) for each in found] == [
        ("vllm 0.36.0", True, False, True),
        ("vllm 0.36.0+cpu", False, True, False),
        ("vllm (version unknown)", True, False, True),
    ]
    assert Engine.VLLM not in discover(named(tmp_path / "missing"))


@pytest.mark.parametrize(
    "key",
    """
    gpu-memory-utilization gpu_memory_utilization --max-model-len tensor-par -tp host config
    data-parallel-size speculative-config.model no-enable-sleep-mode enable-log-requests dtype
    kv-cache-memory port=1 n
    """.split(),  # noqa: SIM905
)
def test_plan_breaking_arguments_are_refused_in_any_spelling(key):
    with pytest.raises(InputError, match=f"args.{key} is (refused|not the long name)"):
        check_settings(ModelSpec(source="m", args={key: "float32"}), Engine.VLLM)


@pytest.mark.parametrize("name", ["VLLM_SERVER_DEV_MODE", "VLLM_PP_LAYER_PARTITION"])
def test_plan_breaking_variables_are_refused(name):
    with pytest.raises(InputError, match=f"env.{name} is refused"):
        check_settings(ModelSpec(source="m", env={name: "1"}), Engine.VLLM)


def test_other_arguments_pass_and_a_value_cannot_become_an_option():
    args = {"chat_template": "--port", "enable-prefix-caching": False, "dtype": "half"}
    assert user_arguments(args | {"compilation-config.cudagraph_mode": "NONE"}) == [
        "--chat-template=--port",
        "--no-enable-prefix-caching",
        "--dtype=half",
        "--compilation-config.cudagraph_mode=NONE",
    ]
