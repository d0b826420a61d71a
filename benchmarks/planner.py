"""Time `plan_fit` on crowded clusters of three sizes, and `roost plan` as a whole process.

python -m benchmarks.planner
"""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from fit import Plan, plan_fit
from fit.snapshot import RAM
from tests.support.clusters import CONFIGS, ask, cluster, gguf, node, resident, safetensors

SIZES = [(1, 2, 5), (100, 8, 20), (1000, 8, 20)]
"""Nodes, GPUs on each, residents on each."""
BAND = (4096, 32768)
REQUESTS = {
    "8B, one GPU": ask(gguf("8b", "Q8_0"), BAND),
    "8B in vLLM, parks victims": ask(safetensors("8b"), BAND),
    "70B, split": ask(gguf("70b"), BAND),
    "70B in bf16 under llama.cpp": ask(gguf("70b", "BF16"), BAND),
    "refused: may not evict": ask(gguf("32b"), BAND, may_evict=False),
}


def crowded(nodes: int, gpus: int, residents: int):
    """24 GiB cards, each over 90% full, with residents of every size, age and demand."""
    rng = random.Random(1)
    views = []
    for number in range(nodes):
        name, held = f"n{number:04}", []
        shares = [(at % gpus, rng.uniform(1, 4)) for at in range(residents)]
        for at, (gpu, share) in enumerate(shares):
            size = rng.uniform(22, 23.4) * share / sum(s for g, s in shares if g == gpu)
            held.append(
                resident(
                    f"{name}-{at}",
                    {gpu: size, RAM: 2},
                    node=name,
                    parks_to={gpu: 0.1 * size, RAM: 2 + size} if at % 2 else None,
                    start_s=30 + size / 2 if at % 2 else None,
                    pinned=gpus > 2 and rng.random() < 0.05,
                    drain_s=rng.choice([0, 0, 0, 3]),
                    idle_s=rng.uniform(0, 600),
                    requests_per_s=rng.expovariate(50),
                )
            )
        views.append(node([24] * gpus, held, name=name, ram=64 * gpus))
    return cluster(*views)


def median_ms(call: Callable[[], object], clock: Callable[[], float], least_runs: int = 5) -> float:
    times: list[float] = []
    while len(times) < least_runs or sum(times) < 0.6:
        started = clock()
        call()
        times.append(clock() - started)
    return 1000 * median(times)


def first_plan(snapshot, request, serial=count(1)):  # noqa: B008
    """Rules that were never seen before, so that no launch sizes are kept from an earlier plan."""
    rules = replace(request.rules, min_gpu_share=0.25 + next(serial) * 1e-9)
    return plan_fit(snapshot, replace(request, rules=rules))


def time_plans() -> None:
    snapshots = [crowded(*size) for size in SIZES]
    heads = "".join(f"{f'{n * g} GPUs, {n * r} residents':>28}" for n, g, r in SIZES)
    print("Median CPU ms of a plan, and in brackets of a model's first plan; * is a refusal")
    print(f"{'':30}{heads}   last / middle")
    for label, request in REQUESTS.items():
        cells, times = "", []
        for snapshot in snapshots:
            mark = " " if isinstance(plan_fit(snapshot, request), Plan) else "*"
            again_ms, first_ms = (
                median_ms(partial(call, snapshot, request), time.process_time)
                for call in (plan_fit, first_plan)
            )
            cells += f"{f'{again_ms:.2f} ({first_ms:.2f}){mark}':>28}"
            times.append(again_ms)
        print(f"{label:30}{cells}{times[2] / times[1]:>15.1f}x")


def time_the_command() -> None:
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for size in ("3b", "8b"):
            (folder / size).mkdir()
            (folder / size / "config.json").write_text(json.dumps(CONFIGS[size]))
        (folder / "models.yaml").write_text("models: {old: {source: 3b}, new: {source: 8b}}")
        (folder / "hardware.yaml").write_text(
            "nodes: [{name: a, ram: 64GiB, gpus: [24GiB, 16GiB],"
            " running: [{model: old, gpus: [0]}]}]"
        )
        # With bytecode cached, as after `pip install`.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": temporary}
        run = partial(subprocess.run, cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)
        plan = [sys.executable, "-m", "roost", "plan", "new", "--hardware", "hardware.yaml"]
        plan_ms, bare_ms = (
            median_ms(partial(run, command), time.perf_counter, least_runs=11)
            for command in (plan, [sys.executable, "-c", ""])
        )
    print(f"\nroost plan --hardware: {plan_ms:.0f} ms, where a bare Python takes {bare_ms:.0f} ms")


if __name__ == "__main__":
    time_plans()
    time_the_command()
