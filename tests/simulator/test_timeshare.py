"""CPU engines that take turns. Under the limit one of three is mapped, beside the others parked."""

import pytest

from fit.units import MiB
from tests.support.imagined import ask, errors, model, node, send, stays, ttft, world_of

LONG = 1500
"""Tokens, which take about ten seconds."""


def warmed(limit_mib=500, ram="8GiB", policy=None, **changes):
    """Each of a, b and c has answered, a last. `changes` are by model."""
    models = {
        name: model("smollm2-135m:Q8_0", context=2048, **changes.get(name, {}))
        for name in sorted({"a", "b", "c", *changes})
    }
    nodes = [node(gpus=[], ram=ram, cores=2)]
    limit_bytes = limit_mib and limit_mib * MiB
    world = world_of(models, nodes, policy=policy, ram_limit_bytes=limit_bytes)
    assert not errors(world.play([ask(0, "c"), ask(3, "b"), ask(6, "a")]))
    return world


def stream_then_question(world):
    stream, question = world.play([ask(10, "a", 20, LONG), ask(11, "b", 20, 5)])
    assert not errors([stream, question])
    return stream, question


def test_a_question_does_not_wait_for_another_models_stream():
    world = warmed()
    stream, question = stream_then_question(world)
    assert ttft(question) < 0.1
    assert question.ended_at < stream.ended_at
    assert len(stays(world, "starting")) == 3


def test_with_room_for_both_a_first_token_has_the_cores_to_itself():
    (alone,) = warmed(2000).play([ask(11, "b", 200, 5)])
    _, beside = warmed(2000).play([ask(10, "a", 20, LONG), ask(11, "b", 200, 5)])
    assert ttft(beside) == pytest.approx(ttft(alone), rel=0.05)


def test_two_compute_at_once_under_a_backlog():
    world = warmed(2000)
    for name in "abc":
        send(world, ask(10, name, 1500, 5))
    world.run_until(10.1)
    assert world.witness.seen["PauseEngine"] - world.witness.seen["ResumeEngine"] == 1


@pytest.mark.parametrize(
    "setting",
    [
        {"a": {"priority": 1}},
        {"limit_mib": None, "ram": "1500MiB"},
        {"policy": {"parking": False}},
    ],
    ids=["a higher priority", "weights that would leave the page cache", "parking off"],
)
def test_a_stream_lends_nothing_under(setting):
    world = warmed(**setting)
    world.play([ask(10, "a", 20, LONG), ask(11, "b", 20, 5)])
    assert not world.witness.seen["UnmapEngine"]


def test_a_request_that_may_not_evict_borrows_nothing():
    world = warmed()
    request = send(world, ask(10, "b"), may_evict=False)
    world.run_until(20)
    assert request.error == "does_not_fit"


def test_a_short_prompt_passes_a_long_one():
    long, short = warmed().play([ask(10, "a", 1500, 5), ask(10.3, "b", 20, 5)])
    assert ttft(short) < 0.1 < 1 < ttft(long)


def test_a_flood_of_prompts_leaves_a_stream_about_half_of_the_time():
    (alone,) = warmed().play([ask(10, "a", 20, LONG)])
    flood = [ask(10.1 + n * 0.1, "b", 100, 1) for n in range(400)]
    stream, *others = warmed().play([ask(10, "a", 20, LONG), *flood])
    assert not errors([stream, *others])
    assert stream.ended_at - 10 < 2.5 * (alone.ended_at - 10)


def test_models_that_keep_taking_turns_let_a_new_one_start():
    world = warmed(560, d={})
    turns = [ask(10 + n * 0.15, "abc"[n % 3], 20, 30) for n in range(300)]
    requests = world.play([*turns, ask(20, "d")])
    assert not errors(requests)
    assert ttft(next(r for r in requests if r.arrival.model == "d")) < 10


def test_a_start_whose_victim_has_just_lent_its_room_takes_it_from_the_borrower():
    world = warmed(560, d={})
    assert not errors(world.play([ask(10, "d"), ask(10.0001, "b", 20, 100)]))
    assert world.witness.seen["UnmapEngine"]
    assert world.witness.seen["Start"] == 4, "the first plan for d was turned down"
