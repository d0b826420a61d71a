"""Conversations saved from one real engine and restored into the next."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from fit.units import GiB, MiB
from serve_apps.runner.saved_conversations import Conversations
from tests.support import standins
from tests.support.engines import load, order_for, post


@pytest.fixture
def store(tmp_path):
    (tmp_path / "disk").mkdir()
    conversations = Conversations(tmp_path / "disk", GiB)
    yield conversations
    conversations.close()


async def turn(engine, prompt):
    """The prompt with its answer, and how many of its tokens were reused."""
    body = {"prompt": prompt, "n_predict": 4, "temperature": 0, "return_tokens": True}
    reply = await post(engine, "/completion", body | {"ignore_eos": True})
    return prompt + reply["tokens"], reply["timings"]["cache_n"]


async def restarted(host, store, engine, room_bytes=GiB, key="key", **launch):
    await store.save_and_stop(engine, "key", room_bytes)
    await engine.exited()
    order = engine.order
    placement = replace(order.placement, launch=replace(order.placement.launch, **launch))
    engine = await load(host, replace(order, placement=placement))
    await store.restore(engine, key)
    return engine


def opened():
    links = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
    return [link for link in links if "roost-conversation" in link or "/disk/" in link]


@pytest.mark.parametrize("name", ["tiny", "gemma3-12b", "qwen3.5-9b", "deepseek-v2-lite"])
async def test_every_kind_of_cache_is_reused_and_answers_the_same(host, store, tmp_path, name):
    """Full attention, a sliding window, a recurrent state and a latent cache."""
    shape = standins.SHAPES[name]
    small = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 256}
    keys = shape.keys | (small if "expert_count" in shape.keys else {})
    keys |= {key: 64 for key in keys if key.endswith("sliding_window")}
    path = tmp_path / "model.gguf"
    standins.write(replace(shape, layers=6, width=256, ffn=256, vocab=2048, keys=keys), path, True)
    order = order_for(path, context=512, ubatch=64, prompt_cache_bytes=256 * MiB)
    unbroken, engine = await load(host, order), await load(host, order)
    history, _ = await turn(engine, list(range(300, 600)))
    await turn(unbroken, list(range(300, 600)))
    engine = await restarted(host, store, engine)
    answer, reused = await turn(engine, [*history, 700, 701])
    assert reused >= 290, "a sliding window goes back to its last checkpoint"
    assert answer == (await turn(unbroken, [*history, 700, 701]))[0]


@pytest.mark.parametrize("room_bytes", [GiB, 0])
async def test_several_conversations_outlive_several_engines_and_have_no_name(
    host, store, tiny, tmp_path, room_bytes
):
    engine = await load(host, order_for(tiny, context=1024, slots=3))
    histories = [(await turn(engine, [first] * 200))[0] for first in (300, 301, 302)]
    engine = await restarted(host, store, engine, room_bytes)
    await turn(engine, [*histories[0], 400])
    engine = await restarted(host, store, engine, room_bytes, context=2048, pool=4096)
    assert [(await turn(engine, [*history, 400]))[1] >= 200 for history in histories] == [True] * 3
    assert bool(store.ram_bytes) == bool(room_bytes)
    assert [link.endswith("(deleted)") for link in opened()] == [True] * 3
    assert not list((tmp_path / "disk").iterdir())


async def test_ram_that_is_wanted_is_given_back_and_nothing_is_lost(host, store, tiny):
    engine = await load(host, order_for(tiny))
    history, _ = await turn(engine, [300] * 200)
    await store.save_and_stop(engine, "key", GiB)
    await store.yield_ram(store.ram_bytes - 1)
    assert store.ram_bytes == 0
    engine = await load(host, engine.order)
    await store.restore(engine, "key")
    assert (await turn(engine, history))[1] >= 200


async def test_nothing_is_kept_past_the_budget_or_restored_under_another_key(host, store, tiny):
    engine = await load(host, order_for(tiny))
    history, _ = await turn(engine, [300] * 200)
    engine = await restarted(host, store, engine, key="other")
    assert (await turn(engine, history))[1] == 0
    store.budget_bytes = 1000
    engine = await restarted(host, store, engine)
    assert (await turn(engine, history))[1] == 0
    assert not opened()


async def test_a_conversation_that_no_longer_fits_is_left_out(host, store, tiny):
    engine = await load(host, order_for(tiny))
    await turn(engine, [300] * 1000)
    engine = await restarted(host, store, engine, context=512)
    assert (await turn(engine, [300] * 100))[1] == 0
