"""`import roost`, without a running cluster."""

import json
import subprocess
import sys
import time
from html import escape
from unittest.mock import Mock

import matplotlib
import pandas as pd
import pytest

import roost
from placement.config.catalogue import Catalogue
from placement.simulator import Arrival
from roost.api.live import Status, replay
from roost.cli import main
from tests.serve_apps.observability.cases import HOSTILE, busy_status
from tests.support.standins import write_standin

matplotlib.use("agg")

SMALL = {"source": "named:llama-3.1-8b:Q4_K_M", "context": 8192}
LARGE = {"source": "named:qwen3-32b:Q4_K_M", "context": 8192, "offload": "never"}
CONFIG = {"models": {HOSTILE: SMALL, "large": LARGE}}
PINNED = {"models": {HOSTILE: SMALL | {"pinned": True}, "large": LARGE}}
NODE = {"name": HOSTILE, "ram": "64GiB", "gpus": ["RTX 4090"], "running": [{"model": HOSTILE}]}
HARDWARE = {"nodes": [NODE]}
TRACE = pd.DataFrame(
    {"time_s": [30.0, 0.0], "model": [HOSTILE, "large"], "input_tokens": 100, "output_tokens": 20}
)


def printed(capsys, *arguments):
    main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_importing_it_imports_nothing_else_and_every_name_resolves_without_ray():
    script = (
        "import sys, roost; assert 'placement' not in sys.modules\n"
        "from roost import *; assert not {'ray', 'pandas', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_it_answers_as_the_commands_do(tmp_path, capsys):
    config, hardware, trace = (tmp_path / name for name in ("m.yaml", "h.yaml", "t.csv"))
    config.write_text(json.dumps(CONFIG))
    hardware.write_text(json.dumps(HARDWARE))
    TRACE.to_csv(trace, index=False)
    files = ("--config", config, "--hardware", hardware)

    estimate = roost.estimate(SMALL["source"], context=4096, flash_attn=False, ubatch=None)
    expected = printed(capsys, "estimate", SMALL["source"], "--context=4096", "--flash-attn=off")
    assert estimate.to_frame().loc["gpu"].to_dict() == expected["gpu"]
    plan = roost.plan("large", CONFIG, HARDWARE)
    assert plan.json.items() <= printed(capsys, "plan", "large", *files).items()
    simulated = printed(capsys, "simulate", *files, "--trace", trace)
    assert roost.simulate(CONFIG, HARDWARE, TRACE).json == simulated
    assert roost.simulate(config, hardware, roost.read_trace(trace)).json == simulated


def test_a_plan_is_true_and_a_refusal_false():
    plan, refusal = (roost.plan("large", config, HARDWARE) for config in (CONFIG, PINNED))
    assert (bool(plan), plan.victims, plan.context) == (True, [HOSTILE], 8192)
    assert (
        plan.to_frame().loc[0, "gpu_bytes"] == roost.estimate(**LARGE | {"offload": None}).gpu_bytes
    )
    assert (bool(refusal), refusal.kind, refusal.blockers) == (False, "blocked", [HOSTILE])
    assert refusal.to_frame().eval("need_bytes > room_bytes").all()


def test_an_offload_is_predicted_to_be_slower():
    config = {"models": {"m": LARGE | {"offload": "auto"}}}
    nodes = ({"name": "a", "ram": "64GiB", "gpus": [size]} for size in ("24GiB", "12GiB"))
    whole, part = (roost.plan("m", config, {"nodes": [node]}) for node in nodes)
    assert (whole.offloaded, part.offloaded) == (False, True)
    assert part.decode_tokens_per_s < whole.decode_tokens_per_s / 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: roost.plan("large", CONFIG, HARDWARE),
        lambda: roost.plan(HOSTILE, CONFIG, HARDWARE),
        lambda: roost.plan("large", PINNED, HARDWARE),
        lambda: roost.simulate(PINNED, HARDWARE, TRACE),
        lambda: Status(busy_status()),
    ],
    ids=["plan", "running", "refusal", "simulation", "status"],
)
def test_names_stay_text_in_jupyter(make):
    shown = make()
    assert escape(HOSTILE) in shown._repr_html_()
    assert "<img" not in shown._repr_html_()
    assert len(shown.to_frame()) > 0


