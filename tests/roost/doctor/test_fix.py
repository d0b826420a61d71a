"""`roost doctor --fix` with the real pip and a toolchain that takes no time.

What it "compiles" is the wheel's real server. tests/support/dry_gpu is built with the real one.
"""

import os
import platform
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import psutil
import pytest

from fit.units import GiB
from placement.errors import RoostError
from placement.probes import Prober
from roost.doctor.engines import start_notices
from serve_apps.engines.llama_cpp import installed
from serve_apps.engines.llama_cpp.building import recipe
from serve_apps.engines.llama_cpp.building.compiling import parallel_jobs
from serve_apps.engines.llama_cpp.installed import built_server, kind_of, visible_cards
from serve_apps.selftest import run as selftest
from tests.support.fake_nvml import card
from tests.support.fake_toolchain import FakeToolchain
from tests.support.llama_server_shim import write_program, write_shim
from tests.support.running import alive, eventually

GB10 = {"name": "NVIDIA GB10", "capability": (12, 1), "memory_error": "NotSupported"}
FIX = """
import sys
from roost.cli import main
from serve_apps.selftest import run as selftest
from serve_apps.engines.llama_cpp.building import recipe
recipe.SOURCE_SHA256 = sys.argv[1]
selftest.tune = lambda settings: "Measured."
sys.exit(main(["doctor", "--fix"]))
"""


@pytest.fixture(autouse=True)
def home(nvml, tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "a home"))


@pytest.fixture
def toolchain(nvml, tmp_path, monkeypatch):
    nvml.set(cards=[])
    toolchain = FakeToolchain(tmp_path)
    write_shim(toolchain.programs)
    write_program(toolchain.programs / "ggml-rpc-server", "")
    for name, value in toolchain.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(recipe, "SOURCE_SHA256", toolchain.source_sha256)
    monkeypatch.setattr(selftest, "tune", Mock(side_effect=RoostError("Not measured.")))
    return toolchain


def start_fix():
    command = [sys.executable, "-c", FIX, recipe.SOURCE_SHA256]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def install(name, *, capabilities="[]", version=1):
    """An earlier build, with its record as version 1 of the format has it."""
    folder = installed.builds_folder() / f"{name}.programs-old"
    folder.mkdir(parents=True)
    folder.with_suffix(".json").write_text(
        f'{{"version": {version}, "folder": "{folder.name}", "recipe": "old", '
        f'"cuda_major": 13, "capabilities": {capabilities}}}'
    )
    return write_shim(folder)


def test_two_at_once_build_once_and_a_third_has_nothing_to_do(doctor, toolchain, tmp_path):
    toolchain.fault.write_text(f"until [ -e {tmp_path}/go ]; do sleep 0.05; done")
    with start_fix() as first:
        try:
            eventually(toolchain.compiles, 120)
            second = start_fix()
            assert "waiting for another" in second.stderr.readline()
            assert built_server() is None
        finally:
            (tmp_path / "go").touch()
        progress = first.communicate()[1]
    assert "2/2 files" in progress and "Measured." in progress
    assert str(built_server()) in second.communicate()[0]
    assert (first.returncode, second.returncode, len(toolchain.compiles())) == (0, 0, 1)
    assert built_server().with_name("ggml-rpc-server").is_file()
    assert not list(installed.builds_folder().glob("*.work-*"))
    report = doctor("--fix")
    assert (report["llama.cpp"]["level"], report["ran"]) == ("ok", [])
    assert list(start_notices({})) == []


def test_the_old_engine_stays_through_every_fault_and_after_the_new_one_comes(doctor, toolchain):
    old = install("cpu")
    assert "another version" in doctor()["llama.cpp"]["message"]

    def failure():
        report = doctor("--fix")
        assert not report["ok"] and report["ran"][0]["status"] == 1
        assert built_server() == old
        return report["said"]

    toolchain.fault.write_text("echo 'a.cpp:1: error: no such type'; seq 50; exit 1")
    assert "while compiling, " in (said := failure()) and "no such type" in said
    shutil.rmtree(toolchain.index)  # A retry fetches nothing.

    toolchain.fault.write_text("exec sleep 600")
    for number in (signal.SIGTERM, signal.SIGKILL):
        count = len(toolchain.compiles())
        with start_fix() as fix:
            ninja = psutil.Process(eventually(lambda n=count: toolchain.compiles()[n:], 120)[0])
            fix.send_signal(number)
        assert built_server() == old
        if number == signal.SIGTERM:
            assert not alive(ninja)
        else:
            ninja.kill()

    toolchain.fault.unlink()
    write_shim(toolchain.programs, "kill -ILL $$")
    assert "instructions that this CPU lacks" in failure()
    write_shim(toolchain.programs, 'case "$*" in *--model*) kill -ABRT $$;; esac')
    assert "On the CPU, it did not load" in failure()
    write_shim(toolchain.programs)
    write_program(toolchain.programs / "ggml-rpc-server", "kill -SEGV $$")
    assert "ggml-rpc-server" in failure()
    write_program(toolchain.programs / "ggml-rpc-server", "")

    older = old.parent.with_name("cpu.programs-older")
    older.mkdir()
    report = doctor("--fix")
    assert report["llama.cpp"]["level"] == "ok" and report["ok"]
    assert "Not measured." in report["said"] and selftest.tune.call_count == 1
    assert built_server() != old and old.exists() and not older.exists()


