"""`simulate` and `roost simulate` as users call them: the world's physics, and the baselines."""

import json
import math

import pytest
import yaml

from fit.engines import DESCRIPTIONS
from fit.launch import Engine
from fit.units import GiB
from placement.errors import InputError
from placement.hardware.named_models import NAMED_MODELS, named_shapes
from placement.simulator import POLICIES, Traits, simulate, workloads, write_trace
from roost.cli import main
from tests.support.hypothetical import ask, large, model, node, small, vllm

CARD = {"nodes": [node()]}
STEADY = Traits(start_s=10, prefill_token_s=0.01, decode_token_s=0.1, batch_token_s=0.02)


def run(models, trace, hardware=CARD, **options):
    return simulate({"models": models}, hardware, trace, **options)


def started(result):
    return [span.model for span in result.timeline if span.state == "starting"]


def test_times_follow_from_the_start_the_prefill_and_the_batch():
    trace = [ask(0, "a", 100, 11), ask(50, "a", 100, 11), ask(50, "a", 100, 11)]
    cold, first, second = run({"a": small()}, trace, traits={"a": STEADY}).requests
    assert (cold.ttft_s, cold.total_s) == pytest.approx((11, 12), abs=0.02)
    assert (first.ttft_s, second.ttft_s) == pytest.approx((1, 2), abs=0.01)
    assert first.total_s == second.total_s == pytest.approx(2 + 10 * 0.12, abs=0.01)
    assert cold.cold and not first.cold


def test_engines_that_are_busy_on_one_device_share_its_time():
    trace = [ask(at, name, 100, 11) for at in (0, 50) for name in "ab"]
    traits = {"a": STEADY, "b": STEADY}
    shared = run({"a": small(), "b": small()}, trace, traits=traits).requests[2:]
    assert [request.total_s for request in shared] == pytest.approx([4, 4], abs=0.01)


def test_a_conversations_prefix_is_not_read_twice():
    trace = [ask(0, "a", 1000, 10, "c"), ask(50, "a", 1110, 10, "c"), ask(99, "a", 1110, 10, "d")]
    _, again, other = run({"a": small()}, trace, traits={"a": STEADY}).requests
    assert (again.ttft_s, other.ttft_s) == pytest.approx((1, 11.1), abs=0.01)


def test_bandwidth_sets_the_pace_and_an_offload_slows_it():
    def decoding_s(gpu):
        [request] = run(
            {"a": large()}, [ask(0, "a", 1, 200)], {"nodes": [node(gpus=[gpu])]}
        ).requests
        return request.total_s - request.ttft_s

    assert decoding_s("H100") < decoding_s("RTX 4090") / 2
    assert decoding_s({"name": "RTX 4090", "memory": "12GiB"}) > 4 * decoding_s("RTX 4090")


def test_the_stated_assumptions_are_the_ones_that_hold():
    result = run({"a": vllm(), "b": vllm()}, [ask(0, "a"), ask(100, "b"), ask(200, "a")])
    weights = named_shapes("llama-3.1-8b")[Engine.VLLM].weight_bytes / GiB
    took = {span.state: span.end_s - span.start_s for span in result.timeline}
    assert took["starting"] == pytest.approx(30 + weights / 2)
    assert took["waking"] == pytest.approx(0.3 + weights / 12)
    assert took["parking"] == pytest.approx(took["waking"] + weights / 2)
    assert "30 s plus its weights at 2 GiB/s" in result.assumptions[0]
    assert (result.loads, result.wakes) == (2, 1)


def test_models_that_the_hardware_file_says_are_running_are_there_at_time_zero():
    running = [{"model": "b", "parked": True}, {"model": "a"}]
    trace = [ask(0, "a"), ask(10, "b")]
    result = run({"a": vllm(), "b": vllm()}, trace, {"nodes": [node(running=running)]})
    assert (result.loads, result.wakes) == (0, 1) and result.requests[0].ttft_s < 0.1


def test_their_demand_comes_with_them():
    models = {name: model("qwen3-14b:Q4_K_M") for name in "abc"}
    for hot, cold in ("ab", "ba"):
        running = [{"model": hot, "requests_per_minute": 60}, {"model": cold}]
        result = run(models, [ask(0, "c"), ask(20, hot)], {"nodes": [node(running=running)]})
        assert started(result) == ["c"]


def test_a_year_between_requests_costs_no_year_of_ticks():
    result = run({"a": small(idle_timeout="1h")}, [ask(0, "a"), ask(3e7, "a")])
    assert result.loads == 2
    assert result.timeline[1].end_s == pytest.approx(3600, rel=0.06)


def test_a_request_that_timed_out_counts_for_as_long_as_it_waited():
    config = {"models": {"a": vllm(), "b": vllm()}, "policy": {"queue_timeout": 20}}
    result = simulate(config, CARD, [ask(0, "a"), ask(0, "b")])
    assert result.summary()["errors"] == {"queue_timeout": 1}
    assert 20 <= result.ttft["p50"] < 22


def test_rows_without_a_model_are_shared_out_by_the_seed():
    def drawn(seed):
        trace = [ask(at, "") for at in range(30)]
        return [r.model for r in run({"a": small(), "b": small()}, trace, seed=seed).requests]

    assert drawn(1) == drawn(1) != drawn(2) and set(drawn(1)) == {"a", "b"}


