"""The `roost doctor` checks of llama.cpp, and the build that `--fix` makes."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fit.launch import Engine
from fit.snapshot import Capabilities
from placement.config.catalogue import Catalogue, EngineSettings
from placement.probes import Prober, Sample
from placement.protocol.failures import Failure
from serve_apps.engines.checks import FIX, Finding, Level, trial_run
from serve_apps.engines.llama_cpp.adapter import SYSTEM_CONFIG
from serve_apps.engines.llama_cpp.building.build import build
from serve_apps.engines.llama_cpp.building.recipe import CannotBuild, Recipe, recipe_for
from serve_apps.engines.llama_cpp.installed import (
    CardsUnknown,
    Program,
    current_record,
    find_program,
    visible_cards,
)

SUBJECT = str(Engine.LLAMA_CPP)
INSTALL = FIX
_GAIN = "can read prompts twice as fast"
_CPU_ONLY = "It is a CPU-only build, on a machine with a GPU."
_NO_GPU = "It is a CUDA build that finds no GPU: the driver may be too old, or partly loaded."


def notice(sample: Sample, settings: EngineSettings, found: Capabilities) -> str | None:
    """A line saying what `roost doctor --fix` would gain, or None. Runs no program."""
    if sample.gpus and not found.gpu:
        unnamed = f"Without `engines.{SUBJECT}.binary`, " if settings.binary else ""
        return (
            f"This machine has {sample.gpus[0].name or 'an NVIDIA GPU'}, but its llama.cpp "
            f"({found.build}) cannot use it, and takes only models with `device: cpu` or `any`. "
            f"{unnamed}`roost doctor --fix` builds one that can."
        )
    if not settings.binary and not current_record():
        return f"`roost doctor --fix` builds llama.cpp for this CPU, which {_GAIN}."
    return None


def check(sample: Sample, catalogue: Catalogue, found: Capabilities | None) -> Iterator[Finding]:
    settings = catalogue.engines.get(SUBJECT, EngineSettings())
    if SYSTEM_CONFIG.exists():
        message = f"It would take options from {SYSTEM_CONFIG}, so Roost does not start it."
        aside = ("sudo", "mv", str(SYSTEM_CONFIG), f"{SYSTEM_CONFIG}.off")
        yield Finding("error", SUBJECT, message, aside)
    program = find_program(settings)
    if program is None:
        yield _offer_build(sample, "error", "It is not installed.")
    elif not settings.binary:
        yield _check_own_build(program, sample)
    elif fault := _fault(program, sample):
        advice = f"Fix it, or remove `engines.{SUBJECT}.binary` and let Roost build its own."
        yield Finding("error", SUBJECT, f"{program.path}: {fault} {advice}", FIX)
    else:
        yield Finding("ok", SUBJECT, f"{_described(program)} It is the named `binary`.")


def _check_own_build(program: Program, sample: Sample) -> Finding:
    """Check the wheel, or the server that `--fix` built."""
    name = program.build if program.launcher else program.path
    fault, record = _fault(program, sample), current_record()
    if fault == _NO_GPU:  # Rebuilding would not help.
        return Finding("error", SUBJECT, f"{name}: {fault}", ("nvidia-smi",))
    if fault:
        return _offer_build(sample, "error", f"{name}: {fault}")
    if record is None:
        message = f"{name} is a generic build. One for this CPU {_GAIN}."
        return _offer_build(sample, "warning", message)
    try:
        if record.capabilities == _recipe().capabilities and record.recipe != _recipe().digest:
            return _offer_build(sample, "warning", f"{name} was built by another version of Roost.")
    except CannotBuild:
        pass  # There is no other build to offer.
    return Finding("ok", SUBJECT, f"{_described(program)} It is {name}.")


def _described(program: Program) -> str:
    return f"{program.build}, for {'CUDA' if program.has_cuda else 'the CPU'}."


def _fault(program: Program, sample: Sample) -> str | None:
    devices = trial_run([*program.command, "--list-devices"], sample)
    if isinstance(devices, Failure):
        return devices.message
    if sample.gpus and not program.has_cuda:
        return _CPU_ONLY
    if sample.gpus and not sample.gpu_error and not re.search(r"CUDA\d", devices):
        return _NO_GPU
    if program.rpc_server:
        usage = trial_run([program.rpc_server, "--help"], sample)
        if isinstance(usage, Failure):
            return f"{program.rpc_server.name}: {usage.message}"
    return None


def _offer_build(sample: Sample, level: Level, message: str) -> Finding:
    try:
        recipe = _recipe()
    except CannotBuild as why:
        return Finding(level, SUBJECT, f"{message} {why}", ("nvidia-smi",))
    fix = partial(_build, recipe, sample)
    return Finding(level, SUBJECT, message, FIX, fix, changes_speed=True)


def _recipe() -> Recipe:
    try:
        return recipe_for(visible_cards())
    except CardsUnknown:
        raise CannotBuild("Fix the driver first: the cards decide what is built.") from None


def _build(recipe: Recipe, sample: Sample) -> None:
    from serve_apps.engines.llama_cpp.building.trial_run import try_server  # Slow import.

    def verify(server: Path) -> str | None:
        now = Prober().sample({})
        return _fault(Program(server), now) or try_server(server, now.gpus)

    build(recipe, sample, verify)
