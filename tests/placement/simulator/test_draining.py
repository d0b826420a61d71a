"""Drained nodes, nodes that are awaited, and models that name their nodes by label."""

import pytest

from placement.scheduler import events as on
from placement.scheduler.status import status
from tests.support.hypothetical import ask, errors, large, node, send, small, world_of


def world_with(models, *nodes):
    world = world_of(models, list(nodes))
    world.run_until(0.001)
    for each in nodes:
        labels = {"rack": each["name"].upper()}
        described = on.NodeDescribed(node=each["name"], labels=labels, has_gpus=bool(each["gpus"]))
        world.controller.step(described)
    return world


def drain(world, how=on.Drain.GENTLE, *names):
    world.controller.step(on.FleetChanged(drains=dict.fromkeys(names, how)))


def steady(world, name, seconds):
    return world.play([ask(world.clock.now + at / 2, name) for at in range(2 * seconds)])


def seen(world):
    found = status(world.controller.scheduler.cluster, world.clock.now)
    nodes = {each["name"]: each for each in found["nodes"]}
    return nodes, sorted((i["model"], i["node"]) for i in found["instances"])


@pytest.mark.parametrize("keys", [{}, {"pinned": True}])
def test_a_model_in_use_moves_and_no_request_waits_for_the_move(keys):
    world = world_with({"m": large(**keys)}, node("a"), node("b"))
    [first] = world.play([ask(20, "m")])
    long = send(world, ask(world.clock.now, "m", 100, 1500))
    drain(world, on.Drain.GENTLE, first.node)
    requests = world.play([ask(world.clock.now + 3 * at, "m", 10, 5) for at in range(30)])
    assert not errors([long, *requests]) and long.ended_at and long.node == first.node
    assert max(r.first_token_at - r.arrival.time_s for r in requests) < 1
    nodes, instances = seen(world)
    assert instances == [("m", requests[-1].node)] and requests[-1].node != first.node
    assert nodes[first.node]["drain"] == "drained"


def test_a_model_that_fits_nowhere_else_serves_on_until_the_drain_is_forced():
    world = world_with({"m": small()}, node("a"), node("cpu", gpus=()))
    world.play([ask(1, "m")])
    drain(world, on.Drain.GENTLE, "a")
    assert {(r.node, r.error) for r in steady(world, "m", 10)} == {("a", None)}
    assert "is drained (a)" in seen(world)[0]["a"]["unmovable"]["m"]

    drain(world, on.Drain.FORCED, "a")
    assert errors(world.play([ask(world.clock.now + 10, "m")])) == ["does_not_fit"]
    assert seen(world)[1] == []
    drain(world)
    assert not errors(world.play([ask(world.clock.now, "m")]))


def test_requests_wait_for_a_node_that_restarts():
    world = world_with({"m": small()}, node("a"))
    drain(world, on.Drain.RESTART, "a")
    request = send(world, ask(1, "m"))
    world.run_until(30)
    assert request.ended_at is None
    drain(world)
    world.run_until(60)
    assert request.ended_at and not request.error


def test_an_idle_model_evicts_nothing_in_order_to_move():
    world = world_with({"idle": large(), "used": large()}, node("a"), node("b"))
    idle, used = world.play([ask(1, "idle"), ask(100, "used")])
    drain(world, on.Drain.GENTLE, idle.node)
    steady(world, "used", 10)
    assert seen(world)[1] == [("used", used.node)]


def test_a_model_runs_only_on_nodes_that_have_its_labels():
    models = {
        "on-b": large(nodes={"rack": "B"}),
        "on-b-or-c": large(nodes={"rack": ["B", "C"]}),
        "also-on-b": large(nodes={"rack": "B"}),
        "nowhere": small(nodes={"rack": 7}),
    }
    world = world_with(models, node("a"), node("b"), node("c"))
    requests = world.play([ask(1 + 30 * at, name) for at, name in enumerate(models)])
    assert [r.node for r in requests[:3]] == ["b", "c", "b"]
    assert errors(requests) == ["does_not_fit"]
    problem = status(world.controller.scheduler.cluster, world.clock.now)["models"][-1]["problem"]
    assert "rack=7" in problem
