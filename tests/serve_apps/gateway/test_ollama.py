"""Ollama's API, through Ollama's own Python client."""

import io
import json
from datetime import UTC, datetime, timedelta

import msgspec
import numpy as np
import ollama
import pytest
from PIL import Image

from serve_apps.gateway.ollama import requests
from serve_apps.gateway.ollama.replies import GenerationTranslator
from serve_apps.gateway.streams import PING
from tests.serve_apps.gateway.test_official_clients import ASKED, CITY, QUESTION, TOOLS
from tests.support.running import eventually
from tests.support.traffic import PROMPT, post

GREEDY = {"temperature": 0, "num_predict": 8}


@pytest.fixture(scope="module")
def client(roost):
    with ollama.Client(roost.url) as client:
        yield client


def loaded(client, name):
    return next((each for each in client.ps().models if each.model == f"{name}:latest"), None)


def test_a_chat_says_what_the_openai_route_says_streamed_or_not(roost, client):
    expected = roost.chat("chat", QUESTION)
    whole = client.chat("chat:latest", ASKED, options=GREEDY)
    *parts, last = client.chat("chat:latest", ASKED, options=GREEDY, stream=True)
    assert whole.message.content == expected.choices[0].message.content
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert len(parts) > 1
    assert not any(part.done for part in parts)
    for end in (whole, last):
        assert (end.model, end.done) == ("chat:latest", True)
        assert end.done_reason == expected.choices[0].finish_reason
        assert end.prompt_eval_count == expected.usage.prompt_tokens
        assert end.eval_count == expected.usage.completion_tokens
        assert 0 < end.eval_duration < end.total_duration


def test_it_streams_lines_unless_told_not_to_and_takes_nulls(roost):
    options = GREEDY | {"num_gpu": None, "stop": None, "seed": -1}
    body = {"model": "tiny", "prompt": PROMPT, "options": options, "format": "", "images": None}
    response = post(roost, body | {"stream": False}, "/api/generate")
    assert response.json["done_reason"] == "length"
    with ollama.Client(roost.url)._client as http:
        streamed = http.post("/api/generate", json=body)
    assert streamed.headers["Content-Type"] == "application/x-ndjson"
    lines = [json.loads(line) for line in streamed.content.splitlines()]
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]


def test_generate_uses_the_template_unless_it_is_raw(roost, client):
    system = {"role": "system", "content": "Answer in French."}
    chat = client.chat("chat", [system, *ASKED], options=GREEDY)
    generated = client.generate("chat", QUESTION, system=system["content"], options=GREEDY)
    assert generated.prompt_eval_count == chat.prompt_eval_count
    asked = {"prompt": "1, 2, 3, 4,", "options": GREEDY | {"stop": [" 7"]}}
    raw = client.generate("chat", raw=True, **asked)
    assert (raw.response, raw.done_reason) == (" 5, 6,", "stop")
    parts = client.generate("chat", template="{{ .Prompt }}", stream=True, **asked)
    assert "".join(part.response for part in parts) == raw.response


def test_a_suffix_is_filled_in_by_a_model_that_can(client):
    asked = {"prompt": "def add(a, b):", "suffix": "\nprint(add(1, 2))", "options": GREEDY}
    client.generate("coder", **asked)  # So that both answers start from the same cached prompt.
    whole = client.generate("coder", **asked)
    parts = list(client.generate("coder", stream=True, **asked))
    assert "insert" in client.show("coder").capabilities
    assert whole.eval_count
    assert "".join(part.response for part in parts) == whole.response.rstrip("\ufffd")
    assert (parts[-1].done_reason, parts[-1].eval_count) == (whole.done_reason, whole.eval_count)
    with pytest.raises(ollama.ResponseError, match="Infill is not supported"):
        client.generate("chat", **asked)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_is_called_whole_and_its_result_is_taken(client, stream):
    options = GREEDY | {"num_predict": 60}
    reply = client.chat("chat", ASKED, tools=TOOLS, options=options, stream=stream)
    parts = list(reply) if stream else [reply]
    (message,) = [part.message for part in parts if part.message.tool_calls]
    (call,) = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Paris"})
    assert parts[-1].done_reason == "stop"
    result = {"role": "tool", "tool_name": "weather", "content": "Sunny"}
    later = client.chat("chat", [*ASKED, message, result], tools=TOOLS, options=GREEDY)
    assert later.prompt_eval_count > parts[-1].prompt_eval_count + parts[-1].eval_count


def test_results_are_paired_with_their_calls_by_name_and_then_by_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("a", "b", "a")]
    results = [{"role": "tool", "tool_name": name} for name in ("b", "a", None)]
    asked = {"messages": [{"role": "assistant", "tool_calls": calls}, *results]}
    said, *told = msgspec.convert(asked, requests.Chat).translate().request["messages"]
    first, second, third = (call["id"] for call in said["tool_calls"])
    assert [result["tool_call_id"] for result in told] == [second, first, third]
    assert len({first, second, third}) == 3


@pytest.mark.parametrize("raw", [False, True])
def test_format_holds_the_answer_to_json_or_to_a_schema(client, raw):
    options = GREEDY | {"num_predict": 40}
    shaped = client.generate("chat", QUESTION, format=CITY, raw=raw, options=options)
    assert list(json.loads(shaped.response)) == ["city"]
    parts = client.generate("chat", QUESTION, format="json", raw=raw, options=options, stream=True)
    assert "".join(part.response for part in parts).lstrip().startswith("{")


