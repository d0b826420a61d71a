"""`roost size` and `roost.size`: the answer is the one that simulating everything would give."""

import json
import subprocess
import sys
from html import escape

import pytest
import yaml

import roost
from fit.launch import Engine
from fit.snapshot import GpuSpeed, Speeds
from placement.simulator import workloads, write_trace
from placement.sizing import traffic
from roost.cli import main
from tests.support.cluster import Cluster
from tests.support.clusters import cluster, node, only

NAMES = ["llama-3.1-8b", "qwen3-14b", "gemma-3-12b"]
CONFIG = {"models": {n: {"source": f"named:{n}:Q8_0", "context": 4096} for n in NAMES}}
"""Their weights take 34 GiB in all at Q8_0, and 20 at Q4_K_M."""
TRACE = workloads.skewed(NAMES, 120, 0.03, skew=0.3)
PRICE = {"node": 0.25, "ram_gib": 1 / 256}
MACHINES = [
    {"gpu": "RTX 4090", "gpus": [1, 2], "ram": ["16GiB", "64GiB"], "price": PRICE | {"gpu": 1}},
    {"gpu": "RTX 5090", "ram": "64GiB", "price": PRICE | {"gpu": 1.5}},
]


def size(machines=MACHINES, trace=TRACE, config=CONFIG, **options):
    return roost.size(config, machines, trace, **{"repeats": 2, "workers": 2} | options)


@pytest.fixture(scope="module")
def answer():
    return size(target="1s", weights=["listed", "q4_k_m"])


def test_fewer_bits_let_a_cheaper_machine_hold_every_model(answer):
    table = answer.to_frame()
    assert len(table) == 10 and table["price"].is_monotonic_increasing
    assert (answer.winner["weights"], answer.winner["gpus"]) == ("Q4_K_M", 1)
    assert answer.winner["price"] == table.loc[table["verdict"] == "meets", "price"].min()
    assert table.loc["2 x RTX 4090, 64 GiB", ["price", "verdict"]].tolist() == [2.5, "likely meets"]
    assert table.loc["1 x RTX 5090, 64 GiB", "verdict"] == "misses"
    assert answer.winner["least_s"] < answer.winner["most_s"] <= 1 and answer.winner["runs"] == 2


