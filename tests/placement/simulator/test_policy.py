"""What the scheduler and the nodes do together, over time."""

import asyncio

import pytest

from fit.units import GiB, MiB
from placement.protocol.failures import Cause, Failure
from placement.scheduler import events
from placement.simulator import Faults, Traits, workloads
from placement.simulator.experiment import setting_of
from placement.storage.measurements import load_measurements, save_measurements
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
    vllm,
    world_of,
)

GPU = "GPU-a-0"


def apply(world, models):
    setting = setting_of({"models": models}, {"nodes": [node()]})
    world.env.catalogue, world.env.inspections = setting.catalogue, setting.inspections
    world.controller.step(events.CatalogueChanged(catalogue=setting.catalogue))


def test_a_pinned_model_loads_unasked_and_blocks_what_needs_its_room():
    world = world_of({"pin": large(pinned=True), "b": large()})
    [request] = world.play([ask(30, "b")])
    assert request.error == "does_not_fit" and "pin" in request.message
    assert request.ended_at < 30.1
    assert phases(world) == [("pin", "ready")]


def test_a_pinned_model_comes_back_after_a_crash():
    world = world_of({"pin": small(pinned=True)})
    world.run_until(10)
    host, process = process_of(world, "pin")
    host.kill(process)
    world.run_until(20)
    assert phases(world) == [("pin", "ready")] and process.instance not in host.processes


def test_a_model_gives_way_to_a_higher_priority_and_never_to_a_lower():
    world = world_of({"low": large(), "high": large(priority=5)})
    requests = world.play([ask(0, "low"), ask(20, "high"), ask(60, "low")])
    assert [request.error for request in requests] == [None, None, "does_not_fit"]


def test_a_higher_priority_goes_first():
    world = world_of({"a": small(), "b": small(), "urgent": small(priority=1)})
    _, b, urgent = world.play([ask(0, "a"), ask(0.5, "b"), ask(1, "urgent")])
    assert urgent.ended_at < b.ended_at


def test_an_idle_model_leaves_after_its_timeout_and_stays_away():
    world = world_of({"a": small(idle_timeout=60), "b": small()})
    _, _, last = world.play([ask(0, "a"), ask(0, "b"), ask(50, "a")])
    world.run_until(400)
    assert phases(world) == [("b", "ready")]
    assert 60 <= spans(world, "ready", "a")[0].end_s - last.ended_at < 63


def test_an_unloaded_model_finishes_its_requests_and_stays_away():
    world = world_of({"a": small()})
    stream = send(world, ask(0, "a", 100, 2000))
    world.run_until(5)
    world.controller.step(events.UnloadAsked(model="a"))
    world.run_until(100)
    assert stream.ended_at and not stream.error and phases(world) == []


def test_a_request_may_refuse_to_evict():
    world = world_of({"a": large(), "b": large(), "tiny": model("llama-3.2-1b:Q4_K_M")})
    world.play([ask(0, "a")])
    refused, served = (send(world, ask(30, name), may_evict=False) for name in ("b", "tiny"))
    world.run_until(60)
    assert (refused.error, served.error) == ("does_not_fit", None)
    assert phases(world) == [("a", "ready"), ("tiny", "ready")]


def test_a_model_that_can_never_fit_is_refused_at_once_and_unloads_nothing():
    world = world_of({"a": small(), "huge": model("llama-3.3-70b", offload="never")})
    _, request = world.play([ask(0, "a"), ask(10, "huge")])
    assert request.error == "does_not_fit" and request.ended_at < 10.1
    assert phases(world) == [("a", "ready")]


def test_a_degraded_instance_returns_to_its_full_shape_when_room_comes_back():
    world = world_of({"a": small(context={"min": 4096, "max": 65536})})
    world.nodes["a"].take(GPU, 16 * GiB)
    world.play([ask(0, "a")])
    world.run_until(60)
    assert process_of(world, "a")[1].placement.degraded and len(spans(world, "starting")) == 1
    world.nodes["a"].take(GPU, -16 * GiB)
    world.run_until(90)
    assert process_of(world, "a")[1].placement.launch.context == 65536


def test_a_long_prompt_gets_a_larger_instance_even_at_another_models_cost():
    world = world_of(
        {"a": small(context={"min": 4096, "max": 65536}), "b": model("qwen3-14b:Q8_0")}
    )
    world.play([*(ask(at, "b") for at in range(20)), ask(20, "a")])
    assert process_of(world, "a")[1].placement.launch.context < 60000
    fits, too_long = world.play([ask(40, "a", 60000), ask(200, "a", 70000)])
    assert (fits.error, too_long.error) == (None, "does_not_fit")
    assert process_of(world, "a")[1].placement.launch.context > 60000


