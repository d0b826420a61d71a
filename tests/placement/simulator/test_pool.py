"""A KV pool grows into idle room, and gives it back."""

import pytest

from tests.placement.simulator.test_policy import apply
from tests.support.hypothetical import (
    ask,
    errors,
    node,
    phases,
    process_of,
    small,
    spans,
    vllm,
    world_of,
)


def pool_of(world, name):
    return process_of(world, name)[1].placement.launch.pool_tokens


def test_a_pool_that_kept_requests_waiting_grows_and_shrinks_when_its_room_is_wanted():
    models = {"a": small(context=32768), "b": small(context=56000), "c": small(), "d": small()}
    world = world_of(models)
    assert not errors(world.play([ask(0, "a", 20000, 500), ask(0, "a", 20000, 500)]))
    assert pool_of(world, "a") == 32768
    world.play([ask(world.clock.now + 30, "a")])
    assert pool_of(world, "a") == 65536
    assert not errors(world.play([ask(world.clock.now + 5, "b"), ask(world.clock.now + 60, "b")]))
    assert phases(world) == [("a", "ready"), ("b", "ready")]
    assert pool_of(world, "a") == 32768


def test_a_first_start_leaves_room_for_the_context_of_a_model_that_is_yet_to_come():
    world = world_of({"a": small(context=32768), "b": small(context=56000)})
    assert not errors(world.play([ask(0, "a"), ask(30, "b")]))
    assert (world.invariants.seen["StartEngine"], pool_of(world, "a")) == (2, 32768)
    alone = world_of({"a": small(context=32768)})
    alone.play([ask(0, "a")])
    assert pool_of(alone, "a") == 4 * 32768


@pytest.mark.parametrize("pinned", [False, True])
def test_vllm_gives_its_larger_pool_back_to_a_model_that_joins_the_catalogue(pinned):
    first = {"a": vllm(context=32768, pinned=pinned)}
    world = world_of(first, [node(gpus=["48GiB"], ram="128GiB")])
    world.play([ask(0, "a")])
    assert pool_of(world, "a") == 4 * 32768
    apply(world, first | {"b": vllm(context=32768)})
    start_s = world.clock.now + (100 if pinned else 1)
    alternating = [ask(start_s + 100 * at, "ba"[at % 2]) for at in range(6)]
    assert not errors(world.play(alternating))
    assert phases(world) == [("a", "ready"), ("b", "ready")]
    assert pool_of(world, "a") < 4 * 32768
    assert len(spans(world, "starting", "a")) == 2
