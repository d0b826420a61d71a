import json
import platform
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from fit.launch import Engine
from fit.snapshot import Abilities
from fit.units import GiB
from placement.probes import Prober
from roost.cli import main
from serve_apps.doctor import examination, installers
from serve_apps.doctor.gpu_build import NoGpuBuild, gpu_build_warning, gpu_index
from tests.support.fake_nvml import FakeNvml, card
from tests.support.fake_vllm import FakeVllm
from tests.support.standins import write_standin

INDEX = "https://xorbitsai.github.io/xllamacpp/whl/"
GB10 = {"name": "NVIDIA GB10", "capability": (12, 1), "memory_error": "NotSupported"}


@pytest.fixture(autouse=True)
def nvml(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROOST_HOME", str(tmp_path_factory.getbasetemp() / "doctor-home"))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))
    return FakeNvml(tmp_path / "nvml", [card()]).install(monkeypatch)


@pytest.fixture
def doctor(capsys, tmp_path):
    """Runs it with this catalogue, and gives each subject's last finding."""

    def run(*options, **catalogue):
        if catalogue:
            catalogue.setdefault("models", {"m": {"source": "hf://org/repo"}})
            (tmp_path / "models.yaml").write_text(json.dumps(catalogue, default=str))
        status = main(["doctor", "--json", *options])
        report = json.loads(capsys.readouterr().out)
        assert status == (not report["ok"])
        assert all(each["command"] for each in report["findings"] if each["level"] != "ok")
        return {each["subject"]: each for each in report["findings"]} | report

    return run


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_a_cpu_machine_is_healthy_and_fix_does_nothing(doctor, nvml):
    nvml.set(cards=[])
    report = doctor("--fix")
    assert report["ok"] and report["ran"] == []
    assert "for the CPU" in report["llama.cpp"]["message"]


def test_the_whole_command_names_a_cpu_only_wheel_on_a_gpu_machine(nvml):
    ran = subprocess.run([sys.executable, "-m", "roost", "doctor"], capture_output=True, text=True)
    assert ran.returncode == 1
    for text in ("RTX 4090, 24.00 GiB", "CPU-only build", f"{INDEX}cu132", "roost doctor --fix"):
        assert text in ran.stdout


@pytest.mark.parametrize("status", [0, 1])
def test_fix_runs_the_printed_command_and_believes_only_a_second_look(doctor, monkeypatch, status):
    printed, calls, run = doctor()["llama.cpp"]["command"], [], subprocess.run

    def no_installer(command, **options):
        if "install" not in command:
            return run(command, **options)
        calls.append(list(command))
        return subprocess.CompletedProcess(command, status)

    monkeypatch.setattr(subprocess, "run", no_installer)
    report = doctor("--fix")
    assert calls == [shlex.split(printed)]
    assert report["ran"] == [{"command": printed, "status": status}]
    assert not report["ok"]
    *_, index, force, alone, wheel = calls[0]
    assert (index, force, alone) == (f"{INDEX}cu132", "--force-reinstall", "--no-deps")
    assert wheel.startswith("xllamacpp")


def test_an_environment_without_pip_is_mended_with_uv(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(script(tmp_path / "uv", "").parent))
    python = tmp_path / "python"
    assert installers.install(python, "x") == ("uv", "pip", "install", "--python", str(python), "x")
    script(tmp_path / "pip", "")
    assert installers.install(python, "x") == (str(python), "-m", "pip", "install", "x")


@pytest.mark.parametrize(
    ("machine", "gpu", "cuda", "answer"),
    [
        ("x86_64", {}, 13020, "cu132"),
        ("x86_64", {}, 13000, "cu132"),
        ("x86_64", {}, 12080, "cu128"),
        ("x86_64", {"capability": (9, 0)}, 13000, "cu128"),
        ("x86_64", {"capability": (9, 0)}, 13020, "cu132"),
        ("x86_64", {"capability": (6, 1)}, 13020, "cu128"),
        ("aarch64", GB10, 13000, "cu132"),
        ("x86_64", {}, 12040, "need a driver for CUDA 12.8"),
        ("aarch64", {"name": "Orin (nvgpu)", "capability": (8, 7)}, 12080, "Jetson"),
        ("ppc64le", {}, 13020, "ppc64le"),
    ],
)
def test_the_build_suits_the_card_and_the_driver(nvml, monkeypatch, machine, gpu, cuda, answer):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    nvml.set(cards=[card(**gpu)], cuda=cuda)
    if answer.startswith("cu"):
        assert gpu_index(Prober().sample({})) == INDEX + answer
    else:
        with pytest.raises(NoGpuBuild, match=answer):
            gpu_index(Prober().sample({}))


def test_serve_warns_only_of_a_cpu_only_build_beside_a_gpu():
    sample = Prober().sample({})

    def warning(sample, **abilities):
        return gpu_build_warning(sample, {Engine.LLAMA_CPP: Abilities(**abilities)})

    assert "roost doctor --fix" in warning(sample, build="xllamacpp 1")
    assert "--fix" not in warning(sample, build="llama-server 1")
    assert warning(sample, gpu=True) is None
    assert warning(replace(sample, gpus=())) is None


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
    assert "pip install vllm" in report["lonely"]["command"]

    sample = Prober().sample({})
    small = replace(sample, ram=replace(sample.ram, total_bytes=GiB, free_bytes=GiB))
    monkeypatch.setattr(examination.Prober, "sample", lambda *_: small)
    report = doctor()
    assert (report["machine"]["level"], report["good"]["level"]) == ("warning", "warning")


def test_a_home_that_cannot_be_written_and_a_missing_file(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(script(tmp_path / "file", "") / "home"))
    assert doctor()["disk"]["level"] == "error"
    assert main(["doctor", "--config", "absent.yaml"]) == 2