def test_when_other_programs_press_an_idle_model_is_shed_and_no_busy_or_pinned_one():
    world = world_of({"pin": small(pinned=True, slots=1), "busy": small(), "idle": small()})
    world.play([ask(0, "idle")])
    stream = send(world, ask(10, "busy", 100, 8000))
    world.run_until(20)
    host = world.nodes["a"]
    host.take(GPU, host.free_bytes[GPU] - 100 * MiB)
    world.run_until(22)
    assert phases(world) == [("busy", "ready"), ("pin", "ready")] and not stream.error


def test_a_load_in_a_container_is_not_mistaken_for_another_program():
    models = {"a": small(), "b": model("qwen3-14b:Q8_0", context=2048)}
    world = world_of(models, faults=Faults(attributes_gpu_memory=False))
    world.play([ask(0, "a"), ask(10, "b")])
    assert phases(world) == [("a", "ready"), ("b", "ready")]


def test_requests_that_would_overflow_a_shared_kv_pool_run_one_after_another():
    world = world_of({"a": small(slots=4), "wants the room": large()})
    first, second, short = world.play([ask(0, "a", 5000), ask(0, "a", 5000), ask(0, "a")])
    assert not errors([first, second, short])
    assert short.admitted_at < first.ended_at <= second.admitted_at


def test_a_model_that_fails_to_load_backs_off_and_others_are_served():
    failure = Failure(cause=Cause.BAD_FILE, message="the file is truncated")
    world = world_of(
        {"bad": small(), "good": small()}, traits={"bad": Traits(load_failure=failure)}
    )
    *refused, served = world.play([*(ask(at, "bad") for at in range(120)), ask(120, "good")])
    assert {(r.error, "truncated" in r.message) for r in refused} == {("load_failed", True)}
    assert served.error is None
    starts = [start.start_s for start in spans(world, "starting", "bad")]
    assert 4 <= len(starts) <= 8 and starts[-1] - starts[-2] > 8 * (starts[1] - starts[0]) / 2


def test_crashes_far_apart_bring_no_pause_to_a_model_that_is_often_parked():
    models = {name: model("smollm2-135m:Q8_0", context=2048) for name in "ab"}
    world = world_of(models, [node(gpus=[], ram="8GiB")], ram_limit_bytes=400 * MiB)
    for start in range(0, 200, 20):
        requests = world.play([ask(start + at, "ab"[at % 2], 10, 5) for at in range(19)])
        assert max(map(ttft, requests)) < 1
        host, process = process_of(world, "a")
        host.kill(process)


def test_a_load_that_runs_out_of_memory_is_planned_again_with_a_higher_estimate():
    models = {"a": model("qwen3-14b:Q8_0"), "b": small()}
    nodes = [node(gpus=["22.5GiB"])]
    world = world_of(models, nodes, traits={"a": Traits(memory_factor=1.13)})
    assert not errors(world.play([ask(0, "b"), ask(10, "a")]))
    assert world.invariants.seen[Cause.OUT_OF_MEMORY] == 1
    assert phases(world) == [("a", "ready")]


def test_a_model_that_never_goes_idle_still_gives_way_before_the_waiter_times_out():
    world = world_of(
        {"hot": vllm(slots=64, context=32768), "rare": vllm()}, policy={"parking": False}
    )
    trace = [*workloads.skewed(["hot"], 900, 3.0), ask(100, "rare")]
    assert not errors(world.play(trace))


def test_small_models_do_not_starve_a_large_one():
    models = {"big": large(), **{f"s{i}": small() for i in range(5)}}
    world = world_of(models)
    trace = workloads.skewed(list(models)[1:], 300, 1.5, skew=0, lengths=workloads.Lengths(50, 60))
    requests = world.play([*trace, ask(30, "big")])
    assert not errors(requests)


def test_a_model_that_fits_one_gpu_is_not_split_while_models_alternate():
    models = {"a": vllm(), "b": vllm(), "c": vllm(), "little": model("llama-3.2-3b"), "d": vllm()}
    world = world_of(models, [node(gpus=["27GiB"] * 3, ram="256GiB")])
    world.play([ask(0, "a"), ask(0, "b"), ask(0, "c"), ask(1, "d"), ask(1, "little")])
    assert all(len(span.gpus) == 1 for span in world.timeline())


def test_an_endless_stream_is_cut_at_the_drain_deadline():
    world = world_of({"a": large(), "b": large()}, policy={"drain_timeout": 20})
    stream, request = world.play([ask(0, "a", 10, 8000), ask(30, "b")])
    assert (stream.error, request.error) == ("drain_timeout", None)


