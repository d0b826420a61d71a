"""`roost plan` and the hardware file, as a user meets them."""

import json
import socket
import subprocess
import sys

import pytest

from fit.units import GiB
from roost.cli import main
from tests.support.clusters import CONFIGS
from tests.support.standins import write_standin

MODELS = """
models:
  chat: {source: 8b, context: 8192, aliases: [gpt-4o-mini]}
  code: {source: 8b, context: {min: 8192, max: 32768}}
  pin: {source: 8b, context: 8192, pinned: true}
  small: {source: 3b, context: 4096, engine: llama.cpp}
  moe: {source: 30b-moe, context: 8192, engine: llama.cpp}
  huge: {source: 70b}
"""
TWO_CARDS = """
nodes:
  - name: a
    ram: 64GiB
    gpus: [24GiB, {memory: 24GiB, foreign: 4GiB}]
    running:
      - {model: chat, gpus: [0], busy: false, idle: 30s, requests_per_minute: 2}
      - {model: small, gpus: [1], requests_per_minute: 60}
"""


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Runs the command on a hardware file's text. Returns the exit code and what it printed."""
    for size, config in CONFIGS.items():
        (tmp_path / size).mkdir()
        (tmp_path / size / "config.json").write_text(json.dumps(config))
    (tmp_path / "models.yaml").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "home"))

    def run(name, hardware, *, text=False):
        (tmp_path / "hw.yaml").write_text(hardware)
        code = main(["plan", name, "--hardware", "hw.yaml", *([] if text else ["--json"])])
        printed = capsys.readouterr()
        return code, printed.err if code == 2 else printed.out if text else json.loads(printed.out)

    return run


def gpus(answer):
    return [(d["node"], d["gpu"]) for d in answer["devices"] if d["gpu"] is not None]


def test_a_plan_gives_its_devices_victims_and_memory_before_and_after(plan):
    code, answer = plan("code", TWO_CARDS)
    assert (code, answer["outcome"], gpus(answer)) == (0, "plan", [("a", 0)])
    assert (answer["context"], answer["offloaded"], answer["cpu_moe"]) == (32768, False, 0)
    assert answer["victims"] == answer["parked"] == ["chat"]
    assert answer["devices"][-1]["gpu"] is None

    first, second, _ram = answer["memory"]
    assert [(s["model"], s["parked"]) for s in first["before"]] == [("chat", False)]
    assert [(s["model"], s["parked"]) for s in first["after"]] == [("chat", True), ("code", False)]
    assert (second["other_programs"], second["usable"]) == (4 * GiB, 19.5 * GiB)
    assert second["before"] == second["after"]


def test_the_text_shows_bars_the_cost_and_why_the_runner_up_lost(plan):
    code, text = plan("code", TWO_CARDS, text=True)
    assert code == 0
    assert "before [AAAA" in text
    assert "after  [aaa####" in text
    assert "of expected waiting" in text
    assert "moving small" in text
    assert "more for the victims' reloads" in text


def test_a_refusal_exits_3_with_need_against_room_and_the_nearest_setting(plan):
    hardware = "nodes: [{name: a, ram: 64GiB, gpus: [24GiB], running: [{model: pin, gpus: [0]}]}]"
    code, answer = plan("chat", hardware)
    assert (code, answer["outcome"], answer["kind"]) == (3, "refusal", "blocked")
    assert (answer["blockers"], answer["need"] > answer["room"]) == (["pin"], True)

    code, text = plan("chat", "nodes: [{name: s, ram: 23GiB, unified: true}]", text=True)
    assert code == 3
    assert "can never fit" in text
    assert "against   22.00 GiB" in text


def test_a_model_that_is_running_needs_no_plan(plan):
    code, answer = plan("GPT-4o-mini", TWO_CARDS)
    assert (code, answer["running"], answer["victims"], gpus(answer)) == (0, True, [], [("a", 0)])


def test_a_parked_model_is_woken(plan):
    hardware = """nodes: [{name: a, ram: 64GiB, gpus: [24GiB], running: [
        {model: code, gpus: [0], context: 8192}, {model: chat, gpus: [0], parked: true}]}]"""
    _, answer = plan("chat", hardware)
    assert (answer["wakes"], answer["victims"]) == (True, ["code"])


def test_a_running_model_is_spread_over_every_gpu_named_for_it(plan):
    hardware = """nodes: [{name: a, ram: 64GiB, gpus: [{name: L4, count: 3}],
        running: [{model: small, gpus: [0, 2]}]}]"""
    assert gpus(plan("small", hardware)[1]) == [("a", 0), ("a", 2)]


def test_running_models_may_use_the_headroom(plan):
    need = plan("small", "nodes: [{name: a, ram: 64GiB, gpus: [24GiB]}]")[1]["devices"][0]["bytes"]
    hardware = f"nodes: [{{name: a, ram: 64GiB, gpus: [{need}], running: [{{model: small}}]}}]"
    assert not plan("small", hardware)[1]["offloaded"]


def test_experts_go_to_ram(plan):
    _, answer = plan("moe", "nodes: [{name: a, ram: 128GiB, gpus: [rtx4090]}]")
    assert (answer["offloaded"], 0 < answer["cpu_moe"] < 48) == (True, True)


def test_hypothetical_hardware_counts_as_a_trusted_network(plan):
    _, answer = plan("huge", "nodes: [{name: n, count: 3, ram: 64GiB, gpus: [NVIDIA H100]}]")
    assert gpus(answer) == [("n-1", 0), ("n-2", 0)]


def test_a_gb10_is_one_pool(plan):
    _, answer = plan("chat", "nodes: [{name: spark, gpus: [GB10]}]")
    assert (len(answer["devices"]), gpus(answer)) == (1, [("spark", 0)])
    assert [pool["total"] for pool in answer["memory"]] == [120 * GiB]


def test_a_node_has_only_the_engines_that_it_lists(plan):
    node = "nodes: [{name: a, ram: 64GiB, gpus: [24GiB], engines: [%s]}]"
    assert plan("chat", node % "llama.cpp")[1]["engine"] == "llama.cpp"
    assert plan("small", node % "vllm")[1]["obstacle"] == "no_engine"


def test_unknown_memory_is_an_unknown_refusal(plan):
    hardware = "nodes: [{name: a, ram: 64GiB, gpus: [{memory: 24GiB, unknown: true}]}]"
    assert plan("chat", hardware)[1]["kind"] == "unknown"


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("gpus: [24GiB]", ["nodes[0]", "ram: 64GiB"]),
        ("ram: 64G", ["ram", "64GiB"]),
        ("ram: 64", ["ram", "64GiB"]),
        ("ram: 64GiB, gpus: [24]", ["gpus", "24GiB"]),
        ("ram: 64GiB, gpu: [24GiB]", ["gpu", "gpus"]),
        ("ram: 64GiB, gpus: [RTX 2080]", ["RTX 2080", "memory", "RTX 4090"]),
        ("ram: 64GiB, gpus: [{name: X1, memory: 8GiB}]", ["X1", "bandwidth", "compute"]),
        ("ram: 64GiB, gpus: [{memory: 8GiB, bandwidth: 1TB/s}]", ["compute"]),
        ("ram: 64GiB, gpus: [{name: L4, bandwidth: 300}]", ["bandwidth", "864GB/s"]),
        ("ram: 64GiB, gpus: [{name: L4, compute: 121}]", ["compute", "TFLOPS"]),
        ("ram: 64GiB, gpus: [RTX 4060 Ti 8GB]", ["memory: 8GiB"]),
        ("ram: 64GiB, gpus: [{memory: 8GiB, foreign: 9GiB}]", ["foreign", "lower it"]),
        ("ram: 64GiB, unified: true, gpus: [L4, L4]", ["gpus", "one GPU"]),
        ("ram: 64GiB, gpus: [L4], running: [{model: chat, gpus: [1]}]", ["running[0].gpus"]),
        ("ram: 64GiB, running: [{model: chta}]", ["running[0].model", "chat"]),
        ("ram: 8GiB, running: [{model: huge}]", ["running[0].model", "needs"]),
        ("ram: 8GiB, engines: [ollama]", ["engines", "llama.cpp"]),
        ("ram: 8GiB}, {name: a, ram: 8GiB", ["nodes[1].name", "rename"]),
    ],
)
def test_a_bad_hardware_file_exits_2_naming_the_file_the_key_and_the_fix(plan, node, words):
    code, message = plan("chat", f"nodes: [{{name: a, {node}}}]")
    assert code == 2
    assert all(word in message for word in ["hw.yaml", *words]), message


def test_an_unknown_name_exits_2_with_the_nearest(plan):
    code, message = plan("chatt", TWO_CARDS)
    assert (code, "chat" in message.split(":")[-1]) == (2, True)


def test_with_no_roost_running_it_plans_on_this_machine(tmp_path, monkeypatch):
    write_standin("tiny", tmp_path / "tiny.gguf")
    (tmp_path / "models.yaml").write_text("models: {tiny: {source: tiny.gguf, device: cpu}}")
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ROOST_URL", f"http://127.0.0.1:{nobody_listens.getsockname()[1]}")
        monkeypatch.setenv("ROOST_HOME", str(tmp_path / "home"))
        command = [sys.executable, "-m", "roost", "plan", "tiny", "--json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    answer = json.loads(done.stdout)
    assert (answer["planned_on"], answer["context"]) == ("this machine", 8192)
    assert [device["node"] for device in answer["devices"]] == [socket.gethostname()]
