"""`roost doctor --fix` installs vLLM, with the real pip and an index that holds a tiny stand-in."""

import shutil
import zipfile

import pytest

from fit.launch import Engine
from serve_apps.engines.llama_cpp import checks as llama_checks
from serve_apps.engines.registry import discover
from serve_apps.engines.vllm import installing
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_nvml import card
from tests.support.fake_vllm import FakeVllm

WHEELS = {
    "pip-99": {},
    "timm-1": {},
    "flashinfer_python-0.7": {},
    "vllm-0.36.0": {
        "vllm/__init__.py": (
            "import pathlib, sys\n"
            "def main():\n"
            "    assert sys.argv[1:] == ['download-kernels']\n"
            "    for name in ('flashinfer_cubin', 'flashinfer_jit_cache'):\n"
            "        info = pathlib.Path(__file__).parents[1] / f'{name}-0.7.dist-info'\n"
            "        info.mkdir()\n"
            "        (info / 'METADATA').write_text(f'Name: {name}\\nVersion: 0.7+cu130\\n')\n"
        ),
        "torch/__init__.py": "class cuda:\n    init = staticmethod(lambda: None)\n",
        "torch/version.py": "__version__ = '2.14.0'\ncuda = '13.0'\n",
        "vllm-0.36.0.dist-info/entry_points.txt": "[console_scripts]\nvllm = vllm:main\n",
    },
}


def write_wheel(index, release):
    name, version = release.split("-")
    needs = "Requires-Dist: flashinfer-python\n" * (name == "vllm")
    info = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    files = WHEELS[release] | {f"{release}.dist-info/{key}": text for key, text in info.items()}
    with zipfile.ZipFile(index / f"{release}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.fixture(autouse=True)
def index(nvml, tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "a home"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(installing, "DISK_BYTES", 0)
    monkeypatch.setattr(llama_checks, "check", lambda *_: iter(()))
    return tmp_path


def test_a_failed_install_is_not_used_and_the_next_brings_the_kernels_too(doctor, index, nvml):
    nvml.set(cards=[card(capability=(9, 0))])
    report = doctor("--fix", models={"chat": {"source": "hf://org/repo", "engine": "vllm"}})
    assert not report["ok"] and "No matching distribution" in report["said"]
    assert Engine.VLLM not in discover({})
    for release in WHEELS:
        write_wheel(index, release)
    report = doctor("--fix")
    assert report["ok"] and report["vllm"]["level"] == "ok" and len(report["ran"]) == 2
    assert discover({})[Engine.VLLM].build == "vllm 0.36.0"


def test_it_is_offered_only_for_models_that_it_would_run(doctor, tmp_path, nvml):
    models = {
        "hub": {"source": "hf://org/repo"},
        "folder": {"source": write_checkpoint(tmp_path / "model")},
        "quantised": {"source": "hf://org/repo:Q4_K_M"},
        "named": {"source": "hf://org/Repo-GGUF"},
        "slow": {"source": "hf://org/repo", "device": "cpu"},
    }
    found = doctor(models=models)["vllm"]
    assert found["automatic"] and "the engine for hub, folder." in found["message"]
    nvml.set(cards=[])
    assert not doctor()["vllm"]["automatic"]


def test_what_triton_compiles_with_is_checked(doctor, tmp_path, monkeypatch):
    vllm = FakeVllm(tmp_path / "vllm")
    elsewhere = "import sysconfig; sysconfig.get_path = lambda *_: '/nonexistent'\n"
    (vllm.site / "headers.pth").write_text(elsewhere)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    found = doctor(engines={"vllm": {"binary": vllm.binary}})["vllm"]
    assert found["level"] == "error" and "a C compiler and Python.h" in found["message"]
    assert found["command"].endswith("gcc python3-dev")