def test_a_simulation_converts_to_tables_and_draws_names_as_text():
    run = roost.simulate(CONFIG, HARDWARE, TRACE)
    requests = run.to_frame()
    assert list(requests["model"]) == ["large", HOSTILE]
    table = roost.compare({("RTX 4090", 1): run})
    assert table.loc[("RTX 4090", 1), "mean_s"] == pytest.approx(requests["ttft_s"].mean())
    assert (run.timeline()["state"] == "starting").sum() == table["loads"].item() == 2
    ax = run.plot_timeline()
    ax.figure.canvas.draw()
    lanes = [label.get_text() for label in ax.get_yticklabels()]
    assert lanes == [f"{HOSTILE} · GPU 0", "large · GPU 0"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: roost.estimate(SMALL["source"], contxt=1), "--contxt"),
        (lambda: roost.estimate(SMALL["source"], context=-1), "--context"),
        (lambda: roost.plan("larg", CONFIG, HARDWARE), "did you mean large"),
        (lambda: roost.plan("large", CONFIG, {"nodes": [{"name": "a"}]}), "has no `ram`"),
        (lambda: roost.simulate(CONFIG, HARDWARE, TRACE[["time_s"]]), "no column input_tokens"),
        (lambda: roost.simulate(CONFIG, HARDWARE, TRACE.assign(time_s=[0, None])), "row 1: time_s"),
        (lambda: roost.simulate(CONFIG, HARDWARE, TRACE.iloc[:0]), "holds no requests"),
        (lambda: roost.simulate(CONFIG, HARDWARE, [(0, "large")]), "row 0"),
        (lambda: roost.simulate(CONFIG, HARDWARE, [(0, "large", "many", 1)]), "row 0"),
        (lambda: roost.plan("m", {"models": {"m": SMALL | {"slot": 1}}}, HARDWARE), "mean 'slots'"),
        (lambda: roost.plan("large", CONFIG, {"nodes": [NODE] * 2}), "nodes.1.name: another"),
        (lambda: roost.start({"models": {"m": {}}}), "models.m.source"),
        (lambda: roost.start(CONFIG, ram="lots"), "--ram"),
    ],
)
def test_bad_input_raises_an_error_that_names_it(call, message):
    with pytest.raises(roost.RoostError, match=message):
        call()


def test_start_hands_a_pinned_profile_over_unchanged():
    fields = {"month": {"enum": ["08", "09"]}, "day": {"type": "integer"}}
    schema = {"type": "object", "properties": fields}
    profile = {"model": "large", "json_schema": schema, "max_tokens": 9, "max_input_chars": 9}
    config = CONFIG | {"profiles": {"date": profile}}
    profile["digest"] = Catalogue.model_validate(config).digests["date"]
    # `--ram` is read just after the file, so no Ray is needed to see that the file passed.
    with pytest.raises(roost.RoostError, match="--ram: 'lots'"):
        roost.start(config, ram="lots")


def test_a_source_may_be_a_path(tmp_path):
    config = {"models": {"m": {"source": write_standin("tiny", tmp_path / "tiny.gguf")}}}
    assert roost.plan("m", config, {"nodes": [NODE | {"running": []}]})


def test_a_named_shape_is_quantised_if_the_model_says_so():
    configs = ({"source": "named:qwen3-8b", "quantize": "q8_0"}, {"source": "named:qwen3-8b:Q8_0"})
    hardware = {"nodes": [NODE | {"running": []}]}
    asked, named = (roost.plan("m", {"models": {"m": config}}, hardware) for config in configs)
    assert asked.json == named.json


def test_a_replay_of_a_late_part_of_a_trace_begins_at_once(monkeypatch):
    naps, client = [], Mock()
    monkeypatch.setattr(time, "sleep", naps.append)
    replay(client, [Arrival(3600.0, "m", 1, 1), Arrival(3660.0, "m", 1, 1)])
    assert (naps[0], client.complete.call_count) == (0, 2)
    assert 0 < naps[1] <= 60


def test_traits_come_from_warm_streams_that_ran_alone():
    def row(time_s, tokens, slowdown=1, **flags):
        first_s = slowdown * (0.05 + 0.002 * tokens)
        counts = {"time_s": time_s, "model": "m", "input_tokens": tokens, "output_tokens": 11}
        times = {"first_byte_s": first_s, "total_s": first_s + slowdown * 10 * 0.03}
        return counts | times | {"cold": False, "streamed": True, "estimated": False} | flags

    alone = [row(0, 10), row(10, 100), row(20, 400)]
    disturbed = [row(30, 50, 9, cold=True), row(40, 50, 9, streamed=False)]
    overlapping = [row(50, 50, 9), row(50.1, 50, 2), row(52, 50, 2)]
    snapshot = roost.Snapshot((), {"models": {"m": {}}}, 0.0)
    traits = roost.measured_traits(pd.DataFrame(alone + disturbed + overlapping), snapshot)["m"]
    speeds = (traits.request_s, traits.prefill_token_s, traits.decode_token_s)
    assert speeds == pytest.approx((0.05, 0.002, 0.03))