def test_its_figures_are_those_of_a_plain_simulation(answer):
    box = {"name": "a", "ram": "64GiB", "gpus": ["RTX 4090"]}
    requests = roost.simulate(CONFIG, {"nodes": [box]}, TRACE).to_frame()
    judged = sorted(requests.loc[requests["time_s"] >= 600, "ttft_s"])
    p95_s = judged[-1 - len(judged) // 20]
    assert answer.to_frame().loc["1 x RTX 4090, 64 GiB", "latency_s"] == pytest.approx(p95_s)
    assert answer.models()["requests"].sum() == len(judged)


def test_host_ram_decides_and_is_named_as_the_limit():
    """With 16 GiB a model returns from the disk, and with 64 from the page cache."""
    short = size([MACHINES[0] | {"gpus": 1, "ram": "16GiB"}], target=0.5)
    assert not short and short.json["limit"] == "GPU memory"
    changes = short.json["changes"]
    assert changes["four times the RAM"] < 0.8 * changes["as it is"]
    assert short.json["slowest"]["loading"] > 0.9
    between_s = (changes["four times the RAM"] + changes["as it is"]) / 2
    assert size(target=between_s, repeats=1).winner["label"] == "1 x RTX 4090, 64 GiB"


def test_long_prompts_are_limited_by_the_gpus_speed():
    config = {"models": {"m": {"source": "named:llama-3.1-8b:Q4_K_M", "context": 16384}}}
    cards = [{"gpu": g, "ram": "32GiB", "price": p} for g, p in (("T4", 1), ("RTX 4090", 2))]
    found = size(cards, None, config, rate="20/h", requests=40, tokens=(3000, 20), target="2s")
    assert found.winner["gpu"] == "RTX 4090" and found.json["limit"] == "GPU speed"
    assert found.json["trace"]["per_hour"] == pytest.approx(20, rel=0.4)
    slower = size(cards, None, config, rate="20/h", requests=40, target="2s", whole_answer=True)
    assert not slower and slower.json["slowest"]["writing"] > 0.8


def test_a_machine_with_no_room_for_a_rare_model_does_not_win():
    huge = {"source": "named:llama-3.3-70b:Q4_K_M", "offload": "never", "context": 4096}
    trace = [(at * 60, "huge" if at == 90 else NAMES[0], 100, 10) for at in range(100)]
    trace.append((6000, NAMES[1], 50_000, 10))  # Too long for any machine, so only a miss.
    cards = [{"gpu": g, "ram": "64GiB", "price": p} for g, p in (("L4", 1), ("H100", 5))]
    found = size(
        cards, trace, {"models": CONFIG["models"] | {"huge": huge}}, target="5s", percentile=80
    )
    assert list(found.to_frame()["verdict"]) == ["no room for huge", "meets"]


def test_the_shortcuts_for_long_traffic_find_the_thorough_winner(monkeypatch):
    monkeypatch.setattr(traffic, "SAMPLE_REQUESTS", 54)
    one, three = (size(target="1s", percentile=80, workers=count) for count in (1, 3))
    thorough = size(target="1s", percentile=80, thorough=True)
    assert one.json == three.json and one.winner == thorough.winner
    assert set(thorough.to_frame()["runs"]) == {2} and 0 in set(one.to_frame()["runs"])


def test_a_variation_of_a_trace_keeps_its_span_and_its_conversations_apart():
    rows = workloads.conversations(NAMES, 2400, 0.1)
    other = traffic.resampled(rows, 1)
    assert other != rows and other == traffic.resampled(rows, 1)
    assert len(other) == pytest.approx(len(rows), rel=0.15)
    assert other[-1].time_s == pytest.approx(rows[-1].time_s, rel=0.05)
    assert [row.time_s for row in other] == sorted(row.time_s for row in other)
    assert len({(row.conversation, row.input_tokens) for row in other}) == len(other)


def test_speeds_that_were_measured_on_a_card_replace_the_model_for_that_card():
    slow = GpuSpeed(
        name="NVIDIA GeForce RTX 5090", prefill_bytes_s=1e11, decode_bytes_s=1e11, excess_bytes=0
    )
    real = cluster(node([32], engines=only(Engine.LLAMA_CPP, speeds=Speeds(gpus=(slow,)))))
    cards = [{"gpu": g, "ram": "64GiB", "price": p} for g, p in (("RTX 5090", 1), ("L40S", 2))]
    assert size(cards, target="20s", repeats=1, measured=real).winner["gpu"] == "L40S"
    alone = size(cards[:1], target="20s", repeats=1, measured=real)
    assert not alone and alone.json["limit"] == "GPU speed"


def test_names_stay_text_in_jupyter_and_in_the_plot():
    name = "<img src=x> $\\nope$"
    found = size([MACHINES[1] | {"name": name}], target="1m", repeats=1)
    assert escape(name) in found._repr_html_() and "<img" not in found._repr_html_()
    ax = found.plot()
    ax.figure.canvas.draw()
    assert tuple(ax.lines[0].get_xydata()[0]) == (2, found.winner["latency_s"])


def test_the_command_prints_draws_and_says_by_its_status_whether_any_met(tmp_path, capsys):
    (tmp_path / "m.yaml").write_text(yaml.safe_dump(CONFIG))
    (tmp_path / "small.yaml").write_text(yaml.safe_dump(CONFIG).replace("Q8_0", "Q4_0"))
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"machines": MACHINES[1:]}))
    write_trace(tmp_path / "t.csv", TRACE)
    command = ["size", f"--config={tmp_path}/m.yaml", f"--machines={tmp_path}/c.yaml"]
    command += [f"--trace={tmp_path}/t.csv", "--target=1s", "--repeats=1", "--workers=1"]
    assert main([*command, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["winner"] is None
    assert main([*command, f"--weights={tmp_path}/small.yaml", f"--plot={tmp_path}/p.svg"]) == 0
    out = capsys.readouterr().out
    assert "120 requests over" in out and "small.yaml, at 2:" in out.splitlines()[-1]
    assert "<svg" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "soon"}, "target: 'soon' is not a duration"),
        ({"rate": "5/h"}, "either a trace or a rate"),
        ({"trace": None, "rate": "400"}, "like 400/h"),
        ({"percentile": 0.95}, "percentile: 0.95 is out of range"),
        ({"weights": ["Q9"]}, "no weight type is named 'Q9'"),
        ({"config": {"models": {"m": {"source": "a.gguf"}}}, "weights": ["Q8_0"]}, "second cat"),
        ({"machines": [{"gpu": "L4", "ram": "64GiB"}]}, "price"),
        ({"machines": [{"gpu": "L4", "price": 1}]}, r"machines\[0\]: has no `ram`"),
        ({"machines": [{"gpu": "24GiB", "ram": "64GiB", "price": 1}]}, "only a size"),
        ({"machines": [{"gpu": "B900", "ram": "64GiB", "price": 1}]}, "not a GPU that Roost"),
        ({"machines": [MACHINES[0] | {"price": 1}]}, "must grow with `gpus`"),
        ({"machines": [MACHINES[0] | {"nodes": list(range(1, 200))}]}, "796 candidates"),
    ],
)
def test_bad_input_is_refused_with_its_fix(options, message):
    with pytest.raises(roost.RoostError, match=message):
        size(**{"target": "5s"} | options)


def test_a_script_with_no_main_guard_can_call_it(tmp_path):
    call = f"roost.size({CONFIG}, {MACHINES[1:]}, rate='9/h', requests=10, target=99, repeats=1)"
    (tmp_path / "plain.py").write_text(f"import roost\nprint({call}.winner['price'])")
    done = subprocess.run([sys.executable, tmp_path / "plain.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("2.0\n", "")


@pytest.mark.optin
def test_a_ray_cluster_gives_the_same_answer(tmp_path):
    options = {"rate": "60/h", "requests": 50, "target": 1, "repeats": 2}
    call = f"roost.size({CONFIG}, {MACHINES}, ray_address=sys.argv[1], **{options})"
    script = f"import json, sys, roost; print(json.dumps({call}.json))"
    with Cluster(tmp_path) as ray:
        done = subprocess.run(
            [sys.executable, "-c", script, ray.address], env=ray.env, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == size(trace=None, **options).json
