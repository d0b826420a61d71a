"""What Roost makes of a request for vLLM. The fake one counts no tokens for `tools`."""

from pathlib import Path

import pytest

from serve_apps.engines.interface import Unsupported
from serve_apps.engines.vllm.server import changes_to
from tests.serve_apps.engines.vllm.test_server import named, vllm_order
from tests.serve_apps.gateway.test_official_clients import TOOLS
from tests.support.engines import CHAT, chat, load, post, running_host
from tests.support.fake_vllm import FakeVllm


async def test_tools_that_its_template_drops_are_refused(tmp_path):
    settings = named(FakeVllm(tmp_path / "vllm").binary)
    async with running_host(tmp_path, settings) as host:
        engine = await load(host, vllm_order())
        with pytest.raises(Unsupported, match="`tools`"):
            engine.adapt(CHAT, chat("Hi", tools=TOOLS))
        assert engine.adapt(CHAT, chat("Hi", tools=TOOLS, tool_choice="none")) is None
        assert engine.adapt("/tokenize", {"content": "Hi"})["prompt"] == "Hi"


async def test_tools_get_a_parser_from_the_template_or_are_refused_by_name(tmp_path):
    vllm = FakeVllm(tmp_path / "vllm")
    vllm.behave("*", takes_tools=True)
    template = {"args": {"chat-template": str(Path(__file__).with_name("tools.jinja"))}}
    async with running_host(tmp_path, named(vllm.binary)) as host:
        await post(await load(host, vllm_order(spec=template)), CHAT, chat("Hi", tools=TOOLS))
        assert vllm.events("starting")[0]["args"]["tool_call_parser"] == "hermes"
        unknown = await load(host, vllm_order(name="unknown"))
        with pytest.raises(Unsupported, match="tool-call-parser: NAME"):
            unknown.adapt(CHAT, chat("Hi", tools=TOOLS))


@pytest.mark.parametrize(
    ("parser", "budget", "kept"),
    [("qwen3", 1024, True), ("qwen3", 9000, False), (None, 1024, False)],
)
def test_a_thinking_budget_that_vllm_would_refuse_is_left_out(parser, budget, kept):
    request = {"thinking": {"type": "enabled", "budget_tokens": budget}, "max_tokens": 32000}
    changed = request | changes_to("/v1/messages", request, 8192, parser)
    assert changed["thinking"] == (request["thinking"] if kept else {"type": "adaptive"})
    assert (changed["max_tokens"], changed["chat_template_kwargs"]) == (
        8192,
        {"enable_thinking": True},
    )
