"""Fetches a recipe's source and tools, and compiles it. An interrupted build can be resumed.

Everything comes from the package index that the user's pip or uv is configured with.
"""

import ctypes
import hashlib
import os
import re
import shutil
import sys
import tarfile
import tomllib
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from fit.units import GiB
from placement.probes import Sample
from serve_apps.engines.build_steps import BuildFailed, pip_install, run_step, uses_uv
from serve_apps.engines.llama_cpp.building import recipe as pins
from serve_apps.engines.llama_cpp.building.recipe import CUDA_MAJOR, CannotBuild, Recipe
from serve_apps.engines.llama_cpp.installed import SERVER_PROGRAM
from serve_apps.engines.llama_cpp.rpc import RPC_PROGRAM

PROGRAMS = (SERVER_PROGRAM, RPC_PROGRAM)
_RUNTIME = ("cudart", "cublas", "cublasLt")
_JOB_BYTES = 2 * GiB
"""The RAM that one compiler process needs for the largest source file."""
_OTHER_TOOLKITS = re.compile(r"CUDA(CXX|ARCHS|_HOME|_PATH|_ROOT|Toolkit_ROOT)|NINJA_STATUS")
_RTLD_DI_ORIGIN = 6


def check_compiler() -> None:
    if not os.environ.get("CXX") and not any(map(shutil.which, ("c++", "g++", "clang++"))):
        raise CannotBuild("Building it needs a C++ compiler. Install g++ (gcc-c++ on Fedora).")


def parallel_jobs(sample: Sample) -> int:
    return max(1, min(sample.cores, (sample.ram.free_bytes or 0) // _JOB_BYTES))


def fetch(recipe: Recipe, work: Path, log: Path) -> None:
    _unpack_source(work / "source", log)
    _install_tools(recipe.packages, work / "tools", log)


def toolkit_folder(work: Path) -> Path:
    return work / "tools" / "nvidia" / f"cu{CUDA_MAJOR}"


def compile_programs(recipe: Recipe, work: Path, log: Path, jobs: int) -> list[Path]:
    """Return the built programs and the libraries to copy next to them. Raises `BuildFailed`."""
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
    """Add the symlinks that nvcc and cmake need to find the libraries; wheels cannot hold any."""
    links = {toolkit / "lib64": "lib"} | {path.with_suffix(""): path.name for path in libraries}
    for link, target in links.items():
        if not link.exists():
            link.symlink_to(target)


def _driver_library() -> Path:
    """The path of the driver's libcuda, since PyPI's toolkit has no stub to link against."""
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


def _install_tools(packages: Sequence[str], folder: Path, log: Path) -> None:
    """Install the tools into `folder`, atomically, without touching Roost's own environment."""
    if folder.exists():
        return
    draft = _empty_draft(folder)
    options = ("--no-compile", "--only-binary", ":all:", "--target", draft)
    command = (*pip_install(sys.executable), *options, *packages)
    run_step(f"fetching {', '.join(packages)}", command, log)
    draft.rename(folder)


def _unpack_source(folder: Path, log: Path) -> None:
    """Unpack the source into `folder`, atomically, after checking the archive's pinned hash."""
    if folder.exists():
        return
    draft = _empty_draft(folder)
    archive = _download(draft, log)
    with archive.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != pins.SOURCE_SHA256:
            raise BuildFailed(f"The index's {pins.SOURCE_PACKAGE} has the wrong SHA-256.")
    with tarfile.open(archive) as tar:
        tar.extraction_filter = lambda member, _: member  # The hash vouches for it.
        tar.extractall(draft, (m for m in tar if m.name.startswith(f"{pins.SOURCE_FOLDER}/")))
    (draft / pins.SOURCE_FOLDER).rename(folder)
    shutil.rmtree(draft)


def _download(folder: Path, log: Path) -> Path:
    doing = f"fetching llama.cpp's source, in {pins.SOURCE_PACKAGE}"
    wanted = folder / "requirements.txt"
    # With the hash, pip refuses another archive before it runs any of its code.
    wanted.write_text(f"{pins.SOURCE_PACKAGE} --hash=sha256:{pins.SOURCE_SHA256}\n")
    alone = ("--no-deps", "--no-binary", pins.SOURCE_PACKAGE.partition("==")[0])
    if not uses_uv():
        pip = (sys.executable, "-m", "pip")
        run_step(doing, (*pip, "download", *alone, "--dest", folder, "-r", wanted), log)
        return next(folder.glob("*.tar.gz"))
    # uv has no command that downloads, but its lock file gives the address.
    lock = folder / "pylock.toml"
    compile_ = ("uv", "pip", "compile", "--python", sys.executable, *alone, wanted, "-o", lock)
    run_step(doing, compile_, log)
    source = tomllib.loads(lock.read_text(encoding="utf-8"))["packages"][0]["sdist"]
    address = source.get("url") or (folder / source["path"]).as_uri()
    archive = folder / "source.tar.gz"
    with urllib.request.urlopen(address, timeout=60) as reply, archive.open("wb") as file:
        shutil.copyfileobj(reply, file)
    return archive


def _empty_draft(folder: Path) -> Path:
    draft = folder.with_name(f"{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft
