"""`roost selftest` on real engines, with its stand-ins made small."""

import getpass
import json
import os
import socket
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from fit.engines import DESCRIPTIONS
from fit.launch import Engine, Usage
from fit.units import GiB, MiB
from placement.config.catalogue import EngineSettings
from placement.errors import RoostError
from placement.hardware.standins import SHAPES
from roost.cli import main
from serve_apps.engines.registry import discover
from serve_apps.selftest import cpu, gpu
from serve_apps.selftest.run import tune
from tests.support.dry_gpu.llama import dry_server
from tests.support.fake_nvml import FakeNvml, card

LLAMA = Engine.LLAMA_CPP


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "home"))
    (too_long_for_a_socket := tmp_path / ("t" * 100)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(too_long_for_a_socket))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(cpu, "STANDIN", replace(SHAPES["tiny"], layers=2))
    monkeypatch.setattr(cpu, "ROUNDS", 1)
    return tmp_path / "home"


@pytest.fixture
def few_trials(monkeypatch):
    monkeypatch.setattr(cpu, "WEIGHT_TYPES", ("Q4_0",))
    monkeypatch.setattr(cpu, "BATCHES", (256,))


def roost(capsys, *arguments):
    status = main([*arguments, "--json"])
    return status, json.loads(capsys.readouterr().out)


def name_binary(path, **models):
    config = {"models": models, "engines": {"llama.cpp": {"binary": str(path)}}}
    Path("models.yaml").write_text(yaml.safe_dump(config))


def test_it_checks_memory_and_stores_speeds_that_plans_follow(home, capsys):
    status, report = roost(capsys, "selftest")
    assert (status, report["ok"], len(report["trials"])) == (0, True, 8)
    for trial in report["trials"]:
        (ram,) = trial["memory"]
        assert 16 * MiB < ram["measured_bytes"] <= ram["estimate_bytes"]
    assert set(report["swap_s"]) == {"cpu"}
    assert not (home / "selftest").exists()
    text = json.dumps(report)
    assert "/" not in text
    assert not {socket.gethostname(), getpass.getuser()} & set(text.split('"'))

    (file,) = (home / "speeds").iterdir()
    stored = json.loads(file.read_text())
    assert stored == {"version": 1, "speeds": report["speeds"]}
    estimate = ("estimate", "named:smollm2-135m:Q4_0", "--gpu-layers", "0")
    for fastest in [(False, 512), (True, 256)]:
        for row in stored["speeds"]["cpu"]:
            gain = (1 + (row["repack"] == fastest[0])) * (1 + (row["ubatch"] == fastest[1]))
            row.update(prefill_bytes_s=1e10 * gain, decode_bytes_s=1e10)
        file.write_text(json.dumps(stored))
        launch = roost(capsys, *estimate)[1]["launch"]
        assert (launch["repack"], launch["ubatch"]) == fastest


def test_a_record_belongs_to_its_build_and_cores_and_a_bad_one_is_ignored(home, few_trials):
    assert "xllamacpp" in tune({})
    assert discover({})[LLAMA].speeds
    assert discover({LLAMA: EngineSettings(binary=sys.executable)})[LLAMA].speeds is None
    if len(cores := os.sched_getaffinity(0)) > 1:
        os.sched_setaffinity(0, [min(cores)])
        try:
            assert discover({})[LLAMA].speeds is None
        finally:
            os.sched_setaffinity(0, cores)
    (file,) = (home / "speeds").iterdir()
    later, zero = (json.loads(file.read_text()) for _ in range(2))
    later["version"], zero["speeds"]["cpu"][0]["decode_bytes_s"] = 2, 0
    for content in (json.dumps(later), json.dumps(zero), "{"):
        file.write_text(content)
        assert discover({})[LLAMA].speeds is None


def test_an_estimate_that_is_too_low_fails_it(few_trials, monkeypatch, capsys):
    real = DESCRIPTIONS[LLAMA].footprint
    monkeypatch.setattr(
        DESCRIPTIONS[LLAMA],
        "footprint",
        lambda *launch: replace(real(*launch), host=Usage(overhead=-200 * MiB)),
    )
    assert main(["selftest"]) == 1
    assert "more of RAM than would be planned" in capsys.readouterr().out


def test_an_engine_that_dies_is_reported_without_its_words(home, tmp_path, few_trials, capsys):
    binary = tmp_path / "llama-server"
    binary.write_text('#!/bin/sh\necho "cannot open $0"\nexit 1\n')
    binary.chmod(0o755)
    name_binary(binary)
    status, report = roost(capsys, "selftest")
    assert (status, report["ok"], report["speeds"]) == (1, False, None)
    assert all("did not load" in trial["failure"] for trial in report["trials"])
    assert "/" not in json.dumps(report)
    with pytest.raises(RoostError, match="did not load"):
        tune({LLAMA: EngineSettings(binary=binary)})
    assert not (home / "speeds").exists()


@pytest.mark.slow
@pytest.mark.parametrize("processes", ["listed", "empty"])
def test_a_gpus_larger_context_is_found_and_added_to_plans(
    processes, few_trials, tmp_path, monkeypatch, capsys
):
    if (binary := dry_server()) is None:
        pytest.skip("needs `python -m tests.support.dry_gpu`")
    cards = [card(8 * GiB), card(8 * GiB, foreign=GiB), card(GiB // 2, name="A small card")]
    nvml = FakeNvml(tmp_path / "nvml", cards, context=700 * MiB, processes=processes)
    nvml.install(monkeypatch)
    monkeypatch.setattr(gpu, "PLAIN", gpu.Case("tiny", 4, {}))
    monkeypatch.setattr(gpu, "OTHERS", [gpu.Case("tiny", 4, {"gpu_layers": (2, 3)}, cards=2)])
    name_binary(binary, chat={"source": "named:llama-3.2-1b:Q4_K_M", "context": 4096})

    def planned_bytes():
        status, plan = roost(capsys, "plan", "chat")
        assert status == 0, json.dumps(plan)
        return plan["devices"][0]["bytes"]

    monkeypatch.setattr("roost.cli.commands.plan._from_the_cluster", lambda _: None)
    before = planned_bytes()
    status, report = roost(capsys, "selftest")
    assert (status, set(report["swap_s"])) == (0, {"cpu", "gpu"})
    whole, small, split = report["trials"][:3]
    assert (whole["skipped"], small["skipped"]) == ("", "too little memory is free")
    assert [memory["pool"] for memory in split["memory"]] == ["GPU 0", "GPU 1", "RAM"]
    (speed,) = report["speeds"]["gpus"]
    assert speed["excess_bytes"] == pytest.approx(400 * MiB, abs=50 * MiB)
    assert planned_bytes() == before + speed["excess_bytes"]
    assert not any(uuid in json.dumps(report) for uuid in nvml.uuids)
