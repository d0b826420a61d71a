"""Situations in which other schedulers went wrong, played on the real state machines."""

from itertools import pairwise

from fit.units import GiB
from placement.simulator import Faults, Traits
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


def test_the_larger_instance_serves_both_clients():
    world = world_of({"a": large(context={"min": 8192, "max": 20480})}, [node(gpus=["25GiB"])])
    host = world.nodes["a"]
    host.take("GPU-a-0", 3 * GiB)
    world.play([ask(0, "a", 6000)])
    assert process_of(world, "a")[1].placement.launch.context < 19000
    host.take("GPU-a-0", -3 * GiB)
    start = world.clock.now
    trace = [ask(start + 5 * at, "a", (19000, 6000)[at % 2], 5) for at in range(12)]
    assert not errors(world.play(trace))
    assert len(spans(world, "starting")) == 2
    assert process_of(world, "a")[1].placement.launch.context == 20480


def test_three_models_at_once_where_one_fits_get_time_slices():
    world = world_of({name: large(slots=16) for name in "abc"})
    trace = [ask(at * 0.25, "abc"[at % 3], 50, 40) for at in range(480)]
    requests = world.play(trace)
    assert not errors(requests)
    assert len(spans(world, "starting")) < len(trace) / 12
    slices = spans(world, "ready")[:-3]
    start_s = process_of(world, phases(world)[0][0])[1].placement.start_s
    assert min(each.end_s - each.start_s for each in slices) > start_s / 2
    assert max(map(ttft, requests)) < world.env.catalogue.policy.queue_timeout / 2 + 3 * start_s


def test_a_model_serves_those_who_waited_before_it_gives_way():
    world = world_of({"a": large(slots=1), "b": large()})
    *for_a, for_b = world.play([ask(0, "a", 100, 300), ask(0.5, "a"), ask(1, "a"), ask(2, "b")])
    assert not errors([*for_a, for_b])
    assert max(request.ended_at for request in for_a) <= spans(world, "starting", "b")[0].start_s
    assert len(spans(world, "starting")) == 2


def test_a_request_for_a_victim_waits_and_the_eviction_completes():
    world = world_of({"a": large(), "b": large()})
    stream, for_b = send(world, ask(0, "a", 100, 2000)), send(world, ask(20, "b"))
    while world.invariants.seen["Start"] < 2:
        world.clock.advance()
    # The order is on its way and the gateway has not heard, so this goes by a stale route.
    [late] = world.play([ask(world.clock.now, "a")])
    assert not errors([stream, for_b, late])
    assert late.misses == 1
    assert stream.ended_at < for_b.first_token_at < late.first_token_at


def test_three_cold_requests_with_room_for_one_are_all_served():
    world = world_of({name: large() for name in "abc"})
    assert not errors(world.play([ask(0, name) for name in "abc"]))
    assert len(spans(world, "starting")) == 3


def test_a_costly_context_spares_its_model():
    models = {name: model("mistral-nemo-12b:Q4_K_M", context=16384) for name in "abc"}
    world = world_of(models, traits={"a": Traits(prefill_token_s=0.16)})
    world.play([ask(0, "a", 15000, 5), ask(2500, "b"), ask(2600, "c")])
    assert phases(world) == [("a", "ready"), ("c", "ready")]


def test_a_long_prefill_is_not_a_hang():
    world = world_of({"a": small()}, traits={"a": Traits(prefill_token_s=0.015)})
    [request] = world.play([ask(0, "a", 7000)])
    assert request.error is None and ttft(request) > 105


def test_a_model_that_grows_has_its_claim_raised_and_is_recycled_when_idle():
    world = world_of({"reranker": model("llama-3.2-1b:Q8_0"), "other": small()})
    stream = send(world, ask(0, "reranker", 100, 8000))
    world.run_until(5)
    host, process = process_of(world, "reranker")
    host.hold(process, {**process.held, "GPU-a-0": 10 * GiB})
    world.run_until(7)
    assert host.machine.instances[process.instance].claims["GPU-a-0"] == 10 * GiB
    world.run_until(120)
    assert stream.ended_at and not stream.error
    assert phases(world) == []
    assert spans(world, "ready")[0].end_s > stream.ended_at


def test_one_start_at_a_time_on_a_gpu():
    world = world_of({name: vllm() for name in "abc"}, [node(gpus=["80GiB", "80GiB"])])
    assert not errors(world.play([ask(0, name) for name in "abc"]))
    starts = spans(world, "starting")
    assert {start.gpus for start in starts[:2]} == {(0,), (1,)}
    for gpu in (0, 1):
        on_it = [start for start in starts if start.gpus == (gpu,)]
        assert all(one.end_s <= later.start_s for one, later in pairwise(on_it))


def test_a_sleep_that_frees_too_little_ends_in_a_stop():
    for attributes in (True, False):
        world = world_of(
            {"a": vllm(), "b": vllm()},
            traits={"a": Traits(parked_bytes=16 * GiB)},
            faults=Faults(attributes_gpu_memory=attributes),
        )
        assert not errors(world.play([ask(0, "a"), ask(60, "b")]))
        assert spans(world, "parking", "a") and phases(world) == [("b", "ready")]
        assert any("freed too little" in decision.message for decision in world.env.decisions)


def test_room_is_not_reused_until_the_memory_is_back():
    world = world_of({"a": large(), "b": large()})
    world.nodes["a"].release_s = 3.0
    assert not errors(world.play([ask(0, "a"), ask(60, "b")]))
    [gone], [start] = spans(world, "ready", "a"), spans(world, "starting", "b")
    assert 3.0 <= start.start_s - gone.end_s < 3.1


def test_a_load_that_misses_the_gpu_fails_and_names_the_cause():
    world = world_of({"a": small()}, traits={"a": Traits(memory_factor=0.02)})
    [request] = world.play([ask(0, "a")])
    assert request.error == "load_failed"
    assert "GPU-a-0" in request.message and "roost doctor" in request.message


def test_a_hung_engine_is_noticed_by_its_progress_and_replaced():
    world = world_of({"a": small()})
    stream = send(world, ask(0, "a", 100, 4000))
    world.run_until(5)
    process_of(world, "a")[1].batch.frozen = True
    [unanswered] = world.play([ask(6, "a")])
    assert stream.error == "engine_stalled" and stream.ended_at <= 5 + 60
    assert unanswered.error is None and unanswered.retries == 1
