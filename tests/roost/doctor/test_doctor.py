"""What `roost doctor` reports about drivers, engines and models."""

import platform
import subprocess
import sys
from dataclasses import replace

import pytest

from fit.launch import Engine
from fit.units import GiB
from placement.config.catalogue import EngineSettings
from placement.probes import Prober
from roost.cli import main
from roost.doctor import examination
from roost.doctor.engines import checks_of, start_notices
from serve_apps.engines import checks as installers
from tests.support.fake_vllm import FakeVllm
from tests.support.standins import write_standin

FIX = "roost doctor --fix"


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_a_cpu_machine_is_healthy_with_the_wheel_and_is_offered_a_build(doctor, nvml):
    nvml.set(cards=[])
    report = doctor()
    found = report["llama.cpp"]
    assert report["ok"] and report["ran"] == []
    assert (found["level"], found["command"], found["automatic"]) == ("warning", FIX, True)
    (notice,) = start_notices({})
    assert FIX in notice and "for this CPU" in notice


def test_the_whole_command_names_a_cpu_only_wheel_on_a_gpu_machine(nvml):
    ran = subprocess.run([sys.executable, "-m", "roost", "doctor"], capture_output=True, text=True)
    assert ran.returncode == 1
    for text in ("RTX 4090, 24.00 GiB", "CPU-only build", FIX):
        assert text in ran.stdout


@pytest.mark.parametrize("engine", Engine)
def test_each_engine_has_its_checks(engine):
    checks = checks_of(engine)
    assert checks.INSTALL and engine == checks.SUBJECT


def test_an_environment_without_pip_is_fixed_with_uv(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(script(tmp_path / "uv", "").parent))
    python = tmp_path / "python"
    assert installers.install(python, "x") == ("uv", "pip", "install", "--python", str(python), "x")
    script(tmp_path / "pip", "")
    assert installers.install(python, "x") == (str(python), "-m", "pip", "install", "x")


def test_serve_says_when_the_engine_cannot_use_the_gpu(tmp_path):
    def notices(body):
        binary = script(tmp_path / "server", body)
        return list(start_notices({Engine.LLAMA_CPP: EngineSettings(binary=binary)}))

    (wheel,) = start_notices({})
    assert "RTX 4090" in wheel and FIX in wheel and "binary" not in wheel
    assert "Without `engines.llama.cpp.binary`" in notices("echo Available devices:")[0]
    assert "does not run" in notices("kill -SEGV $$")[0]
    assert notices("echo ggml_cuda_init: failed to initialize CUDA") == []


def test_a_broken_driver_is_named_and_nothing_is_installed_on_a_guess(doctor, nvml):
    nvml.set(error="LibRmVersionMismatch")
    report = doctor("--fix")
    assert (report["driver"]["command"], report["ran"]) == ("sudo reboot", [])


@pytest.mark.parametrize(
    ("body", "level", "message"),
    [
        ("echo ggml_cuda_init: found 1 CUDA devices; echo CUDA0: RTX", "ok", "for CUDA"),
        ("echo Available devices:", "error", "CPU-only build"),
        ("echo ggml_cuda_init: failed to initialize CUDA", "error", "finds no GPU"),
        ("echo libllama.so: undefined symbol: ggml_x; exit 127", "error", "undefined symbol"),
        ("kill -SEGV $$", "error", "Segmentation fault"),
        ("kill -ILL $$", "error", "instructions that this CPU lacks"),
    ],
)
def test_a_named_llama_server_is_tried(doctor, tmp_path, body, level, message):
    found = doctor(engines={"llama.cpp": {"binary": script(tmp_path / "server", body)}})[
        "llama.cpp"
    ]
    assert (found["level"], found["automatic"]) == (level, False)
    assert message in found["message"]


def test_a_binary_that_is_missing_or_fails_its_checksum_is_not_run(doctor, tmp_path):
    binary = script(tmp_path / "server", f"touch {tmp_path}/ran")
    report = doctor(
        engines={"llama.cpp": {"binary": binary, "sha256": "a" * 64}, "vllm": {"binary": "nope"}}
    )
    assert report["llama.cpp"]["command"].startswith("sha256sum")
    assert "does not exist" in report["vllm"]["message"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("machine", "torch", "cuda", "message"),
    [
        ("x86_64", "2.14.0+cpu", None, "CPU-only"),
        ("aarch64", "2.14.0", None, "CPU-only"),
        ("x86_64", "2.15.1+cu130", "13.0", "built for torch 2.14.0, not for 2.15.1"),
        ("x86_64", None, None, "missing"),
    ],
)
def test_the_wrong_torch_under_vllm(doctor, tmp_path, monkeypatch, machine, torch, cuda, message):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    vllm = FakeVllm(tmp_path / "vllm", torch=torch, cuda=cuda)
    found = doctor(engines={"vllm": {"binary": vllm.binary}})["vllm"]
    assert found["level"] == "error" and message in found["message"]
    assert str(vllm.python) in found["command"] and found["command"].endswith("torch==2.14.0")
    assert ("download.pytorch.org" in found["command"]) == (machine == "aarch64")


def test_vllm_with_an_old_driver_or_an_undefined_symbol(doctor, tmp_path, nvml):
    vllm = FakeVllm(tmp_path / "vllm")
    assert doctor(engines={"vllm": {"binary": vllm.binary}})["vllm"]["level"] == "ok"
    (vllm.site / "torch/__init__.py").write_text("raise ImportError('x.so: undefined symbol: y')")
    assert "undefined symbol" in doctor()["vllm"]["message"]
    nvml.set(cuda=12080)
    assert "needs a driver for CUDA 13.0" in doctor()["vllm"]["message"]


def test_each_model_gets_its_own_finding(doctor, tmp_path, nvml, monkeypatch):
    nvml.set(cards=[])
    tiny = write_standin("tiny", tmp_path / "tiny.gguf", fill=True)
    (tmp_path / "junk.gguf").write_text("<html>")
    models = {
        "good": {"source": tiny},
        "junk": {"source": "junk.gguf"},
        "args": {"source": tiny, "args": {"ngl": 1}},
        "lonely": {"source": "hf://org/repo", "engine": "vllm"},
        "remote": {"source": "hf://org/repo"},
    }
    report = doctor(models=models)
    assert [report[name]["level"] for name in models] == ["ok", "error", "error", "error", "ok"]
    assert "models.args.args.ngl is refused" in report["args"]["message"]
    assert report["lonely"]["command"] == "roost doctor --fix"

    sample = Prober().sample({})
    small = replace(sample, ram=replace(sample.ram, total_bytes=GiB, free_bytes=GiB))
    monkeypatch.setattr(examination.Prober, "sample", lambda *_: small)
    report = doctor()
    assert (report["machine"]["level"], report["good"]["level"]) == ("warning", "warning")


def test_a_home_that_cannot_be_written_and_a_missing_file(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(script(tmp_path / "file", "") / "home"))
    assert doctor()["disk"]["level"] == "error"
    assert main(["doctor", "--config", "absent.yaml"]) == 2
