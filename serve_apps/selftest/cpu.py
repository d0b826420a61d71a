"""The CPU's trials: each family of weights with and without repacking, at each batch size."""

import time
from contextlib import AsyncExitStack
from dataclasses import replace

from fit.engines import DESCRIPTIONS
from fit.snapshot import CpuSpeed, Speeds
from placement.hardware.standins import SHAPES
from serve_apps.selftest.bench import Bench, BenchModel
from serve_apps.selftest.report import Trial

STANDIN = replace(SHAPES["llama3.2-1b"], layers=8, vocab=16384)
"""About 280 MiB: more than a CPU's caches hold, so that decoding reads RAM."""
WEIGHT_TYPES = ("Q4_K", "Q4_0")
BATCHES = (256, 512)
ROUNDS = 3
ROUNDS_S = 25.0
"""No new round starts for a weight type after this many seconds."""


async def measure_cpu(bench: Bench, *, swap: bool) -> Speeds:
    rows: dict[bool, list[CpuSpeed]] = {}
    starts = []
    for weight_type in WEIGHT_TYPES:
        bench.say(f"Measuring {weight_type} weights on the CPU")
        shape = replace(STANDIN, weight_type=weight_type)
        model = bench.model(f"small-{weight_type}", shape, fill=True)
        trials = [
            bench.trial(model, context=2048, repack=repack, ubatch=ubatch)
            for repack in (False, True)
            for ubatch in BATCHES
        ]
        bench.report.trials += trials
        await _time_interleaved(bench, model, trials)
        # The planner compares these settings, so keep their speeds only if all were measured.
        if all(trial.decode_tokens_s and not trial.failure for trial in trials):
            rows.setdefault(model.shape.tiled, [_speed(model, each, trials) for each in trials])
            reading_s = model.shape.weight_bytes / DESCRIPTIONS[bench.engine].cpu_start.bytes_s
            starts += [max(t.start_s / 2, t.start_s - reading_s) for t in trials if t.start_s]
            if swap and "cpu" not in bench.report.swap_s:
                await bench.time_a_swap(model, trials[0])
        model.path.unlink()
    speeds = tuple(row for family in rows.values() for row in family)
    return Speeds(cpu=speeds, cpu_start_s=min(starts, default=None))


async def _time_interleaved(bench: Bench, model: BenchModel, trials: list[Trial]) -> None:
    """Interleave the rounds of all the trials, so that background load affects them alike."""
    async with AsyncExitStack() as stack:
        loaded = [await stack.enter_async_context(bench.running(model, trial)) for trial in trials]
        runs = [run for run in loaded if run]
        deadline = time.monotonic() + ROUNDS_S
        for _ in range(ROUNDS):
            for run in runs:
                await bench.time_a_round(run)
            runs = [run for run in runs if not run.trial.failure]
            if time.monotonic() > deadline:
                break
        for run in runs:
            bench.measure_memory(run)


def _speed(model: BenchModel, trial: Trial, family: list[Trial]) -> CpuSpeed:
    """One trial's speeds. Decoding ignores the batch size, so take the best over all sizes."""
    launch, size = trial.launch, model.shape.active_bytes
    decode = max(each.decode_tokens_s for each in family if each.launch.repack == launch.repack)
    return CpuSpeed(
        tiled=model.shape.tiled,
        repack=launch.repack,
        ubatch=launch.ubatch,
        prefill_bytes_s=size * trial.prefill_tokens_s,
        decode_bytes_s=size * decode,
    )
