"""The `openai` and `anthropic` packages against real engines."""

import base64
import io
import json
from typing import Literal

import anthropic
import openai
import pytest
from PIL import Image
from pydantic import BaseModel

from tests.support.traffic import CANARY, PROMPT, chat_body, post

QUESTION = "What is the capital of France?"
ASKED = [{"role": "user", "content": QUESTION}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Tokyo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
NAMES = ("weather", "population")
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in NAMES]


class Capital(BaseModel):
    city: Literal["Paris", "Tokyo"]


@pytest.mark.parametrize("name", NAMES)
def test_a_named_tool_is_the_one_called_and_its_result_goes_back(roost, name):
    choice = {"type": "function", "function": {"name": name}}
    options = {"tools": TOOLS, "max_tokens": 60, "parallel_tool_calls": False}
    reply = roost.chat("chat", QUESTION, tool_choice=choice, **options).choices[0]
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, call.function.name) == ("tool_calls", name)
    assert json.loads(call.function.arguments)["city"] in CITY["properties"]["city"]["enum"]

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny."}
    after = roost.openai.chat.completions.create(
        model="chat", messages=[*ASKED, reply.message, result], tools=TOOLS, max_tokens=1
    )
    assert after.usage.completion_tokens == 1


def test_a_streamed_tool_call_assembles(roost):
    options = {"tools": TOOLS[:1], "tool_choice": "required", "max_tokens": 60, "temperature": 0}
    with roost.openai.chat.completions.stream(model="chat", messages=ASKED, **options) as stream:
        call = stream.until_done().current_completion_snapshot.choices[0].message.tool_calls[0]
    assert call.function.name == "weather"
    assert "city" in json.loads(call.function.arguments)


def test_a_json_schema_is_obeyed(roost):
    reply = roost.openai.chat.completions.parse(
        model="chat", messages=ASKED, response_format=Capital, max_tokens=60, temperature=0
    )
    assert reply.choices[0].message.parsed == Capital(city="Paris")


@pytest.mark.parametrize("stream", [False, True])
def test_output_cut_off_under_a_schema_ends_with_length(roost, stream):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = roost.chat("chat", QUESTION, response_format=form, max_tokens=2, stream=stream)
    assert (list(reply)[-1] if stream else reply).choices[0].finish_reason == "length"


def test_usage_comes_at_the_end_of_a_stream(roost):
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 3}
    *_, last = roost.chat("chat", QUESTION, **options)
    assert last.usage.completion_tokens == 3
    assert last.usage.prompt_tokens > 7


def test_responses(roost):
    options = {"model": "chat", "input": QUESTION, "max_output_tokens": 200, "temperature": 0}
    assert "Paris" in roost.openai.responses.create(**options).output_text
    with roost.openai.responses.stream(**options) as stream:
        final = stream.get_final_response()
    assert "Paris" in final.output_text
    assert final.usage.output_tokens > 0
    assert roost.openai.responses.parse(**options, text_format=Capital).output_parsed.city

    tools = [{"type": "function", "name": name, "parameters": CITY} for name in NAMES]
    choice = {"type": "function", "name": "population"}
    with roost.openai.responses.stream(**options, tools=tools, tool_choice=choice) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("population", {"city": "Paris"})


