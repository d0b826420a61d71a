"""Parking with and without the weights, and what a failed start teaches, in whole clusters."""

from fit.launch import Measured
from fit.snapshot import RAM
from fit.units import GiB
from placement.protocol.failures import Cause, Failure
from placement.simulator import Traits
from tests.support.hypothetical import (
    ask,
    errors,
    node,
    process_of,
    send,
    spans,
    ttft,
    vllm,
    world_of,
)


def rotate(world, names, count):
    requests = [send(world, ask(100.0 * at, names[at % len(names)])) for at in range(count)]
    world.run_until(100.0 * count)
    assert errors(requests) == []
    return requests


def test_without_ram_for_the_weights_models_still_come_back_without_a_start():
    world = world_of({name: vllm() for name in "ab"}, [node(ram="16GiB")])
    requests = rotate(world, "ab", 6)
    assert len(spans(world, "starting")) == 2
    assert max(map(ttft, requests[2:])) < ttft(requests[0]) / 2


def test_with_ram_to_spare_models_that_alternate_keep_their_weights_there():
    world = world_of({name: vllm() for name in "ab"}, [node(ram="64GiB")])
    rotate(world, "ab", 8)
    assert process_of(world, "a")[1].held[RAM] > 15 * GiB


def test_unified_memory_parks_without_the_weights():
    machine = node(gpus=(), ram="36GiB", unified=True)
    world = world_of({name: vllm() for name in "ab"}, [machine])
    rotate(world, "ab", 6)
    assert len(spans(world, "starting")) == 2
    assert process_of(world, "a")[1].held[RAM] < 8 * GiB


def test_a_model_whose_reload_failed_is_not_parked_that_way_again():
    world = world_of({name: vllm() for name in "ab"}, [node(ram="16GiB")])
    rotate(world, "ab", 2)
    host, process = process_of(world, "a")
    failure = Failure(cause=Cause.CRASHED, message="garbled", learned=Measured(reload_fails=True))
    request = send(world, ask(200.0, "a"))
    world.clock.at(203.0, host.kill, process, failure)
    world.run_until(300.0)
    assert process.state == "waking" and not request.error
    assert not any(tier.drops_weights for tier in process_of(world, "a")[1].placement.tiers)


def test_a_start_is_planned_again_once_with_what_the_engine_asked_for():
    learned = Measured(kv_scale=1.5, ubatch=3000)
    failure = Failure(cause=Cause.BAD_ARGUMENT, message="too small", learned=learned)
    world = world_of({"a": vllm()}, traits={"a": Traits(load_failure=failure)})
    request = send(world, ask(0.0, "a"))
    world.run_until(30.0)
    launch = process_of(world, "a")[1].placement.launch
    assert (launch.kv_scale, launch.ubatch) == (1.5, 3000)
    world.run_until(100.0)
    assert request.error == "load_failed" and len(spans(world, "starting")) == 2


def test_weights_in_ram_never_cost_another_model_its_process():
    """The RAM holds six processes and one model's weights, or three of each."""
    world = world_of({name: vllm() for name in "abcdef"}, [node(gpus=["32GiB"], ram="56GiB")])
    requests = rotate(world, "abacadaeaf", 40)
    assert len(spans(world, "starting")) == 6
    assert max(ttft(request) for request in requests[20:] if request.arrival.model == "a") < 4


def test_a_popular_model_stays_while_rare_ones_reload_one_after_another():
    models = {name: vllm() for name in ("hot", *"abcd")}
    world = world_of(models, [node(gpus=["44GiB"], ram="30GiB")])
    rotate(world, [*"abcd", "hot"], 5)
    trace = [*(ask(500 + at, "hot") for at in range(200)), *(ask(600, name) for name in "abc")]
    assert not any(r.cold for r in world.play(trace) if r.arrival.model == "hot")


def test_a_parked_model_moves_to_another_gpu_only_if_that_is_sooner_or_displaces_nobody():
    def starts(stream_tokens):
        running = [{"model": "a", "gpus": [0], "parked": True}]
        running += [{"model": "b", "gpus": [0], "requests_per_minute": 60}]
        running += [{"model": "c", "gpus": [1]}]
        machine = node(gpus=["24GiB"] * 2, ram="64GiB", running=running)
        world = world_of({name: vllm() for name in "abc"}, [machine])
        assert not errors(world.play([ask(0, "b", 10, stream_tokens), ask(100, "a")]))
        return [span.model for span in spans(world, "starting")]

    assert (starts(10), starts(8000)) == ([], ["a"])
