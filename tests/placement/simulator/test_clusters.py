"""Several nodes: replicas, instances split across nodes, losses, and asking for more."""

import pytest

from placement.scheduler import commands as do
from placement.simulator import workloads
from placement.simulator.experiment import setting_of
from tests.support.hypothetical import (
    ask,
    errors,
    large,
    model,
    node,
    phases,
    process_of,
    send,
    small,
    spans,
    ttft,
    world_of,
)

SPLITS = {
    "llama.cpp": model("llama-3.3-70b:Q4_K_M", offload="never"),
    "vllm": model("qwen3-14b", offload="never"),
}


def nodes(count):
    return [node(name) for name in "abcdefgh"[:count]]


def given(world, kind):
    return [(at, command) for at, command in world.invariants.commands if isinstance(command, kind)]


def test_a_hot_model_gains_replicas_up_to_its_maximum_and_loses_them_again():
    world = world_of({"hot": small(slots=2, replicas={"max": 3})}, nodes(4))
    requests = world.play(workloads.skewed(["hot"], 240, 3.0))
    assert not errors(requests)
    assert phases(world) == [("hot", "ready")] * 3
    assert len({request.node for request in requests}) == 3
    start = world.clock.now
    assert not errors(world.play([ask(start + 10 * at, "hot") for at in range(20)]))
    assert phases(world) == [("hot", "ready")]
    assert len(spans(world, "starting")) == 3


def test_a_model_that_keeps_up_gains_no_replica():
    world = world_of({"a": small(replicas={"max": 3})}, nodes(3))
    world.play(workloads.skewed(["a"], 100, 0.5))
    assert len(spans(world, "starting")) == 1


def test_the_least_replicas_stay_and_only_those_above_may_be_evicted():
    world = world_of({"a": large(replicas=2), "b": large()}, nodes(2))
    [request] = world.play([ask(30, "b")])
    assert request.error == "does_not_fit" and phases(world) == [("a", "ready")] * 2


@pytest.mark.parametrize("engine", SPLITS)
def test_a_split_instance_starts_and_stops_as_one(engine):
    world = world_of({"split": SPLITS[engine], "b": large()}, nodes(2))
    stream = send(world, ask(0, "split", 100, 600))
    while stream.first_token_at is None:
        world.clock.advance()
    assert phases(world) == [("split", "ready")] * 2
    [later] = world.play([ask(world.clock.now + 1, "b")])
    assert not errors([stream, later])
    assert all(part.end_s >= stream.ended_at for part in spans(world, "ready", "split"))
    assert phases(world) == [("b", "ready")]


def test_the_first_part_of_a_llama_split_waits_for_the_others_to_listen():
    world = world_of({"split": SPLITS["llama.cpp"]}, nodes(2))
    world.play([ask(0, "split")])
    follower, first = spans(world, "starting")
    assert first.node == process_of(world, "split")[1].placement.parts[0].node
    assert follower.end_s <= first.start_s


@pytest.mark.parametrize("engine", SPLITS)
@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("whole_node", [False, True])
def test_losing_one_part_ends_the_instance_and_a_new_plan_follows(engine, part, whole_node):
    world = world_of({"split": SPLITS[engine]}, nodes(3))
    stream = send(world, ask(0, "split", 100, 8000))
    while stream.first_token_at is None:
        world.clock.advance()
    old = process_of(world, "split")[1]
    host = world.nodes[old.placement.parts[part].node]
    host.crash() if whole_node else host.kill(host.processes[old.instance])
    [request] = world.play([ask(world.clock.now + 10, "split")])
    assert (stream.error, request.error) == ("engine_failed", None)
    assert phases(world) == [("split", "ready")] * 2
    assert process_of(world, "split")[1].instance != old.instance


def test_a_lost_nodes_model_answers_elsewhere_and_its_return_leaves_no_duplicate():
    world = world_of({"a": small()}, nodes(2))
    world.play([ask(0, "a")])
    world.run_until(10)
    host, _ = process_of(world, "a")
    cut_off, host.machine = host.machine, None
    [request] = world.play([ask(10, "a")])
    assert request.node != host.name and ttft(request) < 15
    assert [command.node for _, command in given(world, do.ForgetNode)] == [host.name]
    host.machine = cut_off
    world.run_until(40)
    assert phases(world) == [("a", "ready")]


def test_warm_requests_do_not_notice_a_dead_controller():
    world = world_of({"a": small()})
    world.play([ask(0, "a")])
    world.controller.crash()
    world.clock.at(40, world.controller.start)
    requests = world.play([ask(10 + at, "a") for at in range(60)])
    assert not errors(requests) and not any(request.cold for request in requests)


def test_blocked_demand_asks_for_a_node_and_an_empty_one_is_let_go():
    models = {"pin": large(pinned=True), "b": large(idle_timeout=30)}
    world = world_of(models, can_grow=True)
    [joining] = setting_of({"models": models}, {"nodes": [node("new")]}).nodes
    world.clock.at(60, world.join, joining)
    [request] = world.play([ask(20, "b")])
    assert request.error is None and request.node == "new"
    asked = given(world, do.AskForNode)
    assert len(asked) >= 7 and asked[0][0] < 20.1 and asked[-1][0] < 62
    assert {(c.model, c.gpu, c.need_bytes > 2**34) for _, c in asked} == {("b", True, True)}
    world.run_until(500)
    assert [command.node for _, command in given(world, do.ReleaseNode)] == ["new"]


def test_no_node_is_asked_for_a_model_that_no_such_node_could_hold():
    world = world_of({"huge": model("llama-3.3-70b", offload="never")}, can_grow=True)
    [request] = world.play([ask(0, "huge")])
    assert request.error == "does_not_fit" and not given(world, do.AskForNode)


def test_when_no_node_comes_the_timeout_says_what_was_in_the_way():
    world = world_of({"pin": large(pinned=True), "b": large()}, can_grow=True)
    [request] = world.play([ask(20, "b")])
    assert request.error == "queue_timeout" and "pin" in request.message


def test_a_large_cluster_fills_its_empty_nodes_before_it_evicts():
    models = {f"m{i}": large() for i in range(40)}
    models["wide"] = model("llama-3.3-70b:Q4_K_M", offload="never")
    world = world_of(models, [node(count=40), node("roomy", ["80GiB"], foreign="0")])
    requests = world.play([ask(0, "wide"), *(ask(1 + i / 5, f"m{i}") for i in range(40))])
    assert not errors(requests) and len(phases(world)) == 41
    assert world.invariants.seen["Inspect"] < 2 * 41 * 10