def test_lru_evicts_by_recency_where_roost_keeps_the_popular_model():
    models = {name: model("qwen3-14b:Q4_K_M") for name in ("hot", "once", "new")}
    trace = [*(ask(at, "hot") for at in range(40)), ask(45, "once"), ask(55, "new"), ask(70, "hot")]
    assert started(run(models, trace, policy="lru")) == ["hot", "once", "new", "hot"]
    assert started(run(models, trace)) == ["hot", "once", "new"]


def test_lru_counts_bytes_and_count_lru_only_models():
    models = {"big": large(), "x": small(), "y": small(), "z": small()}
    trace = [ask(0, "big"), *(ask(20 + 10 * at, "xyz"[at % 3]) for at in range(6))]
    assert run(models, trace, policy="lru").loads == 4
    assert run(models, trace, policy="count-lru").loads == 7


def test_lru_groups_requests_by_model_and_respects_a_pin():
    models = {"pin": model("llama-3.2-1b:Q4_K_M", pinned=True), "a": large(), "b": large()}
    result = run(models, [ask(5 + at / 100, "ab"[at % 2]) for at in range(20)], policy="lru")
    assert started(result) == ["pin", "a", "b"] and not result.failures


def test_static_serves_the_most_popular_and_the_floor_serves_all_without_a_load():
    models, trace = {"a": large(), "b": large()}, [ask(0, "a"), ask(1, "b"), ask(2, "b")]
    static, floor = (run(models, trace, policy=policy) for policy in ("static", "floor"))
    assert [request.error for request in static.requests] == ["does_not_fit", None, None]
    assert (static.loads, floor.loads, floor.failures) == (0, 0, 0) and floor.wait["max"] < 0.01


def test_under_pressure_parking_beats_the_policy_alone_which_beats_lru():
    models = {f"m{at}": vllm(slots=32) for at in range(8)}
    config = {"models": models, "policy": {"queue_timeout": "1h"}}
    hardware = {"nodes": [node(gpus=["H100"], ram="512GiB")]}
    trace = workloads.skewed(list(models), 600, 0.3, seed=11)
    roost, unparked, lru = (
        simulate(config, hardware, trace, policy=policy).wait["mean"]
        for policy in ("roost", "roost-no-parking", "lru")
    )
    assert 3 * roost < lru and roost < unparked < lru


@pytest.mark.parametrize("name", NAMED_MODELS)
def test_a_named_shape_has_the_parameters_that_its_name_says(name):
    size = next(word for word in name.split("-") if word[0].isdigit() and word[-1] in "bm")
    count = math.prod(map(float, size[:-1].split("x"))) * (1e6 if size[-1] == "m" else 1e9)
    shape = named_shapes(name)[Engine.VLLM]
    bytes_each = 0.6 if "gpt-oss" in name else 2
    assert shape.known and shape.weight_bytes / bytes_each == pytest.approx(count, rel=0.25)


@pytest.mark.parametrize(
    ("models", "name", "message"),
    [
        ({"a": small()}, "A-2", "asks for 'A-2'.*did you mean a"),
        ({"a": model("llama-3.1-8")}, "a", "models.a.source.*did you mean 'llama-3.1-8b'"),
        ({"a": model("qwen3-8b:Q9")}, "a", "no weight type is named 'Q9'"),
        ({"a": small(engine="vllm")}, "a", "models.a.engine: vllm cannot read Q4_K_M"),
        ({"a": small(slots=0)}, "a", "models.a.slots"),
    ],
)
def test_bad_input_is_named(models, name, message):
    with pytest.raises(InputError, match=message):
        run(models, [ask(0, name)])


@pytest.fixture
def command(tmp_path):
    (tmp_path / "m.yaml").write_text(yaml.safe_dump({"models": {"a": large(), "b": large()}}))
    (tmp_path / "h.yaml").write_text(yaml.safe_dump(CARD))
    write_trace(tmp_path / "t.csv", [ask(0, "a"), ask(1, "B"), ask(60, "b")])
    files = {"config": "m.yaml", "hardware": "h.yaml", "trace": "t.csv"}
    return ["simulate", *(f"--{flag}={tmp_path / name}" for flag, name in files.items())]


def test_the_command_prints_one_json_document(command, capsys):
    assert main([*command, "--json", "--seed", "3"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["requests"], summary["failures"], summary["loads"]) == (3, 0, 2)
    assert list(summary["ttft"]) == ["mean", "p50", "p95", "p99", "max"]
    assert summary["ttft"]["max"] > 2 * DESCRIPTIONS[Engine.LLAMA_CPP].gpu_start.fixed_s


def test_the_command_compares_policies_and_prints_its_assumptions(command, capsys):
    assert main([*command, "--policy", "all"]) == 0
    out = capsys.readouterr().out
    assert all(f"\n{policy} " in out for policy in POLICIES) and "A vllm start takes 30 s" in out


def test_the_command_refuses_an_unknown_policy(command, capsys):
    assert main([*command, "--policy", "lur"]) == 2
    assert "did you mean 'lru'" in capsys.readouterr().err


def test_lru_sleep_parks_in_ram_or_without_the_weights_whichever_is_better():
    models, trace = {name: vllm() for name in "abc"}, [ask(99 * n, "abc"[n % 3]) for n in range(12)]

    def outcome(ram, policy):
        result = run(models, trace, {"nodes": [node(ram=ram)]}, policy=policy)
        return result.loads, round(result.requests[-1].wait_s)

    assert outcome("128GiB", "lru-sleep") == outcome("128GiB", "lru-sleep-1") == (3, 3)
    assert outcome("20GiB", "lru-sleep") == (3, 9)
    assert outcome("20GiB", "lru-sleep-1")[0] == outcome("128GiB", "lru")[0] == 12
