"""Turns a recipe into programs, in a folder where a later call carries on from an earlier one."""

import ctypes
import os
import re
import shutil
from pathlib import Path

from fit.units import GiB
from placement.probes import Sample
from serve_apps.engines.llama_cpp.building.fetching import install_tools, unpack_source
from serve_apps.engines.llama_cpp.building.recipe import CUDA_MAJOR, CannotBuild, Recipe
from serve_apps.engines.llama_cpp.building.steps import run_step
from serve_apps.engines.llama_cpp.installed import SERVER_PROGRAM
from serve_apps.engines.llama_cpp.rpc import RPC_PROGRAM

PROGRAMS = (SERVER_PROGRAM, RPC_PROGRAM)
_RUNTIME = ("cudart", "cublas", "cublasLt")
_JOB_BYTES = 2 * GiB
"""Room for the compiler on the largest file."""
_OTHER_TOOLKITS = re.compile(r"CUDA(CXX|ARCHS|_HOME|_PATH|_ROOT|Toolkit_ROOT)|NINJA_STATUS")
_RTLD_DI_ORIGIN = 6


def check_compiler() -> None:
    """Raises `CannotBuild`."""
    if not os.environ.get("CXX") and not any(map(shutil.which, ("c++", "g++", "clang++"))):
        raise CannotBuild("Building it needs a C++ compiler. Install g++ (gcc-c++ on Fedora).")


def parallel_jobs(sample: Sample) -> int:
    return max(1, min(sample.cores, (sample.ram.free_bytes or 0) // _JOB_BYTES))


def fetch(recipe: Recipe, work: Path, log: Path) -> None:
    unpack_source(work / "source", log)
    install_tools(recipe.packages, work / "tools", log)


def toolkit_folder(work: Path) -> Path:
    return work / "tools" / "nvidia" / f"cu{CUDA_MAJOR}"


def compile_programs(recipe: Recipe, work: Path, log: Path, jobs: int) -> list[Path]:
    """The programs, then the libraries that belong beside them. Raises `BuildFailed`."""
    ninja, objects = work / "tools/bin/ninja", work / "objects"
    options = {"CMAKE_MAKE_PROGRAM": str(ninja)}
    libraries = []
    if recipe.capabilities:
        toolkit = toolkit_folder(work)
        libraries = [toolkit / "lib" / f"lib{name}.so.{CUDA_MAJOR}" for name in _RUNTIME]
        _complete_toolkit(toolkit, libraries)
        options |= {
            "CMAKE_CUDA_COMPILER": str(toolkit / "bin/nvcc"),
            "CUDAToolkit_ROOT": str(toolkit),
        }
    options |= recipe.options
    if recipe.capabilities and "CUDA_cuda_driver_LIBRARY" not in options:
        options["CUDA_cuda_driver_LIBRARY"] = str(_driver_library())
    env = {name: value for name, value in os.environ.items() if not _OTHER_TOOLKITS.fullmatch(name)}
    # --fresh forgets a compiler that has since been replaced, and keeps the objects.
    cmake = (work / "tools/cmake/data/bin/cmake", "--fresh", "-GNinja")
    folders = ("-S", work / "source", "-B", objects)
    definitions = (f"-D{name}={value}" for name, value in options.items())
    run_step("configuring", (*cmake, *folders, *definitions), log, env)
    command = ("nice", ninja, "-C", objects, f"-j{jobs}", *PROGRAMS)
    run_step(f"compiling, {jobs} at a time", command, log, env)
    return [*(objects / "bin" / program for program in PROGRAMS), *libraries]


def _complete_toolkit(toolkit: Path, libraries: list[Path]) -> None:
    """Wheels cannot hold the links by which nvcc and cmake find the libraries."""
    links = {toolkit / "lib64": "lib"} | {path.with_suffix(""): path.name for path in libraries}
    for link, target in links.items():
        if not link.exists():
            link.symlink_to(target)


def _driver_library() -> Path:
    """Where the loader finds it. PyPI's toolkit has no stub of it to link against."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        advice = "In a container, add `compute` to NVIDIA_DRIVER_CAPABILITIES."
        raise CannotBuild(
            f"The driver's CUDA library cannot be loaded: {error}. {advice}"
        ) from None
    folder = ctypes.create_string_buffer(4096)
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(driver._handle), _RTLD_DI_ORIGIN, folder)
    return Path(os.fsdecode(folder.value), "libcuda.so.1")
