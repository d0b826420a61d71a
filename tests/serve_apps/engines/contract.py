"""What every engine must do. Subclass `EngineContract` and give it an `engine_case` fixture."""

import asyncio
import json
import os
import signal
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx2
import openai
import psutil
import pytest
import pytest_asyncio

from placement.protocol.failures import Cause
from serve_apps.engines.interface import EngineFailed, EngineOrder, Unsupported
from serve_apps.engines.registry import discover
from tests.support.engines import CHAT, chat, load, post, request, running_host, text_of

CAPITAL = "What is the capital of France?"
COUNTING = {"model": "any", "prompt": "1, 2, 3, 4, 5, 6,", "temperature": 0}
CANARY = "zebra-canary-7431"


@dataclass(frozen=True, kw_only=True)
class EngineCase:
    """`order` runs SmolLM2-135M-Instruct, or something that answers as it would."""

    order: EngineOrder
    settings: dict = field(default_factory=dict)
    parks: bool = True
    calls_tools: bool = False
    """It has tests/serve_apps/gateway/tools.jinja as its chat template."""


@pytest.mark.asyncio(loop_scope="class")
class EngineContract:
    """The tests share one engine and run in order; the last ones end it."""

    @pytest.fixture(scope="class")
    @classmethod
    def log_dir(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("logs")

    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @classmethod
    async def host(cls, engine_case, log_dir):
        async with running_host(log_dir, engine_case.settings) as host:
            yield host

    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @classmethod
    async def engine(cls, host, engine_case):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("ROOST_API_KEY", "RAY_AUTH_TOKEN", "HF_TOKEN", "LLAMA_ARG_API_PREFIX"):
                patch.setenv(name, CANARY)
            return await load(host, engine_case.order)

    async def test_it_is_discovered_with_its_build(self, engine_case):
        found = await asyncio.to_thread(discover, engine_case.settings)
        assert found[engine_case.order.placement.launch.engine].build

    async def test_the_openai_client_gets_one_answer_streamed_or_not(self, engine, engine_case):
        transport = httpx2.AsyncHTTPTransport(uds=str(engine.socket))
        async with openai.AsyncOpenAI(
            base_url="http://engine/v1",
            api_key="none",
            http_client=httpx2.AsyncClient(transport=transport),
        ) as client:
            body = engine.adapt(CHAT, chat(CAPITAL)) or chat(CAPITAL)
            whole = await client.chat.completions.create(**body)
            stream = await client.chat.completions.create(**body, stream=True)
            chunks = [chunk async for chunk in stream]
        text = whole.choices[0].message.content
        assert "Paris" in text
        assert "".join(c.choices[0].delta.content or "" for c in chunks if c.choices) == text
        names = {whole.model, *(chunk.model for chunk in chunks)}
        assert names == {engine_case.order.placement.model}

    async def test_a_tool_call_comes_back_parsed(self, engine, engine_case):
        if not engine_case.calls_tools:
            pytest.skip("this case has no template for tools")
        city = {"type": "object", "properties": {"city": {"type": "string"}}}
        tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
        [choice] = (await post(engine, CHAT, chat(CAPITAL, 60, tools=tools)))["choices"]
        call = choice["message"]["tool_calls"][0]["function"]
        assert (choice["finish_reason"], call["name"]) == ("tool_calls", "weather")
        assert "city" in json.loads(call["arguments"])

    async def test_a_completion_stops_at_max_tokens_and_says_so(self, engine):
        reply = await post(engine, "/v1/completions", COUNTING | {"max_tokens": 5})
        assert reply["choices"][0]["finish_reason"] == "length"
        assert reply["usage"]["completion_tokens"] == 5

    async def test_a_second_request_does_not_cut_off_the_first(self, engine):
        body = COUNTING | {"max_tokens": 24, "stream": True}
        async with request(engine, "/v1/completions", body) as first:
            await first.content.readline()
            second, rest = await asyncio.gather(post(engine, CHAT, chat(CAPITAL)), first.text())
        assert "Paris" in text_of(second)
        assert '"finish_reason":"length"' in rest.replace(" ", "")

    async def test_its_count_of_a_prompt_is_exact_or_absent(self, engine):
        for route, body in ((CHAT, chat(CAPITAL, 1)), ("/v1/completions", COUNTING)):
            counted = await engine.count_tokens(route, json.dumps(body).encode())
            reply = await post(engine, route, body | {"max_tokens": 1})
            assert counted in (None, reply["usage"]["prompt_tokens"])
        assert await engine.count_tokens(CHAT, b"{not json") is None

    async def test_a_prompt_over_the_context_is_refused_not_cut(self, engine, engine_case):
        body = chat("word " * 2 * engine_case.order.placement.launch.context)
        async with request(engine, CHAT, body) as response:
            assert response.status == 400

    async def test_progress_moves_while_it_works_and_a_client_can_leave(self, engine):
        body = COUNTING | {"max_tokens": 900, "stream": True}
        async with request(engine, "/v1/completions", body) as response:
            await response.content.readline()
            first = await counter_of(engine)
            async for _ in response.content:
                if await counter_of(engine) != first:
                    break
            else:
                pytest.fail("the counter stood still for a whole reply")
        assert "Paris" in text_of(await post(engine, CHAT, chat(CAPITAL)))

    async def test_it_answers_the_same_after_parking(self, engine, engine_case):
        if not engine_case.parks:
            pytest.skip("this engine does not park")
        before = text_of(await post(engine, CHAT, chat(CAPITAL)))
        await engine.park()
        await engine.wake()
        assert text_of(await post(engine, CHAT, chat(CAPITAL))) == before

    async def test_it_is_private_and_the_first_to_be_killed_for_memory(self, engine):
        process = psutil.Process(engine.pid)
        family = (process, *process.children(recursive=True))
        assert os.getpgid(engine.pid) == engine.pid
        assert CANARY not in process.environ().values()
        assert Path(f"/proc/{engine.pid}/oom_score_adj").read_text().strip() == "1000"
        listening = {
            connection.laddr.ip
            for member in family
            for connection in member.net_connections("inet")
            if connection.status == psutil.CONN_LISTEN
        }
        assert listening <= {"127.0.0.1", "::1"}

    async def test_refused_settings_are_named_and_start_nothing(self, host, engine_case):
        spec = engine_case.order.spec.model_copy(update={"env": {"CUDA_VISIBLE_DEVICES": "0"}})
        with pytest.raises(EngineFailed, match=r"env\.CUDA_VISIBLE_DEVICES is refused"):
            await host.start(replace(engine_case.order, spec=spec))

    async def test_no_request_reaches_the_log_even_when_it_fails(self, engine, log_dir):
        schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": CANARY}}}
        for body in (
            chat(CANARY, 2),
            f'{{"messages": "{CANARY}'.encode(),
            chat(CANARY) | {"messages": [{"role": CANARY, "content": {CANARY: CANARY}}]},
            chat(CANARY, 2, temperature=CANARY),
            chat(CANARY, 2, grammar=f'root ::= "{CANARY}" (('),
            chat(CANARY, 2, response_format=schema),
            chat(CANARY, 2, tools=[{"type": CANARY}]),
        ):
            try:
                async with request(engine, CHAT, body) as response:
                    await response.read()
            except Unsupported:
                continue
        assert "Paris" in text_of(await post(engine, CHAT, chat(CAPITAL)))
        logs = "".join(path.read_text() for path in log_dir.iterdir())
        assert CANARY not in logs + engine.log.tail
        assert "Paris" not in logs

    async def test_frozen_it_shows_no_progress_and_can_still_be_killed(self, engine):
        os.killpg(engine.pid, signal.SIGSTOP)
        first, second = await asyncio.gather(engine.progress(), engine.progress())
        assert first is None or first.counter == second.counter
        engine.kill()
        engine.kill()
        assert (await engine.exited()).cause is not Cause.OOM_KILLED
        assert not psutil.pid_exists(engine.pid)
        assert not engine.socket.exists()


async def counter_of(engine):
    while (progress := await engine.progress()) is None:
        pass
    return progress.counter