def test_a_victim_serves_on_when_its_beneficiary_is_no_longer_wanted():
    world = world_of({"a": large(), "b": large()})
    stream, _ = send(world, ask(0, "a", 10, 8000)), send(world, ask(30, "b"))
    while ("a", "draining to stop") not in phases(world):
        world.clock.advance()
    world.gateway.leave(*world.gateway.waiting)
    world.run_until(world.clock.now + 5)
    assert phases(world) == [("a", "ready")] and not stream.error


def test_an_evicted_vllm_is_parked_and_returns_by_a_wake():
    world = world_of({"a": vllm(), "b": vllm()})
    first, _, again, _, later = world.play([ask(100 * at, "ab"[at % 2]) for at in range(5)])
    assert ttft(later) < 4 < ttft(again) < 12, "only a first sleep has to pin RAM"
    assert ttft(first) > 30
    assert phases(world) == [("a", "ready"), ("b", "parked")]


def test_a_wake_does_not_sit_out_a_neighbours_start():
    models = {"a": vllm(), "b": vllm(), "c": vllm(), "new": vllm()}
    world = world_of(models, [node(gpus=["42GiB"], ram="128GiB")])
    world.play([ask(0, "a"), ask(100, "b"), ask(200, "c")])
    [parked] = [name for name, phase in phases(world) if phase == "parked"]
    _, woken = world.play([ask(300, "new"), ask(310, parked)])
    assert woken.first_token_at < spans(world, "starting", "new")[0].end_s


def test_an_evicted_model_in_demand_is_loaded_ahead_into_idle_room():
    world = world_of({"hot": large(), "visitor": large(idle_timeout=5)})
    world.play([*(ask(at, "hot") for at in range(30)), ask(60, "visitor")])
    [request] = world.play([ask(120, "hot")])
    assert not request.cold


def test_a_new_catalogue_touches_only_the_models_that_changed():
    world = world_of({"same": small(), "changed": small(), "removed": small()})
    world.play([ask(0, "same"), ask(0, "changed"), ask(0, "removed")])
    same = process_of(world, "same")[1]
    apply(world, {"same": small(priority=3), "changed": small(context=4096)})
    assert not errors(world.play([ask(world.clock.now, "changed")]))
    assert phases(world) == [("changed", "ready"), ("same", "ready")]
    assert process_of(world, "same")[1] is same
    assert process_of(world, "changed")[1].placement.launch.context == 4096


def test_measurements_replace_estimates_and_survive_a_restart(tmp_path):
    traits = {"a": Traits(memory_factor=0.8, start_s=11.0)}
    world = world_of({"a": small()}, traits=traits)
    world.play([ask(0, "a")])
    estimated = process_of(world, "a")[1].placement
    asyncio.run(save_measurements(world.controller.measurements, tmp_path / "measurements.json"))

    later = world_of({"a": small()}, traits=traits)
    later.controller.measurements = load_measurements(tmp_path / "measurements.json")
    later.play([ask(0, "a")])
    measured = process_of(later, "a")[1].placement
    assert measured.start_s == pytest.approx(11.0) != estimated.start_s
    assert measured.parts[0].claims[GPU] == pytest.approx(0.8 * estimated.parts[0].claims[GPU])


@pytest.mark.parametrize("content", [b"", b'{"version": 1, "launches": [[1]]}', b'{"version": 9}'])
def test_a_measurements_file_that_cannot_be_read_is_set_aside(tmp_path, content):
    path = tmp_path / "measurements.json"
    path.write_bytes(content)
    world = world_of({"a": small()})
    world.controller.measurements = load_measurements(path)
    assert not errors(world.play([ask(0, "a")]))
    assert [aside.read_bytes() for aside in tmp_path.iterdir()] == [content] and not path.exists()


def test_nothing_is_placed_on_a_gpu_whose_memory_is_unknown():
    world = world_of({"a": small()}, [node(gpus=[{"memory": "24GiB", "unknown": True}])])
    [request] = world.play([ask(0, "a")])
    assert request.error == "does_not_fit" and phases(world) == []


def test_a_full_queue_refuses_at_once():
    world = world_of({"a": small(slots=1)}, policy={"max_queue": 5})
    requests = world.play([ask(0, "a")] * 8)
    assert errors(requests) == ["queue_full"] * 3


def test_a_model_that_fits_one_gpu_displaces_another_rather_than_take_the_gaps_of_three():
    models = {name: model("qwen3-14b:Q8_0") for name in "abcd"}
    world = world_of(models, [node(gpus=["24GiB"] * 3)])
    world.play([*(ask(at, "abc"[at % 3]) for at in range(90)), ask(100, "d")])
    world.run_until(300)
    assert all(len(span.gpus) == 1 for span in world.timeline())
