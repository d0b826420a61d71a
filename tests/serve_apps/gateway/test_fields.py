"""Each field of the references is honoured, refused by name, or changes no answer."""

import typing

import numpy as np
import openai
import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from serve_apps import apis
from serve_apps.gateway.batches import BATCH_INPUTS
from serve_apps.gateway.requests.fields import drop_nulls
from tests.serve_apps.gateway.test_official_clients import ASKED, CITY, QUESTION, TOOLS
from tests.support.traffic import PROMPT, chat_body, post

REFERENCES = [
    (apis.CHAT, chat_params.CompletionCreateParamsStreaming),
    (apis.COMPLETIONS, completion_create_params.CompletionCreateParamsStreaming),
    (apis.RESPONSES, response_create_params.ResponseCreateParamsStreaming),
    (apis.EMBEDDINGS, embedding_create_params.EmbeddingCreateParams),
    (apis.MESSAGES, message_create_params.MessageCreateParamsStreaming),
    (apis.MESSAGES, beta_params.MessageCreateParamsStreaming),
    (apis.COUNT_TOKENS, message_count_tokens_params.MessageCountTokensParams),
]
# Roost passes these fields on, so `apis` does not name them. Engines honour the first kind. The
# second are labels and hints about caching, billing or speed, on which no answer depends.
SAMPLING = "stream stream_options temperature top_p"
CHOICES = "frequency_penalty logit_bias logprobs n presence_penalty seed stop"
TOOLING = "parallel_tool_calls tool_choice"
HONOURED = {
    apis.CHAT.path: f"{SAMPLING} {CHOICES} {TOOLING} reasoning_effort response_format top_logprobs",
    apis.COMPLETIONS.path: f"{SAMPLING} {CHOICES} echo",
    apis.RESPONSES.path: f"{SAMPLING} {TOOLING} include reasoning text top_logprobs truncation",
    apis.MESSAGES.path: "output_config stop_sequences stream thinking tool_choice",
    apis.EMBEDDINGS.path: "dimensions encoding_format",
}
OPENAI_HINTS = """
    metadata prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier
    service_tier store user
"""
HINTS = {
    apis.CHAT.path: f"{OPENAI_HINTS} prediction",
    apis.COMPLETIONS.path: "user",
    # `max_tool_calls` bounds the calls of hosted tools, and none is ever called.
    apis.RESPONSES.path: f"{OPENAI_HINTS} access_programs max_tool_calls storage_routing",
    apis.MESSAGES.path: """
        betas billing_policy cache_control diagnostics fallback_credit_token inference_geo metadata
        server_timeout_minutes service_tier speed user_profile_id workspace_id
    """,
    apis.EMBEDDINGS.path: "user",
}
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
CLAUDE_TOOL = {"name": "weather", "input_schema": CITY}


def names(table, api):
    return table[api.path.removesuffix("/count_tokens")].split()


def body_for(api, model, **more):
    given = ASKED if "messages" in api.needs else QUESTION
    limit = {api.output_limits[0]: 4, "temperature": 0} if api.output_limits else {}
    return {"model": model, api.needs[0]: given, **limit, **more}


def ask(roost, api, model, **more):
    response = post(roost, body_for(api, model, **more), api.path)
    assert response.status == 200, response.json
    return response.json


def refusal(roost, api, model, **more):
    response = post(roost, body_for(api, model, **more), api.path)
    assert response.status == 400, response.json
    return response.json["error"]["message"]


def said(reply):
    """What it answered, without the ids and the times."""
    match reply:
        case {"choices": [choice]}:
            return choice
        case {"output": [item]}:
            return item["content"]
    return reply.get("content") or reply.get("data") or reply["input_tokens"]


def counted(roost, content, **more):
    messages = [{"role": "user", "content": content}] if "role" not in content[0] else content
    return ask(roost, apis.COUNT_TOKENS, "chat", messages=messages, **more)["input_tokens"]


@pytest.mark.parametrize(
    ("api", "reference"), REFERENCES, ids=lambda value: getattr(value, "path", "")
)
def test_the_table_has_every_field_of_the_reference(api, reference):
    listed = {"model", *api.needs, *api.prompt, *api.output_limits}
    listed |= {*names(HONOURED, api), *names(HINTS, api)}
    listed |= {*api.ignored, *api.refused, *apis.MESSAGES.output_limits}
    assert set(reference.__annotations__) - listed == set()


@pytest.mark.parametrize(
    ("api", "reference"), REFERENCES, ids=lambda value: getattr(value, "path", "")
)
def test_nulls_and_hints_change_nothing(roost, api, reference):
    model = "embed" if api is apis.EMBEDDINGS else "chat"
    ask(roost, api, model)
    plain = said(ask(roost, api, model))
    nulls = dict.fromkeys(typing.get_type_hints(reference).keys() - body_for(api, model).keys())
    assert said(ask(roost, api, model, **nulls)) == plain
    hints = {name: {"a": "b"} if name == "metadata" else "x" for name in names(HINTS, api)}
    assert said(ask(roost, api, model, **hints)) == plain


