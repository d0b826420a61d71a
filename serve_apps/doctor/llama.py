"""Checks of llama.cpp and of llama-cpp-python."""

import re
import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import distribution, requires
from pathlib import Path

from fit.launch import Engine
from fit.snapshot import Abilities
from placement.failures import Failure
from placement.probes import Sample
from serve_apps.doctor.findings import Finding
from serve_apps.doctor.gpu_build import NoGpuBuild, gpu_index
from serve_apps.doctor.installers import reinstall
from serve_apps.doctor.trials import trial
from serve_apps.engines.llama_server.adapter import SYSTEM_CONFIG

_LIST_DEVICES = "import xllamacpp; print(xllamacpp.get_device_info())"
_LOAD_LIBRARY = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"


def check_llama_cpp(
    sample: Sample, engines: Mapping[Engine, Abilities], binary: Path | None
) -> Iterator[Finding]:
    subject, found = str(Engine.LLAMA_CPP), engines.get(Engine.LLAMA_CPP)
    if SYSTEM_CONFIG.exists():
        message = f"It would take options from {SYSTEM_CONFIG}, so Roost does not start it."
        aside = ("sudo", "mv", str(SYSTEM_CONFIG), f"{SYSTEM_CONFIG}.off")
        yield Finding("error", subject, message, aside)
    if found is None:
        yield _replace_wheel(sample, "xllamacpp is not installed.")
        return
    command = [str(binary), "--list-devices"] if binary else [sys.executable, "-Ic", _LIST_DEVICES]
    devices = trial(command, sample)
    if isinstance(devices, Failure):
        fault = devices.message
    elif sample.gpus and not found.gpu:
        fault = "It is a CPU-only build, on a machine with a GPU."
    elif sample.gpus and not sample.gpu_error and not re.search(r"CUDA\d", devices):
        fault = "It is a CUDA build that finds no GPU: it may need a newer driver."
    else:
        yield Finding("ok", subject, f"{found.build}, for {'CUDA' if found.gpu else 'the CPU'}.")
        return
    if binary:
        message = f"{binary}: {fault} Rebuild it in llama.cpp's source folder, or remove `binary`."
        cuda = "ON" if sample.gpus else "OFF"
        build = f"cmake -B build -DGGML_CUDA={cuda} && cmake --build build -j -t llama-server"
        yield Finding("error", subject, message, ("sh", "-c", build))
    else:
        yield _replace_wheel(sample, f"{found.build}: {fault}")


def check_llama_cpp_python(
    sample: Sample, engines: Mapping[Engine, Abilities]
) -> Iterator[Finding]:
    subject, found = str(Engine.LLAMA_CPP_PYTHON), engines.get(Engine.LLAMA_CPP_PYTHON)
    if found is None:
        yield Finding("ok", subject, "It is not installed, and is optional.")
        return
    package = distribution(subject)
    library = str(package.locate_file("llama_cpp/lib/libllama.so"))
    loaded = trial([sys.executable, "-ISc", _LOAD_LIBRARY, library], sample)
    rebuild = (
        *(("env", "CMAKE_ARGS=-DGGML_CUDA=on") if sample.gpus else ()),
        *reinstall(sys.executable, "--no-cache-dir", f"{subject}=={package.version}"),
    )
    if isinstance(loaded, Failure):
        yield Finding("error", subject, f"{found.build}: {loaded.message}", rebuild)
    elif sample.gpus and not found.gpu:
        message = f"{found.build} is a CPU-only build. Rebuilding it needs the CUDA toolkit."
        yield Finding("warning", subject, message, rebuild)
    else:
        yield Finding("ok", subject, f"{found.build}, for {'CUDA' if found.gpu else 'the CPU'}.")


def _replace_wheel(sample: Sample, fault: str) -> Finding:
    subject = str(Engine.LLAMA_CPP)
    try:
        index = gpu_index(sample) if sample.gpus else None
    except NoGpuBuild as why:
        return Finding("error", subject, f"{fault} {why}", ("nvidia-smi",))
    wheel = next(each for each in requires("roost") or () if each.startswith("xllamacpp"))
    return Finding("error", subject, fault, reinstall(sys.executable, wheel, index=index), True)