def test_thinking_comes_apart_from_the_answer_and_can_be_turned_off(client):
    client.chat("thinker", ASKED, options=GREEDY)  # As above, for the same cached prompt.
    whole = client.chat("thinker", ASKED, think=True, options=GREEDY).message
    parts = client.generate("thinker", QUESTION, think=True, options=GREEDY, stream=True)
    assert whole.thinking
    assert not whole.content
    assert "".join(part.thinking or "" for part in parts).strip() == whole.thinking.strip()
    plain = client.chat("thinker", ASKED, think=False, options=GREEDY).message
    assert plain.content
    assert not plain.thinking
    with pytest.raises(ollama.ResponseError, match="effort=low"):
        client.chat("chat", [{"role": "user", "content": "SHOW"}], think="low")


def test_an_image_reaches_the_model(client):
    picture = io.BytesIO()
    Image.new("RGB", (32, 32), "red").save(picture, "JPEG")
    asked = {"model": "seeing", "prompt": PROMPT, "options": GREEDY}
    seen = client.generate(images=[picture.getvalue()], **asked)
    assert seen.prompt_eval_count > client.generate(**asked).prompt_eval_count + 10


def test_logprobs_come_with_as_many_alternatives_as_were_asked_for(client):
    for count in (None, 3):
        reply = client.chat("chat", ASKED, logprobs=True, top_logprobs=count, options=GREEDY)
        assert "".join(each.token for each in reply.logprobs) == reply.message.content
        assert {len(each.top_logprobs or ()) for each in reply.logprobs} == {count or 0}


def test_embeddings_are_cut_to_the_context_unless_that_is_refused(roost, client):
    texts = [PROMPT, "A second text"]
    expected = [
        each.embedding for each in roost.openai.embeddings.create(model="embed", input=texts).data
    ]
    assert np.allclose(client.embed("embed", texts).embeddings, expected, atol=1e-3)
    assert len(client.embed("embed", PROMPT, dimensions=16).embeddings[0]) == 16
    for long in ("word " * 2000, "a " * 600):
        assert client.embed("embed", long).prompt_eval_count == 512
    with pytest.raises(ollama.ResponseError, match="512"):
        client.embed("embed", "word " * 2000, truncate=False)
    assert np.allclose(client.embeddings("embed", PROMPT).embedding, expected[0], atol=1e-3)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"options": {"num_gpu": 0}}, "options.num_gpu"),
        ({"options": {"num_ctx": 2048}}, "options.num_ctx"),
        ({"options": {"num_predict": "many"}}, "options.num_predict"),
        ({"think": True}, "think"),
        ({"think": "deeply"}, "think"),
        ({"context": [1, 2]}, "context"),
        ({"template": "Q: {{ .Prompt }}"}, "template"),
        ({"raw": True, "system": "Be brief."}, "system"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"images": "abc"}, "images"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_before_any_load(roost, client, more, named):
    eventually(lambda: roost.openai.models.retrieve("never").context_length)
    response = post(roost, {"model": "never", "prompt": PROMPT, **more}, "/api/generate")
    assert response.status == 400
    assert named in response.json["error"]
    assert not roost.instances("never")


def test_options_without_effect_are_named_and_a_context_past_training_is_capped(roost):
    options = {"num_ctx": 8192, "num_gpu": -1, "tfs_z": 1.0, "bad\r\nname": 1}
    response = post(roost, {"model": "embed", "input": PROMPT, "options": options}, "/api/embed")
    assert response.status == 200, response.json
    assert response.headers["x-roost-ignored"] == "options.tfs_z"


def test_errors_have_their_status_and_a_plain_message(client):
    with pytest.raises(ollama.ResponseError, match="Near matches: chat") as missing:
        list(client.chat("chta:latest", ASKED, stream=True))
    assert missing.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="no model named"):
        client.pull("llama3")
    assert client.pull("chat").status == "success"
    with pytest.raises(ollama.ResponseError, match=r"models\.yaml"):
        client.delete("chat")


def test_a_ping_is_a_line_without_text_and_none_follows_the_last():
    translate = GenerationTranslator(requests.Chat(model="m"), 0.0)
    assert ollama.ChatResponse.model_validate_json(translate(PING)).message.content == ""
    assert json.loads(translate(b"data: [DONE]\n\n"))["done"] is True
    assert translate(PING) == b""


def test_the_lists_say_what_each_model_is(roost, client):
    eventually(lambda: all(each.task or each.problem for each in roost.openai.models.list()))
    tags = {each.model: each for each in client.list().models}
    assert "rank:latest" not in tags
    details = tags["chat:latest"].details
    assert (details.family, details.parameter_size) == ("llama", "135M")
    assert (details.format, details.quantization_level) == ("gguf", "Q8_0")
    assert 130e6 < tags["chat:latest"].size < 150e6
    shown = client.show("chat:latest")
    assert shown.modelinfo["llama.context_length"] == 2048
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert client.show("seeing").capabilities == ["completion", "vision"]
    assert client.show("embed").capabilities == ["embedding"]


def test_keep_alive_sets_when_a_model_is_unloaded(client):
    def left():
        model = loaded(client, "thinker")
        return model.expires_at - datetime.now(UTC) if model else timedelta()

    assert client.generate("thinker", keep_alive=-1).done_reason == "load"
    eventually(lambda: left() > timedelta(days=365))
    client.chat("thinker", ASKED, keep_alive="2h", options=GREEDY)
    eventually(lambda: timedelta(hours=1) < left() <= timedelta(hours=2))
    model = loaded(client, "thinker")
    assert (model.context_length, model.size_vram) == (512, 0)
    assert client.chat("thinker", keep_alive=0).done_reason == "unload"
    eventually(lambda: not loaded(client, "thinker"))
