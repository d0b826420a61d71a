"""Clients that leave, crowd in, read slowly or ask for too much, on real engines."""

import contextlib
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from fit.units import MiB
from tests.support.running import eventually
from tests.support.traffic import await_instance, chat_body, post, ready, send

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
WORD = {"logit_bias": {"300": 100}}
"""Keeps the stand-in's output valid text, with no end."""


def cpu_s_in(process, seconds):
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return sum(process.cpu_times()[:2]) - before


def tokens(count, first=300):
    return [first + n % 50 for n in range(count)]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_work_running_or_queued(serve, endless, stream):
    roost = serve(m=endless | {"slots": 1, "context": 8192})
    engine = psutil.Process(ready(roost, "m")["pid"])
    running = send(roost, chat_body("m", stream=stream, max_tokens=8000))
    await_instance(roost, "m", running=1, stage="decode")
    queued = send(roost, chat_body("m", stream=stream, max_tokens=8000))
    await_instance(roost, "m", waiting=1)
    queued.close()
    await_instance(roost, "m", running=1, waiting=0)
    running.close()
    await_instance(roost, "m", running=0)
    eventually(lambda: cpu_s_in(engine, 0.3) < 0.02, 10)
    assert ready(roost, "m")["pid"] == engine.pid


def test_a_client_that_leaves_the_queue_for_room_evicts_nothing(serve, endless):
    large = endless | {"context": 8192}
    roost = serve(busy=large, late=large)
    pid = ready(roost, "busy")["pid"]
    with contextlib.closing(send(roost, chat_body("busy", stream=True, max_tokens=8000))):
        await_instance(roost, "busy", running=1)
        with contextlib.closing(send(roost, chat_body("late"))):
            eventually(lambda: roost.client.status()["queue"])
        eventually(lambda: not roost.client.status()["queue"] and not roost.instances("late"))
        await_instance(roost, "busy", state="ready", pid=pid, running=1)


def test_a_full_queue_answers_429_with_retry_after(serve, endless):
    large = endless | {"context": 8192, "slots": 1}
    roost = serve({"max_queue": 2}, m=large, cold=large)
    ready(roost, "m")
    with contextlib.ExitStack() as clients:
        for _ in range(3):
            clients.callback(send(roost, chat_body("m", stream=True, max_tokens=8000)).close)
        await_instance(roost, "m", running=1, waiting=2)
        at_the_engine = post(roost, chat_body("m"))
        for _ in range(2):
            clients.callback(send(roost, chat_body("cold")).close)
        eventually(lambda: [q for q in roost.client.status()["queue"] if q["requests"] == 2])
        for_room = post(roost, chat_body("cold"))
    for response in (at_the_engine, for_room):
        assert (response.status, response.json["error"]["code"]) == (429, "queue_full")
        assert int(response.getheader("Retry-After")) >= 1


def test_a_slow_reader_grows_no_memory_and_costs_no_one_the_engine(serve, tiny):
    roost = serve({"stall_timeout": 4}, m=tiny)
    pid, runner = ready(roost, "m")["pid"], roost.titled("Runner")
    before = runner.memory_info().rss
    # With these alternatives listed for each token, the whole answer takes 60 MB.
    body = {"model": "m", "prompt": "w1", "max_tokens": 2000, "logprobs": 400, "stream": True}
    with contextlib.closing(send(roost, body | WORD, COMPLETIONS, receive_buffer=4096)) as reader:
        await_instance(roost, "m", running=1)
        sizes = []
        eventually(
            lambda: sizes.append(runner.memory_info().rss) or not roost.instances()[0]["running"]
        )
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            reader.getresponse().read()
    assert max(sizes) - before < 10 * MiB
    assert ready(roost, "m")["pid"] == pid


@pytest.mark.parametrize("max_tokens", [200, None])
def test_requests_that_would_overflow_the_shared_pool_wait(serve, tiny, max_tokens):
    roost = serve(m=tiny | {"context": 1024, "slots": 4})

    def ask(number):
        prompt = tokens(700, first=300 + 100 * number)
        body = {"model": "m", "prompt": prompt, "max_tokens": max_tokens, "stream": True}
        with contextlib.closing(send(roost, body | WORD, COMPLETIONS)) as connection:
            *_, last, done, _ = connection.getresponse().read().split(b"\n\n")
        assert done == b"data: [DONE]"
        return json.loads(last.removeprefix(b"data: "))["usage"]["completion_tokens"]

    with ThreadPoolExecutor(4) as pool:
        assert min(pool.map(ask, range(4))) >= (max_tokens or 300)


def test_a_request_that_was_just_abandoned_does_not_fail_the_next(serve, endless):
    roost = serve(m=endless | {"context": 512, "slots": 2})
    ready(roost, "m")
    first = {"model": "m", "prompt": tokens(100), "max_tokens": 400}
    with contextlib.closing(send(roost, first, COMPLETIONS)):
        eventually(lambda: roost.instances("m")[0]["done_tokens"])
    second = roost.openai.completions.create(
        model="m", prompt=tokens(400, first=900), max_tokens=20, stream=True
    )
    assert list(second)[-1].choices[0].finish_reason == "length"
    await_instance(roost, "m", running=0, requests=3)


def test_a_prompt_over_the_band_is_refused_with_both_figures_and_never_cut(serve, tiny):
    roost = serve(m=tiny | {"context": {"min": 512, "max": 1024}})
    pid = ready(roost, "m")["pid"]
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as caught:
            roost.openai.completions.create(model="m", prompt=tokens(1500), stream=stream)
        assert caught.value.code == "context_length_exceeded"
        assert (caught.value.body["n_prompt_tokens"], caught.value.body["n_ctx"]) == (1500, 1024)
    assert ready(roost, "m")["pid"] == pid
