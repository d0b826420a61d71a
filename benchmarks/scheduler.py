"""Can one core run the scheduler for 1,000 nodes and 10,000 models?

    python -m benchmarks.scheduler [--nodes N] [--seconds S] [--cold-per-s R]

Real node machines in the simulator answer the scheduler's orders and report once a second. Each
node starts with eight models, which fill its two cards, and ten times as many models as nodes are
listed. Only the scheduler's own steps, and the unpickling of its events, are timed.
"""

import argparse
import gc
import pickle
import time
from collections import defaultdict
from dataclasses import replace
from random import Random

from fit import FitRequest, Plan, Snapshot, plan_fit
from placement.scheduler.events import SchedulerEvent
from placement.scheduler.machine import Scheduler
from placement.simulator import Arrival
from placement.simulator.cluster.world import World
from placement.simulator.experiment import setting_of
from placement.simulator.setting import Setting

MODELS_PER_NODE = 10
RESIDENTS_PER_GPU = 4
WARM_UP_S = 2.0


def full_cluster(nodes: int) -> Setting:
    spec = {"source": "named:llama-3.1-8b:Q4_K_M", "context": 4096, "prompt_cache": 0}
    setting = setting_of(
        {"models": {f"m{at}": spec for at in range(nodes * MODELS_PER_NODE)}},
        {"nodes": [{"name": "n", "count": nodes, "ram": "256GiB", "gpus": ["24GiB", "24GiB"]}]},
    )
    names, resident = iter(setting.catalogue.models), []
    request = FitRequest(
        model="m0",
        shapes=setting.inspections["m0"].shapes,
        rules=setting.catalogue.models["m0"].rules,
    )
    for node in setting.nodes:
        for gpu in node.gpus:
            plan = plan_fit(Snapshot(nodes=(replace(node, gpus=(gpu,)),)), request)
            assert isinstance(plan, Plan)
            resident += [
                replace(plan.placement, model=next(names)) for _ in range(RESIDENTS_PER_GPU)
            ]
    return replace(setting, resident=resident)


def measure(nodes: int, seconds: float, cold_per_s: float) -> None:
    setting = full_cluster(nodes)
    world = World(setting)
    world.run_until(WARM_UP_S)
    scheduler = world.controller.scheduler
    assert scheduler is not None
    spent: defaultdict[str, list[float]] = defaultdict(list)

    def timed(now: float, event: SchedulerEvent) -> list:
        message = pickle.dumps(event)
        began = time.process_time()
        event = pickle.loads(message)
        read = time.process_time()
        commands = Scheduler.step(scheduler, now, event)
        spent[type(event).__name__].append(time.process_time() - read)
        spent["unpickling"].append(read - began)
        return commands

    scheduler.step = timed
    gc.freeze()  # The simulated nodes' objects would not be in a controller's heap.
    absent = list(setting.catalogue.models)[len(setting.resident) :]
    wanted = Random(0).choices(absent, k=int(seconds * cold_per_s))
    requests = world.play(
        Arrival(WARM_UP_S + at / cold_per_s, model, 100, 20) for at, model in enumerate(wanted)
    )
    elapsed_s = world.clock.now - WARM_UP_S
    failures = sum(request.error is not None for request in requests)
    print(
        f"{nodes:,} nodes, {len(setting.catalogue.models):,} models, {len(setting.resident):,} "
        f"instances; {len(requests)} cold requests in {elapsed_s:.0f} s, {failures} failed"
    )
    for name, times in sorted(spent.items(), key=lambda item: -sum(item[1])):
        print(
            f"  {name:15} {len(times):7,} events  mean {1000 * sum(times) / len(times):7.3f} ms  "
            f"longest {1000 * max(times):6.1f} ms  {sum(times) / elapsed_s:6.1%} of a core"
        )
    print(f"  in all {sum(map(sum, spent.values())) / elapsed_s:.0%} of one core")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--cold-per-s", type=float, default=20)
    args = parser.parse_args()
    for count in args.nodes:
        measure(count, args.seconds, args.cold_per_s)