def test_a_null_in_a_schema_or_a_tools_input_is_data():
    schema = {"properties": {"text": {"const": None}}, "default": None}
    call = {"type": "tool_use", "input": {"text": None}}
    request = {
        "messages": [{"role": "assistant", "content": [call], "name": None}],
        "tools": [{"function": {"parameters": schema, "description": None}}],
        "json_schema": schema,
    }
    assert drop_nulls(request)
    assert request == {
        "messages": [{"role": "assistant", "content": [call]}],
        "tools": [{"function": {"parameters": schema}}],
        "json_schema": schema,
    }
    assert (schema["default"], schema["properties"]["text"]) == (None, {"const": None})
    assert call["input"] == {"text": None}


@pytest.mark.parametrize(
    ("api", "name"),
    [(api, name) for api in apis.APIS.values() for name in api.refused],
    ids=lambda value: getattr(value, "path", value),
)
def test_what_no_engine_does_is_refused_by_name_with_no_load(roost, api, name):
    outer, _, inner = name.partition(".")
    assert f"`{name}`" in refusal(roost, api, "never", **{outer: {inner or "a": 2}})
    assert not roost.instances("never")


PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}


@pytest.mark.parametrize(
    ("api", "model", "fields", "named"),
    [
        (apis.CHAT, "tiny", {"tools": TOOLS}, "`tools`"),
        (apis.RESPONSES, "tiny", {"tools": [FUNCTION]}, "`tools`"),
        (apis.MESSAGES, "tiny", {"tools": [CLAUDE_TOOL]}, "`tools`"),
        (
            apis.CHAT,
            "never",
            {"messages": [{"role": "assistant", "audio": {"id": "a"}}]},
            "`audio`",
        ),
        (apis.CHAT, "never", {"messages": [{"role": "function", "content": ""}]}, "`function`"),
        (apis.COMPLETIONS, "tiny", {"echo": True}, "`echo`"),
        (apis.COMPLETIONS, "tiny", {"suffix": "."}, "`suffix`"),
        (apis.RESPONSES, "tiny", {"include": ["message.output_text.logprobs"]}, "`include`"),
        (apis.RESPONSES, "tiny", {"input": [{"id": "msg_1"}]}, "item_reference"),
        (apis.MESSAGES, "never", chat_body("never", [PDF]), "`document`"),
        (apis.MESSAGES, "never", chat_body("never", [{"type": "container_upload"}]), "container"),
        (
            apis.MESSAGES,
            "chat",
            {
                "tools": [CLAUDE_TOOL],
                "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
            },
            "`disable_parallel_tool_use`",
        ),
        (apis.EMBEDDINGS, "embed", {"dimensions": 385}, "384"),
        (apis.EMBEDDINGS, "never", {"dimensions": 0}, "`dimensions`"),
        (apis.RERANK, "never", {"documents": ["a"], "top_n": -1}, "`top_n`"),
        (
            apis.RERANK,
            "rank",
            {"documents": [{"image": "http://localhost:9/a.png"}]},
            "base64 data",
        ),
    ],
)
def test_what_would_be_dropped_is_refused_by_name(roost, api, model, fields, named):
    response = post(roost, body_for(api, model) | fields, api.path)
    assert response.status == 400
    assert named in response.json["error"]["message"]


@pytest.mark.parametrize("ids", [[9906, 1917], [[9906, 1917], [15339]], ["a", [9906]]])
def test_token_ids_are_not_embedded_unless_the_model_opts_in(roost, ids):
    assert "check_embedding_ctx_length=False" in refusal(roost, apis.EMBEDDINGS, "embed", input=ids)


def test_a_model_that_opts_in_embeds_its_own_ids(roost):
    ids = post(roost, {"model": "ids", "content": "Hello", "add_special": True}, "/tokenize").json
    by_ids = ask(roost, apis.EMBEDDINGS, "ids", input=ids["tokens"])
    assert by_ids["data"] == ask(roost, apis.EMBEDDINGS, "ids", input="Hello")["data"]


@pytest.mark.parametrize("encoding", ["float", openai.omit])
def test_dimensions_shortens_each_vector(roost, encoding):
    options = {"model": "embed", "input": [PROMPT, QUESTION], "encoding_format": encoding}
    whole, short = (
        np.array([row.embedding for row in roost.openai.embeddings.create(**options, **more).data])
        for more in ({}, {"dimensions": 128})
    )
    expected = whole[:, :128] / np.linalg.norm(whole[:, :128], axis=1, keepdims=True)
    np.testing.assert_allclose(short, expected, atol=1e-3)


