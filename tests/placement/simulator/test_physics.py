"""The KV pool, saved conversations, the page cache and the disk, as the simulator models them."""

import pytest

from fit.launch import Engine
from fit.units import GiB
from placement.hardware.named_models import named_shapes
from placement.simulator import Traits
from placement.simulator.setting import DISK_BYTES_S
from tests.support.hypothetical import (
    ask,
    errors,
    large,
    node,
    process_of,
    small,
    spans,
    ttft,
    vllm,
    world_of,
)

STEADY = {"a": Traits(prefill_token_s=0.001, decode_token_s=0.01, batch_token_s=0.0)}


def with_one_context(spec):
    """Another model wants the card's room, so the pool is no larger than the context of 8,192."""
    world = world_of({"a": spec, "wants the room": large()}, traits=STEADY)
    world.play([ask(0, "a")])
    assert process_of(world, "a")[1].placement.launch.pool_tokens == 8192
    return world


def took_s(span):
    return span.end_s - span.start_s


def test_vllm_runs_only_as_many_requests_as_its_pool_holds():
    world = with_one_context(vllm(slots=32))
    first, second, third = world.play([ask(100, "a", 3000, 100)] * 3)
    assert second.admitted_at < first.ended_at == pytest.approx(third.admitted_at)


def test_vllm_preempts_the_youngest_answer_when_its_pool_fills():
    world = with_one_context(vllm(slots=32))
    old, young = world.play([ask(100, "a", 3000, 2000)] * 2)
    assert young.first_token_at < old.ended_at and not errors([old, young])
    # The pool fills at 1,096 tokens each. The rest follows the older answer, and a second read.
    assert 9.04 < young.ended_at - old.ended_at < 9.04 + 4.1


def test_llama_cpp_streams_share_a_pool_until_one_has_to_be_set_aside():
    world = with_one_context(small())
    old, young = world.play([ask(100, "a", 3000, 2000)] * 2)
    assert young.first_token_at < old.ended_at < young.ended_at - 5 and not errors([old, young])
    assert world.invariants.seen["SetAside"] == 1


def test_a_pool_that_fills_between_two_polls_fails_no_request():
    traits = {"a": Traits(prefill_token_s=1e-6, decode_token_s=1e-5, batch_token_s=0.0)}
    world = world_of({"a": small(), "wants the room": large()}, traits=traits)
    requests = world.play([ask(0, "a", 3000, 2000)] * 2)
    assert not errors(requests) and not world.invariants.seen["SetAside"]
    assert world.invariants.seen["Admit"] == 4


def test_prompts_that_wait_together_are_read_in_one_round():
    world = with_one_context(small())
    requests = world.play([ask(100, "a", 500, 5)] * 3)
    assert list(map(ttft, requests)) == pytest.approx([0.5, 1.5, 1.5], abs=0.01)


@pytest.mark.parametrize(("budget", "read_tokens"), [("16GiB", 50), ("1GiB", 6100), (0, 6100)])
def test_a_conversation_outlives_a_stop_within_the_budget(budget, read_tokens):
    models, policy = {"a": large(), "b": large()}, {"saved_conversations": budget}
    world = world_of(models, policy=policy, traits=STEADY)
    trace = [ask(0, "a", 6000, 50, "c"), ask(100, "b"), ask(200, "a", 6100, 50, "c")]
    back = world.play(trace)[-1]
    assert len(spans(world, "starting", "a")) == 2
    assert back.first_token_at - back.admitted_at == pytest.approx(read_tokens / 1000)


def test_a_sleep_drops_the_prompt_cache():
    world = world_of({"a": vllm(), "b": vllm()}, traits=STEADY)
    trace = [ask(0, "a", 6000, 50, "c"), ask(100, "b"), ask(200, "a", 6100, 50, "c")]
    back = world.play(trace)[-1]
    assert spans(world, "waking", "a")
    assert back.first_token_at - back.admitted_at == pytest.approx(6.1)


@pytest.mark.parametrize(("ram", "cached"), [("64GiB", True), ("8GiB", False)])
def test_a_second_start_is_faster_only_if_the_page_cache_holds_the_file(ram, cached):
    world = world_of({"a": large(), "b": large()}, [node(ram=ram)])
    world.play([ask(0, "a"), ask(100, "b"), ask(200, "a")])
    size_bytes = named_shapes("qwen2.5-32b", "Q4_K_M")[Engine.LLAMA_CPP].weight_bytes
    first_s, second_s = map(took_s, spans(world, "starting", "a"))
    assert first_s == pytest.approx(1 + size_bytes / DISK_BYTES_S)
    from_ram_s = 1 + size_bytes / (4 * GiB)
    assert from_ram_s <= second_s <= first_s + 0.1
    assert (second_s < from_ram_s + 0.1) == cached


def test_two_starts_share_the_disk():
    world = world_of({"a": large(), "b": large()}, [node(gpus=["RTX 4090"] * 2)])
    world.play([ask(0, "a"), ask(0, "b")])
    sooner_s, later_s = sorted(map(took_s, spans(world, "starting")))
    assert later_s - 1 == pytest.approx(2 * (sooner_s - 1), abs=0.1)
