"""A live Roost on two fake cards, with a fake vLLM and a scripted llama-server.

The scheduler, the runner and the processes are real. The dry_gpu tests use a real llama-server.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import psutil
import pytest

from fit.units import GiB
from tests.serve_apps.runner.conftest import STALL_S
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_llama_server import write_fake_llama_server
from tests.support.fake_nvml import FakeNvml, card
from tests.support.fake_vllm import FakeVllm
from tests.support.running import Roost, alive, eventually
from tests.support.standins import write_standin
from tests.support.traffic import (
    apply,
    await_instance,
    chat_body,
    error_ending,
    files_with_canary,
    freeze,
    open_stream,
    post,
    ready,
    send,
)

pytestmark = pytest.mark.slow

CARD_BYTES = 8 * GiB
WORTH_PARKING_S = 1.5
"""An engine that starts as fast as it wakes is rightly stopped."""
needs_ram = pytest.mark.skipif(
    psutil.virtual_memory().available < 12 * GiB, reason="two vLLMs claim that much real RAM"
)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    nvml = FakeNvml(folder / "nvml", [card(CARD_BYTES), card(CARD_BYTES)])
    vllm = FakeVllm(tmp_path_factory.mktemp("vllm"), nvml)
    llama = folder / "llama"
    binaries = {"vllm": vllm.binary, "llama.cpp": write_fake_llama_server(llama)}
    engines = {name: {"binary": str(path)} for name, path in binaries.items()}
    sources = SimpleNamespace(
        # Its KV cache of 4 GiB stands in for weights, so that one card holds one of these.
        vllm={"source": str(write_checkpoint(folder / "v")), "engine": "vllm", "context": 2**24},
        scripted={"source": str(write_standin("tiny", folder / "tiny.gguf")), "device": "cpu"},
    )
    catalogue = {"models": {}, "engines": engines}
    with Roost(folder, catalogue, env=nvml.environment({})) as roost:
        yield SimpleNamespace(
            roost=roost, nvml=nvml, vllm=vllm, llama=llama, engines=engines, sources=sources
        )
    assert files_with_canary(roost.home) == []


@pytest.fixture
def serve(machine):
    """`serve(free, policy, NAME=SETTINGS, ...)`: other programs leave `free` GiB of each card."""

    def change(free=(8, 8), policy=None, **models):
        leave_free(machine, *free)
        policy = {"start_ahead": False} | (policy or {})
        catalogue = {"models": models, "engines": machine.engines, "policy": policy}
        apply(machine.roost, catalogue)
        return machine.roost

    yield change
    (machine.llama / "slow").unlink(missing_ok=True)
    eventually(lambda: not change().instances())


def leave_free(machine, *free_gib):
    for index, free in enumerate(free_gib):
        machine.nvml.set_card(index, foreign=CARD_BYTES - int(free * GiB))
    machine.roost.client.status()


def events_of(machine, *models):
    return [(e["model"], e["event"]) for e in machine.vllm.events() if e["model"] in models]


def said(roost, phrase):
    return any(phrase in decision["message"] for decision in roost.client.status()["decisions"])


@needs_ram
def test_a_displaced_vllm_sleeps_and_wakes_in_the_same_process(machine, serve):
    roost = serve((8, 0), first=machine.sources.vllm, second=machine.sources.vllm)
    for name in ("first", "second"):
        machine.vllm.behave(name, start_s=WORTH_PARKING_S)
    pid = ready(roost, "first")["pid"]
    ready(roost, "second")
    assert await_instance(roost, "first", state="parked")["claims"][machine.nvml.uuids[0]] < GiB
    assert ready(roost, "first")["pid"] == pid
    events = events_of(machine, "first", "second")
    assert events.index(("first", "slept")) < events.index(("second", "starting"))
    assert [event for model, event in events if model == "first"][-2:] == ["waking", "woke"]


@needs_ram
def test_a_model_is_started_ahead_and_parked_and_gives_way_to_a_request(machine, serve):
    # Settings of its own, so that the quick starts that other tests measured do not count for it.
    likely = machine.sources.vllm | {"context": 2**22, "slots": 1, "env": {"LIKELY": "1"}}
    asked = likely | {"env": {}, "idle_timeout": "1h"}
    machine.vllm.behave("likely", start_s=600)
    machine.vllm.behave("later", start_s=WORTH_PARKING_S)
    roost = serve((8, 0), {"start_ahead": True}, asked=asked, likely=likely)
    ready(roost, "asked")
    roost.client.unload("asked")
    eventually(lambda: ("likely", "starting") in events_of(machine, "likely"), 60)
    ready(roost, "asked")
    assert said(roost, "it was only started ahead")

    roost = serve((8, 0), {"start_ahead": True}, later=likely)
    pid = eventually(lambda: roost.instances("later", "parked"), 60)[0]["pid"]
    assert ready(roost, "later")["pid"] == pid


@needs_ram
def test_two_vllms_for_one_card_start_one_after_the_other(machine, serve):
    small = machine.sources.vllm | {"context": 2**22, "slots": 1}
    roost = serve((8, 0), left=small, right=small)
    for name in ("left", "right"):
        machine.vllm.behave(name, start_s=0.3)
    with ThreadPoolExecutor() as pool:
        assert len(list(pool.map(roost.chat, ["left", "right"]))) == 2
    events = [event for _, event in events_of(machine, "left", "right")]
    assert events == ["starting", "started"] * 2
    assert machine.vllm.events("starting")[-1]["args"]["kv_cache_memory_bytes"] >= GiB


@needs_ram
def test_a_sleep_that_frees_too_little_ends_in_a_stop(machine, serve):
    roost = serve((8, 0), leaky=machine.sources.vllm, next=machine.sources.vllm)
    machine.vllm.behave("leaky", sleep_leaves=4 * GiB, start_s=WORTH_PARKING_S)
    leaky = psutil.Process(ready(roost, "leaky")["pid"])
    ready(roost, "next")
    assert ("leaky", "slept") in events_of(machine, "leaky")
    assert not alive(leaky)
    assert said(roost, "freed too little")


def test_a_vllm_that_silently_misses_its_gpu_is_a_failed_load(machine, serve):
    roost = serve(lost=machine.sources.vllm)
    machine.vllm.behave("lost", no_gpu=True)
    error = post(roost, chat_body("lost")).json["error"]
    assert (error["code"], error["load_failure"]["cause"]) == ("load_failed", "misplaced")
    assert "roost doctor" in error["message"]


def test_llama_cpp_with_no_layer_on_its_gpu_is_a_failed_load(machine, serve):
    roost = serve(m=machine.sources.scripted | {"device": "gpu"})
    error = post(roost, chat_body("m")).json["error"]
    assert error["code"] == "load_failed"
    assert "0 of 5 layers" in error["message"]


def test_a_hang_is_found_even_if_every_client_gives_up_sooner(machine, serve):
    roost = serve(policy={"stall_timeout": STALL_S}, hung=machine.sources.vllm)
    engine = psutil.Process(ready(roost, "hung")["pid"])
    machine.vllm.behave("hung", hang=True)

    def give_up_once():
        with contextlib.suppress(openai.APITimeoutError):
            roost.chat("hung", timeout=STALL_S / 3)
        await_instance(roost, "hung", running=0)
        return not alive(engine)

    eventually(give_up_once)
    machine.vllm.behave("hung", hang=False)
    assert roost.chat("hung").choices[0].message.content.startswith("Paris")


def test_keep_alive_comments_are_not_progress(machine, serve):
    roost = serve(policy={"stall_timeout": 1.5}, m=machine.sources.scripted)
    script = [OPENING["chat"], *[0.1, ":\n\n"] * 300, "data: [DONE]\n\n"]
    assert error_ending(open_stream(roost, "chat", "m", script=script))["code"] == "engine_stalled"


def test_an_engine_frozen_while_it_loads_is_replaced(machine, serve):
    roost = serve(policy={"stall_timeout": 1.5}, m=machine.sources.scripted)
    (machine.llama / "slow").touch()
    with contextlib.closing(send(roost, chat_body("m"))) as connection:
        (loading,) = eventually(lambda: [i for i in roost.instances("m", "loading") if i["pid"]])
        freeze(loading["pid"])
        (machine.llama / "slow").unlink()
        assert connection.getresponse().status == 200
    assert ready(roost, "m")["pid"] != loading["pid"]


CHUNK = 'data: {"choices": [{"index": 0, "delta": {"content": "error"}, "text": "error"}]}\n\n'
OPENING = {
    "chat": CHUNK,
    "completions": CHUNK,
    "responses": 'event: response.created\ndata: {"type": "response.created"}\n\n',
    "messages": 'event: message_start\ndata: {"type": "message_start"}\n\n',
}
FAULT = '{"code":500,"message":"Compute error.","type":"server_error"}'
OWN_ERRORS = [
    *((dialect, f'data: {{"error":{FAULT}}}\n\n') for dialect in OPENING),
    ("chat", f'data: {{"error": {FAULT}}}\n\ndata: [DONE]\n\n'),
    ("messages", f"event: error\ndata: {FAULT}\n\n"),
    ("responses", f'event: response.failed\ndata: {{"response": {{"error": {FAULT}}}}}\n\n'),
]


def test_an_engines_own_error_event_reaches_each_client_typed(machine, serve):
    roost = serve(m=machine.sources.scripted)
    for dialect, event in OWN_ERRORS:
        script = [OPENING[dialect], 0.02, event[:15], 0.02, event[15:]]
        error = error_ending(open_stream(roost, dialect, "m", script=script))
        assert (error["code"], error["message"]) == ("engine_error", "Compute error."), dialect


def test_a_stream_that_the_engine_ends_early_never_looks_complete(machine, serve):
    roost = serve(m=machine.sources.scripted)
    for dialect, opening in OPENING.items():
        for ending in ([], ['data: {"cho', None]):
            stream = open_stream(roost, dialect, "m", script=[opening, 0.02, *ending])
            assert error_ending(stream)["code"] == "engine_failed", (dialect, ending)


def test_an_error_in_place_of_the_first_event_gets_its_http_status(machine, serve):
    roost = serve(m=machine.sources.scripted)
    event = 'data: {"error": {"code": 400, "message": "No such grammar.", "param": "grammar"}}\n\n'
    response = post(roost, chat_body("m", script=[event]))
    assert response.status == 400
    assert response.json["error"]["code"] == "invalid_request"
    assert response.json["error"]["param"] == "grammar"