def test_a_source_package_with_another_hash_is_refused(doctor, toolchain, monkeypatch):
    monkeypatch.setattr(recipe, "SOURCE_SHA256", "0" * 64)
    assert "DO NOT MATCH THE HASHES" in doctor("--fix")["said"]
    assert (built_server(), toolchain.compiles()) == (None, [])


def test_with_no_compiler_nothing_is_fetched(doctor, toolchain, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    said = doctor("--fix")["said"]
    assert "needs a C++ compiler" in said and "fetching" not in said


def test_a_build_that_has_broken_is_built_again(doctor, nvml):
    nvml.set(cards=[])
    write_program(install("cpu"), "echo 'libgomp.so.1: cannot open shared object file'; exit 127")
    found = doctor()["llama.cpp"]
    assert (found["level"], found["automatic"]) == ("error", True)
    assert "libgomp" in found["message"]


@pytest.mark.parametrize(
    ("machine", "gpus", "architectures"),
    [
        ("x86_64", [{}, {}], "89-real"),
        ("x86_64", [{"capability": (9, 0)}, {"capability": (7, 5)}], "75-real;90-real"),
        ("aarch64", [GB10], "121-real"),
        ("x86_64", [{"capability": (13, 0)}], "90-virtual"),
    ],
)
def test_device_code_is_for_the_cards_present(nvml, monkeypatch, machine, gpus, architectures):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    nvml.set(cards=[card(**gpu) for gpu in gpus], cuda=13000)
    assert recipe.recipe_for(visible_cards()).options["CMAKE_CUDA_ARCHITECTURES"] == architectures


@pytest.mark.parametrize(
    ("machine", "gpu", "cuda", "reason"),
    [
        ("x86_64", {}, 12080, "the driver to 580"),
        ("x86_64", {"capability": (6, 1)}, 13000, "a card here has 6.1"),
        ("ppc64le", {}, 13000, "no CUDA compiler for ppc64le"),
    ],
)
def test_where_pypi_has_no_toolchain_fix_says_so(
    doctor, nvml, monkeypatch, machine, gpu, cuda, reason
):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    nvml.set(cards=[card(), card(**gpu)], cuda=cuda)
    report = doctor("--fix")
    assert not report["ok"] and report["ran"] == []
    assert reason in report["llama.cpp"]["message"]


def test_each_machine_of_a_shared_home_takes_only_a_build_that_runs_on_it(nvml, monkeypatch):
    def chosen(*capabilities, **driver):
        visible_cards.cache_clear()
        cards = [card(capability=each) for each in capabilities]
        nvml.set(cards=cards, **{"cuda": 13000} | driver)
        return built_server()

    both = install("sm86-sm89", capabilities="[[8, 6], [8, 9]]")
    assert chosen((8, 9)) == chosen((8, 6), (8, 9)) == both
    assert chosen() is chosen((8, 9), (9, 0)) is chosen((8, 9), cuda=12080) is None
    cpu = install("cpu")
    install("sm90", capabilities="[[9, 0]]", version=2)
    (installed.builds_folder() / "sm75.json").write_text("{")
    assert chosen() == chosen((9, 0)) == chosen((8, 9), error="LibRmVersionMismatch") == cpu
    nvml.set(error="")
    assert built_server() == both
    monkeypatch.setattr(installed, "machine_kind", lambda: "another")
    assert built_server() is None


def test_the_kind_of_machine_goes_by_what_a_native_build_depends_on():
    def kind(flags="sse2 avx2", model=17, libc="glibc-2.36", cores=1):
        core = f"model\t\t: {model}\ncpu MHz\t\t: {os.urandom(4).hex()}\nflags\t\t: {flags}\n\n"
        return kind_of("x86_64", core * cores, libc)

    assert kind() == kind(cores=8) == kind("avx2 sse2 md_clear")
    assert len({kind(), kind("sse2 avx2 avx512f"), kind(model=1), kind(libc="glibc-2.31")}) == 4
    assert kind_of("aarch64", "Features\t: asimd", "") != kind_of("aarch64", "Features\t: sve", "")


@pytest.mark.parametrize(("free_gib", "jobs"), [(1, 1), (9, 4), (500, 32)])
def test_as_many_compilers_run_as_cores_and_ram_allow(free_gib, jobs):
    sample = Prober().sample({})
    ram = replace(sample.ram, free_bytes=free_gib * GiB)
    assert parallel_jobs(replace(sample, cores=32, ram=ram)) == jobs
