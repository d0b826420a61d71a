"""Likely models are started and parked in idle time, and nobody waits or moves for that."""

from dataclasses import replace

import pytest

from fit.snapshot import RAM
from fit.units import GiB
from placement.protocol.failures import Cause, Failure
from placement.scheduler import events
from placement.simulator import Traits
from tests.support.hypothetical import (
    ask,
    errors,
    large,
    model,
    node,
    phases,
    small,
    spans,
    ttft,
    vllm,
    world_of,
)

ROOMY = [node(gpus=["H100"], ram="128GiB")]


def after_a_request(models, nodes=ROOMY, idle_s=600, **changes):
    world = world_of({"used": vllm(), **models}, nodes, **changes)
    assert not errors(world.play([ask(0, "used")]))
    world.run_until(idle_s)
    return world


def while_starting_ahead(models, nodes=ROOMY, **changes):
    world = after_a_request(models, nodes, idle_s=60, **changes)
    assert ("next", "starting") in phases(world)
    return world


def test_a_first_request_pays_for_a_wake_and_not_for_a_start():
    world = after_a_request({"b": vllm(), "c": vllm()})
    assert phases(world) == [("b", "parked"), ("c", "parked"), ("used", "ready")]
    assert ttft(world.play([ask(600, "c")])[0]) < 10


def test_a_roost_that_has_never_been_used_stays_idle_and_a_restarted_one_does_not():
    models = {"never": vllm(), "used": vllm()}
    fresh = world_of(models)
    fresh.run_until(600)
    assert phases(fresh) == []
    fresh.play([ask(600, "used")])
    restarted = world_of(models)
    restarted.controller.measurements = fresh.controller.measurements
    restarted.run_until(600)
    assert [span.model for span in spans(restarted, "starting")] == ["used", "never"]
    assert phases(restarted) == [("never", "parked"), ("used", "parked")]


@pytest.mark.parametrize(
    ("spec", "changes"),
    [
        (vllm(), {"policy": {"start_ahead": False}}),
        (vllm(), {"policy": {"parking": False}}),
        (vllm(), {"can_grow": True}),
        (vllm(idle_timeout="1h"), {}),
        (small(), {}),
        (model("qwen3-32b", offload="eager"), {}),
    ],
    ids=["turned off", "no parking", "autoscaling", "idle timeout", "quick start", "no room"],
)
def test_what_is_left_alone(spec, changes):
    assert not spans(after_a_request({"b": spec}, **changes), "starting", "b")


def test_nothing_is_downloaded_for_it():
    world = world_of({"used": vllm(), "b": vllm()}, ROOMY)
    world.env.inspections["b"] = replace(world.env.inspections["b"], on_disk=frozenset())
    world.play([ask(0, "used")])
    world.run_until(600)
    orders = [getattr(command, "order", None) for _, command in world.invariants.commands]
    assert not any(getattr(order.action, "fetch_for", None) for order in orders if order)
    assert phases(world) == [("used", "ready")]


def test_a_model_that_was_unloaded_stays_away():
    world = after_a_request({"b": vllm()})
    world.controller.step(events.UnloadAsked(model="b"))
    world.run_until(3000)
    assert phases(world) == [("used", "ready")]


def test_models_that_nobody_has_asked_for_leave_half_of_the_ram_free():
    world = after_a_request({f"m{at}": vllm() for at in range(12)}, [node(gpus=["H100"])], 1500)
    assert len(phases(world)) == 6 and world.nodes["a"].free_bytes[RAM] >= 32 * GiB


@pytest.mark.parametrize("wanted", [vllm(idle_timeout="1h"), large()])
def test_a_request_for_another_model_is_not_delayed(wanted):
    models = {"next": vllm(), "wanted": wanted}
    idle = after_a_request(models, idle_s=60, policy={"start_ahead": False})
    world = while_starting_ahead(models)
    [alone], [beside] = idle.play([ask(60, "wanted")]), world.play([ask(60, "wanted")])
    assert ttft(beside) < ttft(alone) + 0.1
    assert phases(world) == [("used", "ready"), ("wanted", "ready")]


def test_a_request_for_the_model_itself_takes_the_start_over():
    world = while_starting_ahead({"next": vllm()})
    assert ttft(world.play([ask(60, "next")])[0]) < 30
    world.run_until(600)
    assert phases(world) == [("next", "ready"), ("used", "ready")]
    assert len(spans(world, "starting", "next")) == 1


def test_its_priority_keeps_nobody_out_before_it_has_been_asked_for():
    big = model("qwen3-32b", offload="never", idle_timeout="1h")
    nodes = [node(gpus=[{"name": "H100", "memory": "67GiB"}], ram="128GiB")]
    world = after_a_request({"urgent": vllm(priority=9), "big": big}, nodes)
    assert ("urgent", "parked") in phases(world)
    assert not errors(world.play([ask(600, "big")]))
    assert phases(world) == [("big", "ready")]


def test_a_start_that_fails_is_not_tried_again_unasked():
    broken = {"b": Traits(load_failure=Failure(cause=Cause.CRASHED, message="it crashed"))}
    assert (
        len(spans(after_a_request({"b": vllm()}, idle_s=3000, traits=broken), "starting", "b")) == 1
    )
