"""Pins the names and formats under which users' builds, speeds and conversations are stored.

Several names are digests of a `repr()`, so renaming a class or a field would orphan those files
without any error. Update a value here only when the thing that it names has really changed.
"""

import os
import platform
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from fit.launch import Engine
from fit.snapshot import CpuSpeed, GpuSpeed, Speeds
from placement.config.catalogue import EngineSettings
from serve_apps.engines import caches
from serve_apps.engines.llama_cpp import installed
from serve_apps.engines.llama_cpp.adapter import _state_format
from serve_apps.engines.llama_cpp.building.recipe import recipe_for
from serve_apps.engines.registry import discover
from tests.support.engines import order_for


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path))
    return tmp_path


def test_the_names_of_a_cpu_build_and_a_cuda_build(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    cpu, cuda = recipe_for(installed.Cards()), recipe_for(installed.Cards(13, ((8, 6), (8, 9))))
    assert (cpu.name, cpu.digest) == ("cpu", "73d1dac161e4")
    assert (cuda.name, cuda.digest) == ("sm86-sm89", "e17a9778133b")


def test_the_folder_of_a_kind_of_machine():
    cpuinfo = "cpu family\t: 25\nmodel\t\t: 1\nflags\t\t: fpu sse2 avx2 fma\n"
    assert installed.kind_of("x86_64", cpuinfo, "glibc-2.36") == "x86_64-f79349ad5174"


def test_the_record_of_a_build():
    server = installed.builds_folder() / "sm89.programs-1" / "llama-server"
    server.parent.mkdir(parents=True)
    server.touch()
    (installed.builds_folder() / "sm89.json").write_text(
        '{"version":1,"folder":"sm89.programs-1","recipe":"abc","cuda_major":13,'
        '"capabilities":[[8,9]]}'
    )
    (record,) = installed.records()
    assert (record.recipe, record.cuda_major, record.capabilities) == ("abc", 13, ((8, 9),))


def test_the_name_and_format_of_stored_speeds(home, monkeypatch):
    monkeypatch.setattr(caches, "usable_cores", lambda *_: 8)
    (program := home / "llama-server").write_text("program")
    os.utime(program, ns=(0, 10**18))
    assert caches.speeds_key(program, "x86_64-abc") == "1daa5b668e068ef7"
    rates = {"prefill_bytes_s": 1.0, "decode_bytes_s": 2.0}
    speeds = Speeds(
        cpu=(CpuSpeed(tiled=True, repack=False, ubatch=256, **rates),),
        gpus=(GpuSpeed(name="card", excess_bytes=3, **rates),),
        cpu_start_s=4.0,
        gpu_start_s=5.0,
    )
    caches.store_speeds("key", speeds)
    assert (home / "speeds/key.json").read_text() == (
        '{"version":1,"speeds":{"cpu":[{"tiled":true,"repack":false,"ubatch":256,'
        '"prefill_bytes_s":1.0,"decode_bytes_s":2.0}],'
        '"gpus":[{"name":"card","prefill_bytes_s":1.0,"decode_bytes_s":2.0,"excess_bytes":3}],'
        '"cpu_start_s":4.0,"gpu_start_s":5.0}}'
    )


def test_the_name_of_a_programs_cached_output(home):
    program = Mock()
    program.stat.return_value = SimpleNamespace(st_ino=1, st_size=2, st_ctime_ns=3)
    program.resolve().parent.stat.return_value = SimpleNamespace(st_mtime_ns=4)
    assert caches.cached_output(program, ["/bin/echo", "hi"], {}) == "hi\n"
    (file,) = (home / "engines").iterdir()
    assert file.name == "v1-f6f63dc4aebe906cc83a51a9717e75d49ff6da52c4957dc05ba885df853eeef3"


def test_the_build_under_which_a_commands_measurements_are_kept():
    engines = {"mine": EngineSettings(command=["serve", "{port}"], env={"A": "1"})}
    assert discover(engines)[Engine.GENERIC].build == "b3e4d422"


def test_the_key_of_saved_conversations():
    spec = {"args": {"temp": 0.5}, "env": {"A": "1"}, "lora": [{"source": "/a.gguf", "scale": 2}]}
    files = {"shape": None, "loras": {"/a.gguf": Path("/a.gguf")}}
    order = order_for(Path("/m.gguf"), spec=spec, files=files, kv_type="q8_0", flash_attn=True)
    assert _state_format(order, SimpleNamespace(path=Path("/llama-server"))) == (
        "(PosixPath('/llama-server'), 'q8_0', True, {'temp': 0.5}, {'A': '1'}, "
        "('/a.gguf', {None: (Lora(source='/a.gguf', scale=2.0),)}))"
    )
