"""Roost against a byte-counting LRU under memory pressure, in the simulator.

    python -m benchmarks.simulated_policies [--trace TRACE.csv [--repeat N]] [--seed N]

A given trace may name any models. Each model gets a vLLM shape by its place in name order.
"""

import argparse
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean

from placement.simulator import read_trace, simulate, workloads
from placement.simulator.results import assumptions

SMALL = ("llama-3.1-8b", "qwen2.5-7b", "llama-3.2-3b", "qwen3-8b")
MIXED = (*SMALL, "qwen3-14b")
POLICIES = ("lru", "roost-no-parking", "roost")


def names(count):
    return [f"m{at:02}" for at in range(count)]


def generated(seed):
    """Each about an hour long."""
    skewed, options = workloads.skewed, {"seed": seed}
    yield "skewed, 20 models", skewed(names(20), 1800, 0.5, **options), MIXED, "H100", 2
    yield "skewed, 12 models", skewed(names(12), 900, 0.25, skew=1.3, **options), SMALL, "4090", 3
    shifting = skewed(names(12), 1200, 0.33, shift_every_s=900, **options)
    yield "shifting, 12 models", shifting, MIXED, "A100", 1
    scan = workloads.hot_and_scan(names(10), 1200, 0.33, **options)
    yield "hot and scan, 10 models", scan, MIXED, "H100", 1
    agents = workloads.agent_bursts(names(12), 720, 0.2, gap_s=3.0, **options)
    yield "agent bursts, 12 models", agents, MIXED, "H100", 1
    talks = workloads.conversations(names(12), 900, 0.25, **options)
    yield "conversations, 12 models", talks, SMALL, "4090", 4


def given(path, repeat):
    once = read_trace(path)
    period_s = once[-1].time_s
    trace = [row._replace(time_s=row.time_s + n * period_s) for n in range(repeat) for row in once]
    for shapes, gpu, count in (
        (MIXED, "H100", 2),
        (MIXED, "H100", 4),
        (SMALL, "4090", 4),
        (SMALL, "4090", 8),
    ):
        yield path.stem, trace, shapes, gpu, count


def compare(label, trace, shapes, gpu, count):
    """Prints a row. Returns the gains in mean wait, then the ratios of p99."""
    models = {
        name: {"source": f"named:{shape}", "context": 8192, "slots": 32}
        for name, shape in zip(sorted({row.model for row in trace}), cycle(shapes), strict=False)
    }
    # No request may time out, or a policy could shorten its tail by failing it.
    config = {"models": models, "policy": {"queue_timeout": "1h"}}
    hardware = {"nodes": [{"name": "a", "ram": "512GiB", "gpus": [gpu] * count}]}
    results = [simulate(config, hardware, trace, policy=policy) for policy in POLICIES]
    assert not any(result.failures for result in results)
    lru, *ours = (result.wait for result in results)
    cells = [f"{lru['mean']:.1f} / {lru['p99']:.0f}"]
    cells += [f"{w['mean']:.1f} / {w['p99']:.0f} ({lru['mean'] / w['mean']:.2f}x)" for w in ours]
    print(f"| {label} | {count} x {gpu} | {' | '.join(cells)} |", flush=True)
    return [lru["mean"] / w["mean"] for w in ours] + [w["p99"] / lru["p99"] for w in ours]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trace", type=Path, help="default: generated traces")
    parser.add_argument("--repeat", type=int, default=1, help="play the trace end to end N times")
    parser.add_argument("--seed", type=int, default=1000)
    args = parser.parse_args()
    print("Simulated wait in seconds, mean / p99 (gain in the mean)\n")
    print(f"| Trace | GPUs | {' | '.join(POLICIES)} |\n{'| --- ' * 5}|")
    rows = [
        compare(*case)
        for case in (given(args.trace, args.repeat) if args.trace else generated(args.seed))
    ]
    unparked, parked, unparked_p99, parked_p99 = map(geometric_mean, zip(*rows, strict=True))
    print(
        f"\nGeometric means against lru: mean wait {unparked:.2f}x lower without parking and "
        f"{parked:.2f}x with it; p99 {unparked_p99:.2f} and {parked_p99:.2f} of lru's.\n"
    )
    print(*assumptions(), sep="\n")
