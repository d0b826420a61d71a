"""The GPUs' trials: a plain launch on each kind of card, then each way to place a model."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any, NamedTuple

from fit.engines import DESCRIPTIONS
from fit.gpu_pace import GPU_STEP_S
from fit.snapshot import GpuSpeed, Pool, Speeds
from placement.hardware.standins import SHAPES
from serve_apps.selftest.bench import Bench, BenchModel
from serve_apps.selftest.report import Trial

TRIALS_S = 200.0
"""No further trial begins after this long."""
ROUNDS = 3
CONTEXT = 8192


class Case(NamedTuple):
    standin: str
    layers: int
    settings: dict[str, Any]
    cards: int = 1


PLAIN = Case("llama3.2-3b", 28, {})
"""The only case that has real weight data, and the only one whose speed the planner uses."""
OTHERS = (
    Case("llama3.1-8b", 8, {"kv_type": "q8_0"}),
    Case("llama3.1-8b", 8, {"flash_attn": False}),
    Case("llama3.1-8b", 8, {"gpu_layers": (5,)}),
    Case("llama3.1-8b", 8, {"gpu_layers": (3, 6)}, cards=2),
    Case("qwen3-30b-a3b", 4, {"cpu_moe": 2}),
    Case("gemma3-12b", 6, {}),
    Case("deepseek-v2-lite", 4, {}),
    Case("qwen3.5-9b", 4, {}),
)


async def measure_gpus(bench: Bench, gpus: Sequence[Pool]) -> Speeds:
    roomiest = sorted(gpus, key=lambda gpu: -(gpu.free_bytes or 0))
    deadline = time.monotonic() + TRIALS_S
    plain: list[tuple[BenchModel, Trial]] = []
    for case, cards in _cases(roomiest):
        shape = replace(SHAPES[case.standin], layers=case.layers)
        model = bench.model(f"{case.standin}-{case.layers}", shape, fill=case is PLAIN)
        whole = (DESCRIPTIONS[bench.engine].all_layers(model.shape),)
        trial = bench.trial(model, cards, context=CONTEXT, **{"gpu_layers": whole} | case.settings)
        bench.report.trials.append(trial)
        if time.monotonic() > deadline:
            trial.skipped = "the time ran out"
            continue
        bench.say(f"Measuring {case.standin} on {' and '.join(trial.gpus)}")
        async with bench.running(model, trial, cards) as run:
            for _ in range(ROUNDS if case is PLAIN else 1):
                if run and not trial.failure:
                    await bench.time_a_round(run)
            if run is None or trial.failure:
                continue
            bench.measure_memory(run)
        if case is PLAIN:
            plain.append((model, trial))
            if "gpu" not in bench.report.swap_s:
                await bench.time_a_swap(model, trial, cards)
    speeds = tuple(_speed(model, trial, bench.report.trials) for model, trial in plain)
    rate = DESCRIPTIONS[bench.engine].gpu_start.bytes_s
    starts = [
        max(trial.start_s / 2, trial.start_s - model.shape.weight_bytes / rate)
        for model, trial in plain
        if trial.start_s
    ]
    return Speeds(gpus=speeds, gpu_start_s=min(starts, default=None))


def _cases(roomiest: Sequence[Pool]) -> Iterator[tuple[Case, Sequence[Pool]]]:
    for name in dict.fromkeys(gpu.name for gpu in roomiest):
        yield PLAIN, [next(gpu for gpu in roomiest if gpu.name == name)]
    # A process can use only one MIG instance.
    joinable = [gpu for gpu in roomiest if not gpu.key.startswith("MIG-")]
    for case in OTHERS:
        if len(cards := (joinable if case.cards > 1 else roomiest)[: case.cards]) == case.cards:
            yield case, cards


def _speed(model: BenchModel, trial: Trial, trials: Sequence[Trial]) -> GpuSpeed:
    """One card's speeds, and the memory that it takes beyond the estimates.

    That excess is the median over the trials, so that one wrong estimate is not absorbed into it.
    """
    size, token_s = model.shape.active_bytes, 1 / trial.decode_tokens_s
    cards = [each.memory[0] for each in trials if each.gpus == trial.gpus and each.memory]
    excesses = [c.measured_bytes - c.estimate_bytes for c in cards if c.measured_bytes is not None]
    return GpuSpeed(
        name=trial.gpus[0],
        prefill_bytes_s=size * trial.prefill_tokens_s,
        decode_bytes_s=size / max(token_s / 2, token_s - GPU_STEP_S),
        excess_bytes=max(0, median_low(excesses or [0])),
    )
