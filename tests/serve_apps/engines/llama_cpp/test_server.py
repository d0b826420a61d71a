"""The engine contract, and llama.cpp's own features, on a real llama-server."""

import json
import os
from collections import defaultdict
from dataclasses import replace

import psutil
import pytest

from fit.launch import Engine
from fit.units import MiB
from placement.config.catalogue import EngineSettings
from serve_apps.engines.interface import Unsupported
from serve_apps.engines.registry import discover
from serve_apps.engines.request_checks import check_media
from tests.serve_apps.engines.contract import CAPITAL, EngineCase, EngineContract
from tests.support.engines import CHAT, chat, load, order_for, post, request, running_host, text_of
from tests.support.llama_server_shim import write_shim
from tests.support.models import minilm_gguf, reranker_gguf, smol_gguf

TOOLS_TEMPLATE = """\
{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
WEATHER_CALL = {
    "id": "1",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Paris"}'},
}


def binary_case(binary):
    settings = {Engine.LLAMA_CPP: EngineSettings(binary=binary)}
    return EngineCase(order=order_for(smol_gguf()), settings=settings)


class TestEmbedded(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def engine_case(cls):
        return EngineCase(order=order_for(smol_gguf()))


@pytest.mark.slow
class TestRealBinary(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def engine_case(cls):
        if not (binary := os.environ.get("ROOST_TEST_LLAMA_SERVER")):
            pytest.skip("set ROOST_TEST_LLAMA_SERVER to a llama-server binary")
        return binary_case(binary)


def test_the_wheel_and_a_binary_are_one_engine_and_a_missing_binary_is_left_out(tmp_path):
    embedded = discover({})[Engine.LLAMA_CPP]
    named = discover(binary_case(write_shim(tmp_path)).settings)[Engine.LLAMA_CPP]
    assert (embedded.parks_on_cpu, embedded.parks_on_gpu) == (True, False)
    assert replace(named, build=embedded.build, speeds_key=embedded.speeds_key) == embedded
    assert Engine.LLAMA_CPP not in discover(binary_case(tmp_path / "absent").settings)


async def test_an_older_binary_gets_only_the_options_that_it_lists(tmp_path, tiny):
    (tmp_path / "new").mkdir()
    older = f"""
    case "$*" in
        --help) {write_shim(tmp_path / "new")} --help | grep -v -e idle-slots -e --fit; exit;;
        *idle-slots*|*--fit*) echo "error: invalid argument: --fit"; exit 1;;
    esac"""
    async with running_host(tmp_path, binary_case(write_shim(tmp_path, older)).settings) as host:
        engine = await load(host, order_for(tiny))
        assert "--no-context-shift" in psutil.Process(engine.pid).cmdline()


async def test_the_engine_obeys_its_launch_and_arguments_and_no_config_file(
    host, tiny, tmp_path, monkeypatch
):
    config = tmp_path / ".config" / "llama.cpp" / "config.ini"
    config.parent.mkdir(parents=True)
    config.write_text("[*]\ntop-p = 0.25\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LLAMA_ARG_TOP_K", "3")
    spec = {"args": {"min_p": 0.5}, "env": {"MINE": "a b"}}
    engine = await load(host, order_for(tiny, context=1024, slots=3, kv_type="q8_0", spec=spec))
    props = await engine.ask("/props", timeout_s=10)
    settings = props["default_generation_settings"]
    assert (props["total_slots"], settings["n_ctx"], engine.concurrency) == (3, 1024, 3)
    assert settings["params"]["min_p"] == 0.5
    assert settings["params"]["top_k"] != 3
    assert settings["params"]["top_p"] != 0.25
    assert await engine.ask("/", timeout_s=10, text=True) is None
    with open(f"/proc/{engine.pid}/environ") as environ:  # noqa: ASYNC230, PTH123
        assert "MINE=a b" in environ.read().split("\0")


async def test_an_encoder_embeds_and_refuses_to_chat(host):
    engine = await load(host, order_for(minilm_gguf(), context=512))
    texts = ["A cat sleeps.", "A kitten is napping.", "Interest rates rose."]
    reply = await post(engine, "/v1/embeddings", {"input": texts})
    cat, kitten, rates = (item["embedding"] for item in reply["data"])
    assert sum(map(float.__mul__, cat, kitten)) > sum(map(float.__mul__, cat, rates)) + 0.3
    await engine.park()
    await engine.wake()
    assert (await post(engine, "/v1/embeddings", {"input": texts}))["data"][0][
        "embedding"
    ] == pytest.approx(cat, abs=1e-3)
    with pytest.raises(Unsupported, match="generates text"):
        engine.adapt(CHAT, chat(CAPITAL))


async def test_a_cross_encoder_reranks_without_being_told(host):
    engine = await load(host, order_for(reranker_gguf(), context=512))
    documents = ["Bananas are yellow.", "Paris is the capital of France."]
    reply = await post(engine, "/v1/rerank", {"query": CAPITAL, "documents": documents})
    assert max(reply["results"], key=lambda result: result["relevance_score"])["index"] == 1


async def test_a_generative_model_embeds_only_as_its_task(host, tiny):
    order = order_for(tiny, ubatch=32)
    with pytest.raises(Unsupported, match="`task: embed`"):
        (await load(host, order)).adapt("/v1/embeddings", {"input": "text"})
    engine = await load(host, order_for(tiny, ubatch=32, spec={"task": "embed"}))
    reply = await post(engine, "/v1/embeddings", {"input": [list(range(3, 103))]})
    assert len(reply["data"][0]["embedding"]) == order.files.shape.dims.width


async def test_a_draft_model_is_used_and_survives_parking(host):
    order = order_for(smol_gguf(), context=512, files={"draft": smol_gguf()})
    engine = await load(host, order)
    for _ in range(2):
        reply = await post(engine, CHAT, chat(CAPITAL))
        assert "Paris" in text_of(reply)
        assert reply["timings"]["draft_n_accepted"] > 0
        await engine.park()
        await engine.wake()


async def test_the_other_chat_routes_answer_and_count_their_tokens(host):
    engine = await load(host, order_for(smol_gguf()))
    anthropic = chat(CAPITAL)
    responses = {"input": CAPITAL, "max_output_tokens": 8, "temperature": 0}
    for route, body in (("/v1/messages", anthropic), ("/v1/responses", responses)):
        reply = await post(engine, route, body)
        assert "Paris" in json.dumps(reply)
        assert await engine.count_tokens(route, json.dumps(body).encode()) > 8


async def test_a_template_with_tools_gives_tool_calls(host, tmp_path):
    template = tmp_path / "tools.jinja"
    template.write_text(TOOLS_TEMPLATE)
    spec = {"args": {"chat-template-file": str(template)}}
    engine = await load(host, order_for(smol_gguf(), spec=spec))
    city = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    body = chat("Weather in Paris?", 48, tools=tools, tool_choice="required")
    # The model was never taught to call tools, so it is steered towards beginning a call.
    body["messages"][:0] = 2 * [
        *body["messages"],
        {"role": "assistant", "content": "", "tool_calls": [WEATHER_CALL]},
    ]
    call = (await post(engine, CHAT, body))["choices"][0]["message"]["tool_calls"][0]["function"]
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Paris"})


async def test_a_small_prompt_cache_does_not_cost_a_conversation_its_slot(host, tiny):
    engine = await load(host, order_for(tiny, prompt_cache_bytes=MiB))
    for expected in (800, 1):
        for first in (3, 1003):
            body = {"prompt": list(range(first, first + 800)), "max_tokens": 1}
            assert (await post(engine, "/v1/completions", body))["timings"]["prompt_n"] == expected


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "http://example.invalid/a.png"}},
        {"type": "input_image", "image_url": "https://example.invalid/a.png"},
        {"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}},
    ],
)
def test_media_is_taken_as_data_and_never_fetched(part):
    text = {"type": "text", "text": "http is a protocol"}
    data = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    check_media(chat([text, data]))
    with pytest.raises(Unsupported, match="base64"):
        check_media(chat([text, {"type": "tool_result", "content": [part]}]))


@pytest.mark.parametrize("task", ["generate", "embed"])
async def test_more_slots_than_a_step_has_tokens_still_load(host, tiny, task):
    engine = await load(host, order_for(tiny, slots=64, ubatch=32, spec={"task": task}))
    route = {"generate": "/v1/completions", "embed": "/v1/embeddings"}[task]
    reply = await post(engine, route, {"prompt": [5, 6], "input": [5, 6], "max_tokens": 1})
    assert reply["usage"]["prompt_tokens"] == 2


async def test_one_long_batch_shows_progress_by_the_cpu_that_it_uses(host):
    engine = await load(host, order_for(smol_gguf(), ubatch=2048))
    counters = defaultdict(set)
    async with request(engine, CHAT, chat("word " * 1900, stream=True, return_progress=True)):
        while max(map(len, counters.values()), default=0) < 3:
            if progress := await engine.progress():
                assert progress.stage == "prefill"
                counters[progress.done_tokens].add(progress.counter)


async def test_a_prefill_reports_its_tokens_before_any_reply(host):
    engine = await load(host, order_for(smol_gguf(), ubatch=32))
    seen = set()
    body = chat("word " * 1500, stream=True, return_progress=True)
    async with request(engine, CHAT, body) as response:
        async for _ in response.content:
            if (progress := await engine.progress()) and progress.stage == "prefill":
                seen.add((progress.counter, progress.done_tokens))
            if len({tokens for _, tokens in seen}) == 3:
                break
    assert len({counter for counter, _ in seen}) >= 3
