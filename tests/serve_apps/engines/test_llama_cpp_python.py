"""The engine contract, and what is refused, on the real llama-cpp-python."""

import asyncio
import base64
import json
from array import array
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from fit.estimate import estimate
from fit.launch import Engine
from placement.config.catalogue import ModelSpec
from placement.errors import InputError
from placement.probes.processes import resident_bytes
from placement.protocol.failures import Cause
from serve_apps.engines.interface import EngineFailed, Unsupported
from serve_apps.engines.llama_cpp_python.adapter import refuse_unsupported, settings_for
from serve_apps.engines.llama_cpp_python.protocol import TextCutter
from serve_apps.engines.registry import check_settings
from tests.serve_apps.engines.contract import CAPITAL, COUNTING, EngineCase, EngineContract
from tests.support.engines import CHAT, chat, load, order_for, post, request, text_of
from tests.support.models import minilm_gguf, smol_gguf
from tests.support.standins import SHAPES, WINDOW, write

pytestmark = pytest.mark.slow

COMPLETIONS, EMBEDDINGS = "/v1/completions", "/v1/embeddings"


def python_order(path, **settings):
    return order_for(path, engine=Engine.LLAMA_CPP_PYTHON, **settings)


async def refusal(engine, route, body):
    async with request(engine, route, body) as response:
        assert response.status == 400
        return (await response.json())["error"]


