"""Builds this machine's llama-server, and puts it in use only after it passes a trial run.

A running Roost sees no change until the build's record is replaced, which is one atomic rename.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from fit.units import GiB
from placement.probes import Sample
from placement.storage.files import replace_file
from serve_apps.engines.build_steps import BuildFailed, require_disk, say
from serve_apps.engines.llama_cpp.building.compiling import (
    check_compiler,
    compile_programs,
    fetch,
    parallel_jobs,
)
from serve_apps.engines.llama_cpp.building.recipe import CUDA_MAJOR, Recipe
from serve_apps.engines.llama_cpp.installed import (
    SERVER_PROGRAM,
    BuildRecord,
    builds_folder,
    records,
)

_CPU_DISK_BYTES, _CUDA_DISK_BYTES = 1 * GiB, 3 * GiB


def build(recipe: Recipe, sample: Sample, trial: Callable[[Path], str | None]) -> None:
    """Build the recipe, unless a working build exists. Raises `CannotBuild` and `BuildFailed`.

    `trial` runs a llama-server, and returns what is wrong with it, or None.
    """
    home = builds_folder()
    with _locked(home / f"{recipe.name}.lock"):
        old = next((each for each in records() if each.capabilities == recipe.capabilities), None)
        # Another process may have made the same build while this one waited for the lock.
        if old and old.recipe == recipe.digest and not trial(home / old.folder / SERVER_PROGRAM):
            return
        check_compiler()
        work, log = home / f"{recipe.name}.work-{recipe.digest}", home / f"{recipe.name}.log"
        if not (work / "tools").exists():
            need_bytes = _CUDA_DISK_BYTES if recipe.capabilities else _CPU_DISK_BYTES
            require_disk("The build", home, need_bytes)
        _delete_folders(recipe, "work", keep={work.name})
        log.unlink(missing_ok=True)
        say(f"building llama-server ({recipe.name}); the log is {log}")
        fetch(recipe, work, log)
        files = compile_programs(recipe, work, log, parallel_jobs(sample))
        folder = home / f"{recipe.name}.programs-{uuid.uuid4().hex[:12]}"
        try:
            _copy(files, folder)
            say("trying it")
            if fault := trial(folder / SERVER_PROGRAM):
                raise BuildFailed(f"The new build failed its trial, and is not used. {fault}")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        _write_record(recipe, folder)
        # Keep the previous build, since engines may be running or starting from it.
        _delete_folders(recipe, "programs", keep={folder.name, old.folder if old else ""})
        _delete_folders(recipe, "work", keep=set())


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        say("waiting for another `roost doctor --fix`, which is making the same build")
        held = lock.acquire()
    with held:
        yield


def _copy(files: list[Path], folder: Path) -> None:
    folder.mkdir()
    for file in files:
        # Without the fsync, a power cut could leave a record that names empty files.
        with Path(shutil.copy(file, folder)).open("rb") as copy:
            os.fsync(copy.fileno())


def _write_record(recipe: Recipe, folder: Path) -> None:
    record = BuildRecord(
        version=1,
        folder=folder.name,
        recipe=recipe.digest,
        cuda_major=CUDA_MAJOR if recipe.capabilities else 0,
        capabilities=recipe.capabilities,
    )
    replace_file(folder.with_name(f"{recipe.name}.json"), msgspec.json.encode(record))


def _delete_folders(recipe: Recipe, kind: str, keep: set[str]) -> None:
    for folder in builds_folder().glob(f"{recipe.name}.{kind}-*"):
        if folder.name not in keep:
            shutil.rmtree(folder, ignore_errors=True)
