"""Seeded runs under every kind of fault. The invariants are checked after each event."""

from collections import Counter
from functools import partial
from random import Random

import pytest

from fit.units import MiB
from placement.node.memory import NodeMemory
from placement.protocol.failures import Cause
from placement.protocol.reports import Phase
from placement.simulator import Faults, workloads
from tests.support.hypothetical import (
    ask,
    errors,
    large,
    model,
    node,
    phases,
    small,
    vllm,
    world_of,
)

POLICY = {"queue_timeout": 90, "stall_timeout": 16, "drain_timeout": 40, "load_timeout": 120}
BAD_NETWORK = {"delay_s": 0.05, "loss": 0.05, "duplicates": 0.1}
CRASHES = {
    "engine_crashes_per_hour": 40,
    "engine_hangs_per_hour": 15,
    "node_crashes_per_hour": 12,
    "controller_crashes_per_hour": 30,
}


def mixed_gpus(**changes):
    models = {
        "v1": vllm(),
        "v2": model("llama-3.2-3b", idle_timeout=30),
        "s1": small(replicas={"max": 2}, slots=1),
        "s2": small(priority=1),
        "pin": model("llama-3.2-1b:Q8_0", pinned=True),
        "band": large(context={"min": 4096, "max": 32768}),
        "moe": model("qwen3-30b-a3b:Q8_0", offload="eager"),
    }
    nodes = [node("a", ["24GiB", "24GiB"]), node("b", [{"memory": "24GiB", "foreign": "2GiB"}])]
    return world_of(models, nodes, policy=POLICY, **changes), 0.25, workloads.CHAT


def split_across_nodes(**changes):
    models = {"huge": model("llama-3.3-70b:Q4_K_M", offload="never"), "s": small(), "l": large()}
    models["wide"] = model("qwen3-14b", offload="never")
    nodes = [node(name) for name in "abc"]
    return world_of(models, nodes, policy=POLICY, **changes), 0.15, workloads.CHAT


def crowded_cpu(**changes):
    models = {f"m{i}": model("smollm2-135m:Q8_0", context=2048, slots=1) for i in range(6)}
    nodes = [node(gpus=[], ram="8GiB", cores=2)]
    world = world_of(models, nodes, policy=POLICY, ram_limit_bytes=700 * MiB, **changes)
    return world, 2.0, workloads.SHORT


def rotating_models(**changes):
    """Models of several sizes and ranks, too many even to stay parked, on two capped nodes."""
    tiny = partial(model, "smollm2-135m:Q8_0", context=2048, slots=2)
    models = {f"m{i}": tiny() for i in range(7)}
    models |= {
        "first": tiny(priority=1),
        "pin": tiny(pinned=True),
        "f16": model("smollm2-135m:F16", context=2048),
    }
    nodes = [node(name, gpus=[], ram="8GiB", cores=2) for name in "ab"]
    world = world_of(models, nodes, policy=POLICY, ram_limit_bytes=700 * MiB, **changes)
    return world, 6.0, workloads.Lengths(60, 30)


def unified(**changes):
    models = {"a": model("qwen3-32b"), "b": model("gemma-3-27b"), "c": large(), "d": vllm()}
    nodes = [{"name": "spark", "ram": "120GiB", "unified": True}]
    return world_of(models, nodes, policy=POLICY, **changes), 0.05, workloads.SHORT


CLUSTERS = [mixed_gpus, split_across_nodes, crowded_cpu, rotating_models, unified]


def play(cluster, seed, faults, requests=50):
    world, per_s, lengths = cluster(seed=seed, faults=faults)
    names = list(world.env.catalogue.models)
    Random(seed).shuffle(names)
    generate = (workloads.skewed, workloads.agent_bursts, workloads.hot_and_scan)[seed % 3]
    ended = world.play(generate(names, requests, per_s, lengths=lengths, seed=seed))
    assert all(request.ended_at is not None for request in ended)
    return world, ended


def settles(world):
    """After the faults, nothing is left half done and the scheduler agrees with the nodes."""
    for host in world.nodes.values():
        for process in host.processes.values():
            if process.batch.frozen:
                host.kill(process)
    for _ in range(40):
        world.run_until(world.clock.now + 10)
        scheduler = world.controller.scheduler
        if scheduler and all(host.machine for host in world.nodes.values()):
            state = scheduler.cluster
            known = [i for ledger in state.nodes.values() for i in ledger.instances.values()]
            known = sorted((i.placement.model, str(i.phase)) for i in known)
            settled = {phase for _, phase in known} <= {Phase.READY, Phase.PARKED}
            if settled and known == phases(world) and not state.waiting:
                return not any(host.traffic.attempts for host in world.nodes.values())
    return False


def storm(cluster, seed):
    faults = Faults(
        **BAD_NETWORK if seed % 2 else {},
        **CRASHES,
        memory_error=0.15 * (seed % 4 > 1),
        attributes_gpu_memory=seed % 5 != 0,
    )
    world, _ = play(cluster, seed, faults)
    assert settles(world)
    return world.invariants.seen


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("attributes", [True, False])
def test_without_faults_no_request_meets_an_error_of_ours(cluster, attributes):
    world, requests = play(cluster, 3, Faults(attributes_gpu_memory=attributes))
    assert set(errors(requests)) <= {"queue_timeout"}
    assert len(errors(requests)) < len(requests) / 5
    assert settles(world)


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_bad_network_and_a_crashing_controller_break_no_stream(cluster):
    world, requests = play(cluster, 6, Faults(**BAD_NETWORK, controller_crashes_per_hour=60))
    assert set(errors(requests)) <= {"queue_timeout"}
    assert not world.invariants.seen["Abort"]
    assert settles(world)


def test_every_invariant_holds_under_all_faults_together():
    seen = sum((storm(cluster, seed) for cluster in CLUSTERS for seed in range(5)), Counter())
    reached = ("Wake", "ParkEngine", "Halt", "Proceed", "Redirect", "ForgetNode", "engine_failed")
    assert all(seen[name] for name in (*reached, "engine_stalled", Cause.CRASHED))


@pytest.mark.optin
@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("seed", range(5, 200))
def test_many_more_storms(cluster, seed):
    assert storm(cluster, seed)["Start"]


def test_the_controller_may_restart_at_any_step():
    trace = [ask(0, "a"), ask(1, "b"), ask(2, "a"), ask(9, "c"), ask(9.1, "b")]
    quick = {name: model("smollm2-135m:Q8_0", context=2048) for name in "abc"}

    def run(crash_after):
        nodes = [node(gpus=[], ram="8GiB")]
        world = world_of(quick, nodes, ram_limit_bytes=400 * MiB)
        controller, steps = world.controller, [0]
        step = controller.step

        def counted(event):
            step(event)
            steps[0] += 1
            if steps[0] == crash_after:
                controller.crash()
                world.clock.after(0.3, controller.start)

        controller.step = counted
        assert not errors(world.play(trace))
        assert max(Counter(name for name, _ in phases(world)).values()) == 1
        return steps[0]

    for crash_after in range(1, run(None)):
        run(crash_after)


def test_the_checks_notice_a_node_that_ignores_memory(monkeypatch):
    monkeypatch.setattr(NodeMemory, "shortfall", lambda self, need: None)
    world = world_of({"a": large(), "b": large()})
    with pytest.raises(AssertionError, match="a start does not fit"):
        world.play([ask(0, "a"), ask(20, "b")])


def test_a_seed_fixes_the_whole_run():
    def run():
        world, requests = play(mixed_gpus, 1, Faults(**BAD_NETWORK, **CRASHES), requests=20)
        return [(r.first_token_at, r.error) for r in requests], world.timeline()

    assert run() == run()