class OwnChecks:
    """Run on the contract's engine, before its last tests end it."""

    async def test_it_keeps_within_its_estimate_and_its_prompt_through_a_park(self, engine):
        await post(engine, CHAT, chat(CAPITAL))
        footprint = estimate(engine.order.files.shape, engine.order.placement.launch)
        private_bytes, all_bytes = resident_bytes([engine.pid])
        assert all_bytes < footprint.host.total
        assert private_bytes < footprint.host.total - footprint.mapped_bytes
        await engine.park()
        await engine.wake()
        usage = (await post(engine, CHAT, chat(CAPITAL)))["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1

    @pytest.mark.parametrize("stream", [False, True])
    async def test_a_long_prompt_is_refused_with_its_size(self, engine, stream):
        body = chat("word " * 3000, stream=stream)
        error = await refusal(engine, CHAT, body)
        counted = await engine.count_tokens(CHAT, json.dumps(body).encode())
        assert (error["code"], error["n_ctx"]) == ("context_length_exceeded", 1024)
        assert error["n_prompt_tokens"] == counted > 3000

    async def test_a_client_that_leaves_in_a_prefill_frees_it(self, engine):
        long = chat(" ".join(map(str, range(240))), 100)
        asking = asyncio.create_task(post(engine, CHAT, long))
        while not ((seen := await engine.progress()) and seen.stage == "prefill"):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        asking.cancel()
        await asyncio.wait([asking])
        while (slot := (await engine.ask("/slots", timeout_s=5))[0])["is_processing"]:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        assert slot["n_prompt_tokens_processed"] < 700
        assert "Paris" in text_of(await post(engine, CHAT, chat(CAPITAL)))

    async def test_a_schema_is_kept_and_a_cut_reply_says_length(self, engine):
        city = {"enum": ["Lyon, on the Rhône"]}
        schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        whole = await post(engine, CHAT, chat(CAPITAL, 60, response_format=wanted))
        assert json.loads(text_of(whole)) == {"city": "Lyon, on the Rhône"}
        cut = await post(engine, CHAT, chat(CAPITAL, 3, response_format=wanted))
        reasons = [reply["choices"][0]["finish_reason"] for reply in (whole, cut)]
        assert reasons == ["stop", "length"]

    async def test_stops_seeds_and_biases_are_obeyed(self, engine):
        async def text(**more):
            reply = await post(engine, COMPLETIONS, COUNTING | {"max_tokens": 9} | more)
            return reply["choices"][0]["text"]

        assert await text(stop=", 9") == " 7, 8"
        hot = {"temperature": 5, "min_p": 0}
        assert await text(seed=1, **hot) == await text(seed=1, **hot) != await text(seed=2, **hot)
        assert await text(**hot) != await text(**hot)
        [token] = (await engine.ask("/tokenize", b'{"content": " cat"}', timeout_s=5))["tokens"]
        assert await text(logit_bias={str(token): 100}) == " cat" * 9

    async def test_a_stream_gives_its_usage_when_asked(self, engine):
        body = chat(CAPITAL, 20, stream=True, stream_options={"include_usage": True})
        async with request(engine, CHAT, body | {"ignore_eos": True}) as response:
            *_, usage, done = (await response.text()).strip().split("\n\n")
        assert json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == 20
        assert done == "data: [DONE]"

    @pytest.mark.parametrize(
        ("change", "named"),
        [
            ({"prompt": [10**6]}, "vocabulary"),
            ({"prompt": ""}, "empty"),
            ({"top_p": 7}, "top_p"),
            ({"logit_bias": {"-5": 1}}, "vocabulary"),
            ({"grammar": "root ::= ("}, "grammar"),
            ({"response_format": {"type": "json_object", "schema": {"type": "x"}}}, "schema"),
        ],
    )
    async def test_a_bad_request_is_refused_by_name(self, engine, change, named):
        assert named in (await refusal(engine, COMPLETIONS, COUNTING | change))["message"]


class TestLlamaCppPython(EngineContract, OwnChecks):
    @pytest.fixture(scope="class")
    @classmethod
    def engine_case(cls):
        return EngineCase(
            order=python_order(smol_gguf(), context=1024, ubatch=128, spec={"args": {"threads": 1}})
        )


async def test_embeddings_match_llama_cpp_and_a_long_input_is_not_cut(host):
    orders = (make(minilm_gguf(), context=512) for make in (python_order, order_for))
    ours, theirs = await asyncio.gather(*(load(host, order) for order in orders))
    body = {"input": [f"sentence number {n}" for n in range(20)]}
    packed = await post(ours, EMBEDDINGS, body | {"encoding_format": "base64"})
    expected = await post(theirs, EMBEDDINGS, body)
    assert packed["usage"] == expected["usage"]
    for got, wanted in zip(packed["data"], expected["data"], strict=True):
        vector = array("f", base64.b64decode(got["embedding"])).tolist()
        assert vector == pytest.approx(wanted["embedding"], abs=2e-3)
    error = await refusal(ours, EMBEDDINGS, {"input": ["short", "word " * 600]})
    assert (error["code"], error["n_prompt_tokens"]) == ("context_length_exceeded", 602)


async def test_a_prefix_is_reused_only_while_the_sliding_window_still_holds_it(host, tmp_path):
    shape = replace(SHAPES["tiny"], arch="gemma3", tied=True, keys={WINDOW: 32})
    write(shape, tmp_path / "window.gguf", True)
    engine = await load(host, python_order(tmp_path / "window.gguf", ubatch=32))

    async def cached(prompt):
        reply = await post(engine, COMPLETIONS, {"prompt": prompt, "max_tokens": 1})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    story = list(range(300, 900))
    await cached(story)
    assert await cached([*story, 5]) == 600
    assert await cached([*story[:100], 5]) == 0


async def test_failed_loads_name_their_cause(host, tiny, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(tiny.read_bytes()[:-5000])
    good = python_order(tiny)
    cases = {
        Cause.BAD_FILE: replace(good, files=replace(good.files, path=cut)),
        Cause.CPU_ONLY_BUILD: python_order(tiny, gpus=["GPU-a"], gpu_layers=(3,)),
        Cause.BAD_ARGUMENT: python_order(tiny, cpu_moe=1),
    }
    errors = await asyncio.gather(*(load(host, o) for o in cases.values()), return_exceptions=True)
    assert all(isinstance(error, EngineFailed) for error in errors)
    assert [error.failure.cause for error in errors] == list(cases)


async def test_it_answers_while_its_cores_are_shared_out(host, tiny):
    engines = await asyncio.gather(*(load(host, python_order(tiny, name=n)) for n in "ab"))
    host.share_cores(engines)
    for engine in engines:
        reply = await post(
            engine, COMPLETIONS, {"prompt": [7], "max_tokens": 3, "ignore_eos": True}
        )
        assert reply["usage"]["completion_tokens"] == 3


async def test_it_locks_no_memory_and_takes_a_models_args(host, tiny):
    template = "{% for m in messages %}{{ raise_exception('my own template') }}{% endfor %}"
    spec = {"args": {"chat-template": template, "threads": 1, "rope_freq_base": 5000}}
    engine = await load(host, python_order(tiny, spec=spec, kv_type="bf16"))
    assert "my own template" in (await refusal(engine, CHAT, chat("hi")))["message"]
    assert (engine.threads, engine.concurrency) == (1, 1)
    status = Path(f"/proc/{engine.pid}/status").read_text()
    assert status.partition("VmLck:")[2].split()[0] == "0"
    assert not psutil.Process(engine.pid).net_connections("inet")


def test_every_setting_that_moves_memory_is_explicit(tiny):
    order = python_order(tiny, gpus=["a", "b"], gpu_layers=(1, 2), ubatch=64, kv_type="q8_0")
    llama = settings_for(order, Path("s"), 2, {}).llama
    wanted = {"n_ctx": 2048, "n_batch": 64, "n_gpu_layers": 3, "tensor_split": [1, 2]}
    wanted |= {"type_k": "q8_0", "swa_full": False, "logits_all": False, "use_mlock": False}
    assert wanted.items() <= llama.items()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"args": {"n-gpu-layers": 9}}, "args.n-gpu-layers is refused"),
        ({"args": {"logits_all": True}}, "args.logits_all is refused"),
        ({"args": {"interrupt_requests": True}}, "never cut off"),
        ({"args": {"rope_base": 1}}, "args.rope_base is not an option"),
        ({"args": {"top_k": "many"}}, "args.top_k must be a whole number"),
        ({"args": {"threads": 0}}, "args.threads must be above 0"),
        ({"projector": "p.gguf"}, "projector is not supported"),
        ({"task": "rerank"}, "task: rerank is not supported"),
    ],
)
def test_settings_are_refused_by_name(spec, message):
    with pytest.raises(InputError, match=message):
        check_settings(ModelSpec(source="m.gguf", **spec), Engine.LLAMA_CPP_PYTHON)


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("/v1/messages", {}, "/v1/messages"),
        ("/v1/responses", {}, "/v1/responses"),
        (CHAT, {"n": 2}, "`n`"),
        (CHAT, {"tools": [{}]}, "`tools`"),
        (CHAT, {"messages": [{"content": [{"type": "image_url"}]}]}, "image_url"),
        (COMPLETIONS, {"logprobs": 0}, "`logprobs`"),
        (COMPLETIONS, {"prompt": ["a", "b"]}, "`prompt`"),
        (EMBEDDINGS, {"dimensions": 8}, "`dimensions`"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(route, body, named):
    refuse_unsupported(CHAT, chat("hi", n=1, logprobs=False, tools=[], user="me"))
    with pytest.raises(Unsupported, match=named):
        refuse_unsupported(route, body)


@pytest.mark.parametrize(
    ("stops", "shown"),
    [([], "né 😀 ENEND x"), (["END", "x"], "né 😀 EN"), (["xy"], "né 😀 ENEND x")],
)
def test_text_is_the_same_however_its_bytes_arrive(stops, shown):
    data = "né 😀 ENEND x".encode()
    for size in range(1, len(data) + 1):
        cutter, text = TextCutter(stops), ""
        for start in range(0, len(data), size):
            text += "" if cutter.stopped else cutter.feed(data[start : start + size])
        assert text + cutter.held == shown