def test_more_inputs_than_a_batch_come_back_as_one_reply(roost):
    texts = ["Cats purr."] * BATCH_INPUTS + ["Paris is the capital of France."]
    many, last = (ask(roost, apis.EMBEDDINGS, "embed", input=each) for each in (texts, texts[-1]))
    assert [row["index"] for row in many["data"]] == list(range(len(texts)))
    assert many["data"][-1]["embedding"] == last["data"][0]["embedding"]
    assert many["usage"]["prompt_tokens"] > 4 * BATCH_INPUTS
    for path in ("/rerank", "/v2/rerank"):
        body = body_for(apis.RERANK, "rank", documents=texts, top_n=1, return_documents=True)
        (best,) = post(roost, body, path).json["results"]
        assert (best["index"], best["document"]) == (BATCH_INPUTS, {"text": texts[-1]})
    too_many = body_for(apis.EMBEDDINGS, "never", input=["a"] * (apis.EMBEDDINGS.max_inputs + 1))
    assert post(roost, too_many, apis.EMBEDDINGS.path).status == 413


def test_logprobs_come_in_each_routes_own_shape(roost):
    options = {"model": "chat", "prompt": "Once upon", "max_tokens": 3, "temperature": 0}
    choice = roost.openai.completions.create(**options, logprobs=0).choices[0]
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset[1] == len(choice.logprobs.tokens[0])
    first, *_ = roost.openai.completions.create(**options, logprobs=2, stream=True)
    assert len(first.choices[0].logprobs.top_logprobs[0]) == 2
    assert roost.chat("chat", logprobs=True, top_logprobs=0).choices[0].logprobs.content


def test_allowed_tools_are_the_only_ones_offered(roost):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    reply = roost.chat("chat", QUESTION, tools=TOOLS, tool_choice=allowed, max_tokens=60)
    assert reply.choices[0].message.tool_calls[0].function.name == "population"


def test_codexs_namespaces_are_flattened_and_its_hosted_tools_left_out(roost):
    space = {"type": "namespace", "name": "geo", "description": "Places", "tools": [FUNCTION]}
    options = {"model": "chat", "tools": [space, {"type": "web_search"}], "temperature": 0}
    raw = roost.openai.responses.with_raw_response.create(
        **options, input=ASKED, max_output_tokens=60, stream=True, text={"verbosity": "low"}
    )
    assert raw.headers["x-roost-ignored"] == "text.verbosity, tools.web_search"
    assert raw.headers["X-Accel-Buffering"] == "no"
    *_, last = raw.parse()
    call = last.response.output[0]
    assert (call.namespace, call.name) == ("geo", "weather")
    history = [
        *ASKED,
        {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "x"},
        call.model_dump(),
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny."},
        {"role": "assistant", "content": "It is sunny."},
        *ASKED,
    ]
    after = roost.openai.responses.create(**options, input=history, max_output_tokens=1)
    assert after.usage.input_tokens > last.response.usage.total_tokens


def test_a_stop_sequence_is_given_as_the_reason(roost, claude):
    options = body_for(apis.MESSAGES, "chat", max_tokens=20, stop_sequences=["Paris"])
    options["extra_body"] = {"temperature": options.pop("temperature")}
    with claude.messages.stream(**options) as stream:
        for reply in (stream.get_final_message(), claude.messages.create(**options)):
            assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "Paris")


def test_what_anthropics_blocks_hold_reaches_the_model(roost):
    text = {"type": "text", "text": PROMPT}
    document = {"type": "document", "source": {"type": "text", "data": PROMPT}}
    assert counted(roost, [document]) == counted(roost, [text])
    found = {"type": "search_result", "title": "", "source": "", "content": [text]}
    assert counted(roost, [found]) == counted(roost, [text])
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No."}
    assert counted(roost, [result | {"is_error": True}]) > counted(roost, [result])
    shown = CLAUDE_TOOL | {"input_examples": [{"city": "Paris"}]}
    assert counted(roost, [text], tools=[shown]) > counted(roost, [text], tools=[CLAUDE_TOOL])


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"output_config": {"effort": "low"}}, "effort=low"),
        ({"thinking": {"type": "adaptive"}}, "thinking=True"),
        ({"thinking": {"type": "disabled"}}, "thinking=False"),
        ({}, "roles=assistant,tool,user"),
    ],
)
def test_what_the_template_is_told_of_an_anthropic_request(roost, fields, shown):
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Sunny."}
    messages = [
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result, {"type": "text", "text": "SHOW"}]},
    ]
    assert shown in refusal(roost, apis.MESSAGES, "chat", messages=messages, **fields)


def test_llama_cpps_own_routes(roost, claude):
    options = {"model": "chat", "messages": ASKED}
    usage = claude.messages.create(**options, max_tokens=1).usage
    count = claude.messages.count_tokens(**options).input_tokens
    assert count == usage.input_tokens + usage.cache_read_input_tokens
    assert len(ask(roost, apis.TOKENIZE, "chat", content="word " * 3000)["tokens"]) > 2048
    assert ask(roost, apis.COMPLETION, "chat", prompt="Once upon")["tokens_predicted"] == 4
    body = body_for(apis.COMPLETION, "chat", stream=True)
    with roost.openai.with_options(base_url=roost.url).post(
        "/completion", body=body, cast_to=object, stream=True, stream_cls=openai.Stream[object]
    ) as stream:
        assert list(stream)[-1]["stop"] is True
    assert "Infill is not supported by this model" in refusal(roost, apis.INFILL, "chat")
