"""A stream that waits for its model is kept alive. The gateway is real, and the wait is staged."""

import asyncio
import json
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import anthropic
import openai
import pytest

from placement.config.catalogue import Catalogue
from serve_apps.apis import APIS
from serve_apps.calls import ApiError
from serve_apps.gateway import streams
from serve_apps.gateway.access import Keys, Permission
from serve_apps.gateway.dispatch import EngineAnswer
from serve_apps.gateway.inference import Inference
from serve_apps.gateway.server import listen
from tests.support.running import free_port

ASKED = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
CHOICE = {"index": 0, "finish_reason": "stop"}
EVENTS = b"data: %s\n\ndata: [DONE]\n\n" % (
    json.dumps({"choices": [CHOICE | {"delta": {"content": "Hello"}}]}).encode()
)
WHOLE = json.dumps({"choices": [CHOICE | {"message": {"content": "Hello"}}]}).encode()
TIMED_OUT = ApiError("queue_timeout", "m was not placed in time.")


@pytest.fixture
async def gateway(monkeypatch):
    """Its requests wait until the test settles `loaded`, with a reply's bytes or an error."""
    monkeypatch.setattr(streams, "PING_EVERY_S", 0.01)
    profile = {"model": "m", "max_tokens": 9, "max_input_chars": 99}
    catalogue = Catalogue.model_validate(
        {"models": {"m": {"source": "/m.gguf"}}, "profiles": {"frozen": profile}}
    )
    loaded, outcomes, port = asyncio.Future(), [], free_port()

    async def answer(*_, **__):
        head = await loaded
        reply = Mock(streamed=head is EVENTS, read=AsyncMock(return_value=b""))
        return EngineAnswer(Mock(placement=Mock(parts=())), reply, head, cold=True)

    inference = Inference(lambda: catalogue, Mock(answer=answer, context_of=lambda _: 0))
    inference.observers.append(outcomes.append)
    routes = [("POST", path, Permission.USE, inference.handle) for path in APIS]
    keys = Keys(api=None, admin=b"", admin_operates=False)
    server = await listen(routes, keys, "127.0.0.1", port)
    url, settings = f"http://127.0.0.1:{port}", {"api_key": "-", "max_retries": 0, "timeout": 60}
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", **settings) as client,
        anthropic.AsyncAnthropic(base_url=url, **settings) as claude,
    ):
        chat = client.chat.completions
        yield SimpleNamespace(loaded=loaded, outcomes=outcomes, chat=chat, claude=claude)
    await server.cleanup()


@pytest.mark.parametrize(("model", "reply"), [("m", EVENTS), ("frozen", WHOLE)], ids=["m", "p"])
async def test_a_stream_begins_while_its_model_loads_and_then_has_its_answer(gateway, model, reply):
    stream = await gateway.chat.create(model=model, **ASKED)
    assert stream.response.headers["X-Accel-Buffering"] == "no"
    gateway.loaded.set_result(reply)
    assert [chunk.choices[0].delta.content async for chunk in stream] == ["Hello"]


async def test_pings_go_on_for_as_long_as_it_waits(gateway):
    async with gateway.chat.with_streaming_response.create(model="m", **ASKED) as response:
        lines = response.iter_lines()
        assert [await anext(lines) for _ in range(6)] == [":", ""] * 3
        gateway.loaded.set_result(EVENTS)
        assert "data: [DONE]" in [line async for line in lines]


async def test_a_late_refusal_is_the_last_event_on_which_both_clients_raise(gateway):
    chat = await gateway.chat.create(model="m", **ASKED)
    messages = await gateway.claude.messages.create(model="m", max_tokens=9, **ASKED)
    gateway.loaded.set_exception(TIMED_OUT)
    for stream, error in ((chat, openai.APIError), (messages, anthropic.APIStatusError)):
        with pytest.raises(error, match="not placed in time"):
            await anext(stream)
    assert [outcome.code for outcome in gateway.outcomes] == ["queue_timeout"] * 2


async def test_a_quick_refusal_keeps_its_status(gateway, monkeypatch):
    monkeypatch.setattr(streams, "PING_EVERY_S", 3600)
    gateway.loaded.set_exception(TIMED_OUT)
    with pytest.raises(openai.APIStatusError) as refused:
        await gateway.chat.create(model="m", **ASKED)
    assert refused.value.status_code == 503
