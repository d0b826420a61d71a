"""How fast the simulator runs, on a trace and on one ten times as long.

python -m benchmarks.simulator [--requests N]
"""

import argparse
import time

from placement.simulator import simulate, workloads

CASES = {
    "all fit: 8 models on 2 H100, 3 requests/s": (8, ["H100"] * 2, 3.0, "llama-3.1-8b"),
    "parking: 12 vLLM models on 2 H100, 5 requests/s": (12, ["H100"] * 2, 5.0, "llama-3.1-8b"),
    "restarts: 6 llama.cpp models on a 4090, 1 request/s": (
        *(6, ["RTX 4090"], 1.0),
        "llama-3.1-8b:Q4_K_M",
    ),
}


def measure(case: str, requests: int) -> float:
    count, gpus, per_s, shape = CASES[case]
    spec = {"source": f"named:{shape}", "context": 8192, "slots": 32}
    models = {f"m{at}": spec for at in range(count)}
    hardware = {"nodes": [{"name": "a", "ram": "512GiB", "gpus": gpus}]}
    trace = workloads.skewed(list(models), requests, per_s, skew=1.5)
    began = time.process_time()
    summary = simulate(
        {"models": models, "policy": {"queue_timeout": "1h"}}, hardware, trace
    ).summary()
    took_s = time.process_time() - began
    print(
        f"  {requests:7,} requests  {summary['loads']:5,} loads  {summary['wakes']:5,} wakes  "
        f"{summary['failures']} failed  {took_s:5.1f} s of CPU"
    )
    return took_s


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--case", default="", help="only the cases that begin with this")
    args = parser.parse_args()
    for name in CASES:
        if name.startswith(args.case):
            print(name)
            short_s, long_s = measure(name, args.requests // 10), measure(name, args.requests)
            print(f"  ten times the requests took {long_s / short_s:.1f} times as long")
