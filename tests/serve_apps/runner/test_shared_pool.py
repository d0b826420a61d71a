"""Requests that would overfill a real engine's KV pool."""

import json
import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support.running import eventually
from tests.support.traffic import await_instance, chat_body, open_stream, post

pytestmark = pytest.mark.slow

CONTEXT = 512


@pytest.fixture
def small(serve, endless):
    """Pinned beside a model of unknown size, so that its pool stays at one context."""
    absent = {"source": "/no/such/model.gguf"}
    roost = serve(m=endless | {"context": CONTEXT, "pinned": True}, absent=absent)
    await_instance(roost, "m", state="ready", pool=CONTEXT)
    return roost


@pytest.mark.parametrize("max_tokens", [None, 4096, 32000])
def test_three_users_start_beside_a_runaway_answer(serve, endless, max_tokens):
    roost = serve(m=endless | {"context": 8192})
    streams = []
    try:
        for _ in range(4):
            streams.append(open_stream(roost, "chat", "m", max_tokens=max_tokens))
            assert next(chunk for chunk in streams[-1] if chunk.choices[0].delta.content)
        await_instance(roost, "m", running=4, pool=8192)
    finally:
        for stream in streams:
            stream.close()


def count_from(roost, first, tokens, dialect, stream):
    """The text of a greedy answer that any slip at a seam would spoil, with its usage and ids."""
    start = ", ".join(map(str, range(first, first + 8))) + ","
    asked = {"model": "m", "max_tokens": tokens, "temperature": 0, "stream": stream}
    asked |= {"stream_options": {"include_usage": True}} if stream else {}
    if dialect == "completions":
        reply = roost.openai.completions.create(prompt=start, **asked)
    else:
        reply = roost.openai.chat.completions.create(
            **asked, messages=chat_body("m", start)["messages"]
        )
    parts = list(reply) if stream else [reply]
    choices = [choice for part in parts for choice in part.choices]
    said = [
        c.text if dialect == "completions" else (c.delta if stream else c.message).content
        for c in choices
    ]
    assert [c.finish_reason for c in choices if c.finish_reason] == ["length"]
    assert len({part.id for part in parts}) == 1
    usage = parts[-1].usage
    return "".join(filter(None, said)), usage.prompt_tokens, usage.completion_tokens


@pytest.mark.parametrize("dialect", ["completions", "chat"])
def test_every_greedy_answer_is_whole_in_an_overfilled_pool(serve, endless, tmp_path, dialect):
    template = tmp_path / "bare.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    args = endless["args"] | {"chat-template-file": str(template)}
    model = endless | {"context": CONTEXT, "pinned": True, "args": args}
    roost = serve(m=model, absent={"source": "/no/such/model.gguf"})
    chance = random.Random(7)
    asks = [
        (chance.randint(100, 700), chance.randint(170, 200), stream)
        for stream in (True, False, True)
    ]
    waits = set()
    with ThreadPoolExecutor() as threads:
        answers = []
        for first, tokens, stream in asks:
            answers.append(threads.submit(count_from, roost, first, tokens, dialect, stream))
            await_instance(roost, "m", running=len(answers))
        while not all(answer.done() for answer in answers):
            waits.add(await_instance(roost, "m")["waiting_for"])
            wait(answers, 0.2)
    assert "room in the KV pool" in waits, "nothing was set aside"
    for (first, tokens, _), answer in zip(asks, answers, strict=True):
        text, prompt_tokens, completion_tokens = answer.result()
        assert text == "".join(f" {n}," for n in range(first + 8, first + 100))[:tokens]
        assert (prompt_tokens, completion_tokens) == (39, tokens)


def test_prompts_that_do_not_fit_together_are_each_answered(small):
    prompts = [[300 + n] * 200 for n in range(4)]
    reply = small.openai.completions.create(model="m", prompt=prompts, max_tokens=3, temperature=0)
    alone = small.openai.completions.create(
        model="m", prompt=prompts[3], max_tokens=3, temperature=0
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert reply.choices[3].text == alone.choices[0].text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (800, 12)


@pytest.mark.parametrize(("n", "tokens"), [(4, 40), (6, 2)])
def test_choices_that_would_fill_the_pool_or_outnumber_the_slots_are_all_given(small, n, tokens):
    body = chat_body("m", "word " * 350, n=n, max_tokens=tokens, seed=1, temperature=2)
    whole = post(small, body).json
    assert [choice["index"] for choice in whole["choices"]] == list(range(n))
    assert len({json.dumps(choice["message"]) for choice in whole["choices"]}) > 1
    assert whole["usage"]["completion_tokens"] == n * tokens
    assert whole["usage"]["prompt_tokens"] < CONTEXT


def test_streamed_choices_come_as_one_stream(small):
    body = chat_body("m", "word " * 350, n=5, max_tokens=3, stream_options={"include_usage": True})
    chunks = list(small.openai.chat.completions.create(**body, stream=True))
    ended = [choice.index for chunk in chunks for choice in chunk.choices if choice.finish_reason]
    assert ended == list(range(5))
    assert len({chunk.id for chunk in chunks}) == 1
    assert [chunk.usage.completion_tokens for chunk in chunks if chunk.usage] == [15]


def test_long_inputs_to_a_causal_embedder_do_not_overflow_its_pool(serve, tiny):
    embedder = tiny | {"task": "embed", "context": CONTEXT, "ubatch": 64, "token_input": True}
    chance = random.Random(1)
    inputs = [[300] * chance.choice([10, 200, 500]) for _ in range(24)]
    embed = serve(m=embedder).openai.embeddings.create
    reply, last = embed(model="m", input=inputs), embed(model="m", input=inputs[-1:])
    assert [each.index for each in reply.data] == list(range(24))
    assert reply.data[-1].embedding == pytest.approx(last.data[0].embedding, abs=1e-3)
    assert reply.usage.prompt_tokens == sum(map(len, inputs))


def test_a_pool_that_keeps_requests_waiting_grows_into_idle_room(serve, tiny):
    roost = serve(m=tiny | {"args": {"ignore-eos": True, "threads": 1}})

    def unresumable(_):
        body = chat_body("m", stream=True, max_tokens=1200, logprobs=True, top_logprobs=1)
        return post(roost, body).status

    def grown():
        assert list(threads.map(unresumable, range(3))) == [200] * 3
        return any(instance["pool"] == 4 * 2048 for instance in roost.instances("m"))

    with ThreadPoolExecutor() as threads:
        eventually(grown, 120)
