"""Runs the trials, judges the estimates, and stores what the planner can use."""

import asyncio
import platform
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from fit.engines import preferred_engines, readers_of
from fit.snapshot import Capabilities, Speeds
from fit.units import GiB, format_size
from placement.config.catalogue import EngineSettings
from placement.errors import RoostError
from placement.models.store.disk import require_room
from placement.probes import Prober
from placement.probes.sample import Sample
from placement.storage.files import exclusively
from placement.storage.home import roost_home
from serve_apps.engines import EngineHost, discover
from serve_apps.engines.speeds import store_speeds
from serve_apps.selftest.bench import Bench
from serve_apps.selftest.cpu import measure_cpu
from serve_apps.selftest.gpu import measure_gpus
from serve_apps.selftest.report import TOLERANCE_BYTES, Report, Trial
from serve_apps.sockets import socket_folder

Settings = Mapping[str, EngineSettings]
_CPU_DISK_BYTES = GiB // 3
_GPU_DISK_BYTES = 2 * GiB


def selftest(settings: Settings, say: Callable[[str], None], *, brief: bool = False) -> Report:
    """Of the engine that `auto` gives a GGUF model. `brief` measures only the CPU's speeds.

    Blocks. `say` is told of the progress. Raises RoostError.
    """
    engine = next(e for e in preferred_engines(None, gpu=False) if e in readers_of("gguf"))
    if (abilities := discover(settings).get(engine)) is None:
        raise RoostError(f"{engine} is not installed; `roost doctor` says how to get it")
    sample, folder = Prober().sample({}), roost_home() / "selftest"
    report = Report(engine=engine, build=abilities.build, machine=_machine(sample))
    if brief or not abilities.gpu:
        if sample.gpus and not brief:
            say(f"This build of {engine} cannot use the GPU; `roost doctor --fix` makes one.")
        sample = replace(sample, gpus=())

    async def measure(run_dir: Path) -> Speeds:
        host = EngineHost(settings, run_dir, roost_home() / "logs")
        bench = Bench(host, engine, folder, report, say)
        try:
            speeds = await measure_gpus(bench, sample.gpus) if sample.gpus else Speeds()
            on_cpu = await measure_cpu(bench, swap=not brief)
        finally:
            await host.close()
        return replace(speeds, cpu=on_cpu.cpu, cpu_start_s=on_cpu.cpu_start_s)

    # Two at once would slow each other. The folder is fixed, so a killed run's files go too.
    with exclusively(folder.with_suffix(".lock")), socket_folder() as run_dir:
        shutil.rmtree(folder, ignore_errors=True)
        require_room([(folder, _GPU_DISK_BYTES if sample.gpus else _CPU_DISK_BYTES)])
        folder.mkdir()
        try:
            speeds = asyncio.run(measure(run_dir))
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    for trial in report.trials:
        trial.failure = trial.failure or _overrun(trial, speeds)
    if abilities.speeds_key and (speeds.cpu or speeds.gpus):
        report.speeds = _merged(speeds, abilities)
        store_speeds(abilities.speeds_key, report.speeds)
    return report


def tune(settings: Settings) -> str:
    """Measures the CPU for the choice of repacking and batch, and says how it went in a sentence.

    Blocks for up to about a minute. Raises RoostError.
    """
    report = selftest(settings, lambda _: None, brief=True)
    if report.speeds is None:
        cause = next(filter(None, (t.failure or t.skipped for t in report.trials)), "no figures")
        raise RoostError(f"The CPU could not be measured: {cause}. `roost selftest` shows more.")
    return f"Measured {report.build} on this CPU; plans now choose repacking and the batch by that."


def _overrun(trial: Trial, speeds: Speeds) -> str:
    """Against the planner's figure from now on: the estimate, with the card's excess."""
    excesses = {gpu.name: gpu.excess_bytes for gpu in speeds.gpus}
    for memory, card in zip_longest(trial.memory, trial.gpus):
        if memory and memory.measured_bytes:
            over = memory.measured_bytes - memory.estimate_bytes - excesses.get(card, 0)
            if over > TOLERANCE_BYTES:
                return f"it took {format_size(over)} more of {memory.pool} than would be planned"
    return ""


def _merged(new: Speeds, abilities: Capabilities) -> Speeds:
    """What was not measured this time stays as it was."""
    old, names = abilities.speeds or Speeds(), {gpu.name for gpu in new.gpus}
    families = {row.tiled for row in new.cpu}
    return Speeds(
        cpu=(*new.cpu, *(row for row in old.cpu if row.tiled not in families)),
        gpus=(*new.gpus, *(gpu for gpu in old.gpus if gpu.name not in names)),
        cpu_start_s=new.cpu_start_s or old.cpu_start_s,
        gpu_start_s=new.gpu_start_s or old.gpu_start_s,
    )


def _machine(sample: Sample) -> dict[str, object]:
    return {
        "architecture": platform.machine(),
        "cores": sample.cores,
        "ram_bytes": sample.ram.total_bytes,
        "unified": sample.unified,
        "cuda_version": sample.cuda_version,
        "compute_capability": sample.compute_capability,
        "gpus": [
            {"index": gpu.index, "name": gpu.name, "bytes": gpu.total_bytes, "free": gpu.free_bytes}
            for gpu in sample.gpus
        ],
    }
