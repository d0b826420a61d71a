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
from serve_apps.engines.caches import store_speeds
from serve_apps.engines.host import EngineHost
from serve_apps.engines.registry import discover
from serve_apps.selftest.bench import Bench
from serve_apps.selftest.cpu import measure_cpu
from serve_apps.selftest.gpu import measure_gpus
from serve_apps.selftest.report import TOLERANCE_BYTES, Report, Trial
from serve_apps.sockets import socket_folder

Settings = Mapping[str, EngineSettings]
_CPU_DISK_BYTES = GiB // 3
_GPU_DISK_BYTES = 2 * GiB


def selftest(settings: Settings, say: Callable[[str], None], *, brief: bool = False) -> Report:
    """Test the default engine for GGUF models. With `brief`, measure only the CPU's speeds.

    Blocks, and passes progress messages to `say`. Raises `RoostError`.
    """
    engine = next(e for e in preferred_engines(None, gpu=False) if e in readers_of("gguf"))
    if (capabilities := discover(settings).get(engine)) is None:
        raise RoostError(f"{engine} is not installed; `roost doctor` says how to get it")
    sample, folder = Prober().sample({}), roost_home() / "selftest"
    report = Report(engine=engine, build=capabilities.build, machine=_machine(sample))
    if brief or not capabilities.gpu:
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

    # Two selftests would slow each other. A fixed folder lets this run clean up after a killed one.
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
    if capabilities.speeds_key and (speeds.cpu or speeds.gpus):
        report.speeds = _merged(speeds, capabilities)
        store_speeds(capabilities.speeds_key, report.speeds)
    return report


def tune(settings: Settings) -> str:
    """Measure the CPU so that plans can choose `repack` and the batch size. Returns a message.

    Blocks for up to about a minute. Raises `RoostError`.
    """
    report = selftest(settings, lambda _: None, brief=True)
    if report.speeds is None:
        cause = next(filter(None, (t.failure or t.skipped for t in report.trials)), "no figures")
        raise RoostError(f"The CPU could not be measured: {cause}. `roost selftest` shows more.")
    return f"Measured {report.build} on this CPU; plans now choose repacking and the batch by that."


def _overrun(trial: Trial, speeds: Speeds) -> str:
    """Describe memory used beyond the estimate plus the card's measured excess; "" if none."""
    excesses = {gpu.name: gpu.excess_bytes for gpu in speeds.gpus}
    for memory, card in zip_longest(trial.memory, trial.gpus):
        if memory and memory.measured_bytes:
            over = memory.measured_bytes - memory.estimate_bytes - excesses.get(card, 0)
            if over > TOLERANCE_BYTES:
                return f"it took {format_size(over)} more of {memory.pool} than would be planned"
    return ""


def _merged(new: Speeds, capabilities: Capabilities) -> Speeds:
    """The new speeds, plus the stored ones for anything that was not measured this time."""
    old, names = capabilities.speeds or Speeds(), {gpu.name for gpu in new.gpus}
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