def test_a_response_that_a_limit_cut_off_is_incomplete(roost):
    options = {"model": "chat", "input": QUESTION, "temperature": 0}
    assert roost.openai.responses.create(**options, max_output_tokens=200).status == "completed"
    cut = roost.openai.responses.create(**options, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    *_, last = roost.openai.responses.create(**options, max_output_tokens=2, stream=True)
    assert (last.type, last.response.status) == ("response.incomplete", "incomplete")


def test_messages(claude):
    options = {"model": "chat", "messages": ASKED, "extra_body": {"temperature": 0}}
    whole = claude.messages.create(**options, max_tokens=12, system="Be brief.")
    assert "Paris" in whole.content[0].text
    with claude.messages.stream(**options, max_tokens=3) as stream:
        final = stream.get_final_message()
    assert (final.stop_reason, final.usage.output_tokens) == ("max_tokens", 3)

    tools = [{"name": name, "input_schema": CITY} for name in NAMES]
    choice = {"type": "tool", "name": "population"}
    called = claude.messages.create(**options, max_tokens=60, tools=tools, tool_choice=choice)
    assert (called.stop_reason, called.content[-1].name) == ("tool_use", "population")


def test_rerank(roost):
    documents = ["Interest rates rose in May.", "Paris is the capital of France.", "Cats purr."]
    body = {"model": "rank", "query": QUESTION, "documents": documents, "top_n": 2}
    results = roost.openai.post("/rerank", body=body, cast_to=object)["results"]
    assert [len(results), results[0]["index"]] == [2, 1]


def image_parts(url=None):
    picture = io.BytesIO()
    Image.new("RGB", (64, 48), "red").save(picture, "PNG")
    url = url or f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    return [{"type": "text", "text": PROMPT}, {"type": "image_url", "image_url": {"url": url}}]


def test_an_image_goes_through_the_projector(roost, claude):
    """The projector's weights are zeros, so only the image's 16 tokens show that it was read."""
    plain = roost.chat("seeing", PROMPT, max_tokens=1).usage.prompt_tokens
    assert roost.chat("seeing", image_parts(), max_tokens=1).usage.prompt_tokens >= plain + 16

    data = image_parts()[1]["image_url"]["url"].partition(",")[2]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    usage = claude.messages.create(**chat_body("seeing", [image]), max_tokens=1).usage
    assert usage.input_tokens + usage.cache_read_input_tokens >= 16


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("chat/completions", chat_body("tiny", image_parts()), "image"),
        ("chat/completions", chat_body("seeing", image_parts("http://localhost:9/a.png")), "URL"),
        ("chat/completions", chat_body("embed"), "task: embed"),
        ("embeddings", {"model": "tiny", "input": PROMPT}, "/v1/embeddings"),
        ("rerank", {"model": "embed", "query": PROMPT, "documents": ["a"]}, "/v1/rerank"),
        (
            "responses",
            {"model": "tiny", "input": PROMPT, "tools": [{"type": "web_search"}]},
            "web_search",
        ),
        (
            "responses",
            {"model": "tiny", "input": PROMPT, "previous_response_id": "r"},
            "previous_response_id",
        ),
        (
            "messages",
            chat_body("tiny", output_config={"format": {"type": "json_schema", "schema": CITY}}),
            "output_config.format",
        ),
        pytest.param(
            "chat/completions", chat_body("python", tools=TOOLS), "`tools`", marks=pytest.mark.slow
        ),
        pytest.param("messages", chat_body("python"), "/v1/messages", marks=pytest.mark.slow),
    ],
)
def test_what_an_engine_lacks_is_refused_by_name(roost, path, body, named):
    if body["model"] == "python" and "python" not in {m.id for m in roost.openai.models.list()}:
        pytest.skip("llama-cpp-python is not installed")
    response = post(roost, body, f"/v1/{path}")
    assert (response.status, response.json["error"]["code"]) == (400, "unsupported")
    assert named in response.json["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        {"model": "tiny", "messages": PROMPT},
        {"model": "tiny", "messages": [{"role": "user", "content": {CANARY: 1}}]},
        {"model": "tiny", "messages": [{"content": PROMPT}]},
        chat_body("tiny", grammar=f"root ::= {CANARY}"),
        chat_body("tiny", n=129),
        chat_body("chat", tools=[{"type": "function", "name": CANARY}]),
        chat_body("tiny", response_format={"type": CANARY}),
        chat_body("tiny", json_schema={"type": CANARY}),
        chat_body("seeing", image_parts(f"data:image/png;base64,{CANARY}")),
    ],
)
def test_a_request_that_the_engine_rejects_is_a_400_which_no_client_retries(roost, body):
    response = post(roost, body | {"max_tokens": 1})
    assert (response.status, response.json["error"]["code"]) == (400, "invalid_request")


def test_a_text_too_long_to_embed_is_refused_and_not_cut(roost):
    with pytest.raises(openai.BadRequestError) as caught:
        roost.openai.embeddings.create(model="embed", input=PROMPT * 100)
    assert caught.value.code == "context_length_exceeded"


def test_errors_keep_their_code_and_figures_in_the_anthropic_client(claude):
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.messages.create(**chat_body("tiny", PROMPT * 100), max_tokens=1, stream=True)
    error = caught.value.body["error"]
    assert (error["code"], error["type"]) == ("context_length_exceeded", "invalid_request_error")
    assert error["n_prompt_tokens"] > error["n_ctx"] == 1024
    with pytest.raises(anthropic.NotFoundError, match="tiny"):
        claude.messages.create(**chat_body("tini"), max_tokens=1)
