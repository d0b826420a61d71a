"""Real engines killed, frozen and slow, as the official clients see it."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.serve_apps.runner.conftest import STALL_S
from tests.support.running import alive, eventually
from tests.support.traffic import (
    DIALECTS,
    PROMPT,
    await_instance,
    chat_body,
    error_ending,
    freeze,
    open_stream,
    ready,
    send,
)

pytestmark = pytest.mark.slow

IMPATIENT = {"stall_timeout": STALL_S}


def started(stream):
    for _ in range(3):
        next(stream)
    return stream


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_killed_engine_ends_its_stream_with_a_typed_error(serve, endless, dialect):
    roost = serve(m=endless)
    pid = ready(roost, "m")["pid"]
    stream = started(open_stream(roost, dialect, "m"))
    os.kill(pid, signal.SIGKILL)
    error = error_ending(stream)
    assert error["code"] == "engine_failed"
    assert "killed" in error["message"]
    assert roost.chat("m").choices[0].finish_reason == "length"


def test_a_frozen_engine_fails_its_stream_and_holds_up_no_other_model(serve, endless, tiny):
    roost = serve(IMPATIENT, m=endless, other=tiny)
    engine = psutil.Process(ready(roost, "m")["pid"])
    stream = started(open_stream(roost, "chat", "m"))
    freeze(engine.pid)
    assert roost.chat("other", max_tokens=1).usage.completion_tokens == 1
    assert error_ending(stream)["code"] == "engine_stalled"
    assert roost.chat("m").choices[0].finish_reason == "length"
    assert not alive(engine)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_before_the_first_byte_a_request_is_retried_unseen(serve, endless, number):
    roost = serve(IMPATIENT, m=endless)
    pid = ready(roost, "m")["pid"]
    freeze(pid)
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(roost.chat, "m", PROMPT)
        streamed = pool.submit(lambda: list(roost.chat("m", PROMPT, stream=True)))
        await_instance(roost, "m", running=2)
        os.kill(pid, number)
        assert whole.result().usage.completion_tokens == 8
        assert streamed.result()[-1].choices[0].finish_reason == "length"
    assert ready(roost, "m")["pid"] != pid


def test_an_engine_frozen_while_idle_is_replaced_unasked(serve, tiny):
    roost = serve(IMPATIENT, m=tiny | {"pinned": True})
    engine = psutil.Process(ready(roost, "m")["pid"])
    freeze(engine.pid)
    eventually(lambda: not alive(engine))
    assert eventually(lambda: roost.instances("m", "ready") and ready(roost, "m"))


def test_an_engine_frozen_while_parked_does_not_hold_up_its_request(serve, endless):
    large = endless | {"context": 8192}
    roost = serve(IMPATIENT, a=large, b=large)
    engine = psutil.Process(ready(roost, "a")["pid"])
    ready(roost, "b")
    await_instance(roost, "a", state="parked")
    freeze(engine.pid)
    assert roost.chat("a").usage.completion_tokens == 8
    assert not alive(engine)
    assert any("suspended" in d["message"] for d in roost.client.status()["decisions"])


def test_a_long_prefill_is_no_hang_and_status_shows_its_progress(serve, endless):
    """M5, T7. Its steps are so small that it outlasts the timeout on any machine."""
    roost = serve({"stall_timeout": 2}, m=endless | {"context": 4096, "ubatch": 2, "slots": 1})
    pid = ready(roost, "m")["pid"]
    prompt = {"model": "m", "prompt": [100 + n % 50 for n in range(4000)], "max_tokens": 1}
    seen = []
    with contextlib.closing(send(roost, prompt | {"stream": True}, "/v1/completions")):
        await_instance(roost, "m", stage="prefill", total_tokens=4000)
        for _ in range(12):
            time.sleep(0.25)
            seen += roost.instances("m")
    assert {(i["pid"], i["stage"], i["total_tokens"]) for i in seen} == {(pid, "prefill", 4000)}
    assert 0 < seen[0]["done_tokens"] < seen[-1]["done_tokens"] < 4000


def test_one_batch_that_outlasts_the_timeout_is_no_hang(serve, endless):
    roost = serve({"stall_timeout": 3}, m=endless | {"context": 2048, "ubatch": 2048})
    pid = ready(roost, "m")["pid"]
    prompt = [100 + n % 50 for n in range(2000)]
    reply = roost.openai.completions.create(model="m", prompt=prompt, max_tokens=1)
    assert reply.usage.prompt_tokens == 2000
    assert ready(roost, "m")["pid"] == pid


def test_a_pause_of_roost_itself_is_not_blamed_on_its_engine(serve, endless):
    roost = serve({"stall_timeout": 2}, m=endless)
    pid, runner = ready(roost, "m")["pid"], roost.titled("Runner")
    with contextlib.closing(send(roost, chat_body("m", max_tokens=1900))):
        await_instance(roost, "m", stage="decode")
        runner.suspend()
        time.sleep(2.1)
        runner.resume()
    assert ready(roost, "m")["pid"] == pid
