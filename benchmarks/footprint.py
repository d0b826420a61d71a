"""How long `roost serve` takes to be ready, and what it holds and burns when idle."""

import tempfile
import time
from pathlib import Path

from fit.units import MiB
from tests.support.models import smol_gguf
from tests.support.running import Roost

SETTLE_S, IDLE_S = 4, 15


def cpu_s(process):
    return sum(process.cpu_times()[:2])


def main():
    catalogue = {"models": {"smol": {"source": str(smol_gguf()), "device": "any"}}}
    with tempfile.TemporaryDirectory() as scratch:
        roost, began = Roost(Path(scratch), catalogue), time.perf_counter()
        with roost:
            print(f"ready in {time.perf_counter() - began:.1f} s")
            time.sleep(SETTLE_S)
            before = {process: cpu_s(process) for process in roost.processes()}
            time.sleep(IDLE_S)
            rows = {}
            for process, used_s in before.items():
                memory = process.memory_full_info()
                share = (cpu_s(process) - used_s) / IDLE_S * 100
                name = f"{process.name()[:30]} {process.pid}"
                rows[name] = (used_s, share, memory.pss / MiB, memory.rss / MiB)
    rows["all"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    print(f"{'':40}{'start CPU s':>12}{'idle CPU %':>12}{'PSS MiB':>12}{'RSS MiB':>12}")
    for name, figures in rows.items():
        print(f"{name:40}" + "".join(f"{figure:12.1f}" for figure in figures))


if __name__ == "__main__":
    main()
