"""Tokens per second of one, two and three busy CPU engines, by how they share the cores. No Ray.

python -m benchmarks.engine_cores [MODEL.gguf] [--spin N...]
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import uvloop

from tests.support.engines import load, order_for, post, running_host
from tests.support.models import smol_gguf

ROUNDS = 3
OPENMP_DEFAULT_SPIN = 300_000
WINDOW_S = 0.5


async def tokens_per_s(engines):
    body = {"prompt": "1, 2,", "max_tokens": 1000, "ignore_eos": True, "temperature": 0}
    # The engine applies its time limit only after a new line, so the reply is made of those.
    body |= {"t_max_predict_ms": int(WINDOW_S * 1000), "logit_bias": [["\n", 100]]}
    started = time.perf_counter()
    replies = await asyncio.gather(*(post(engine, "/v1/completions", body) for engine in engines))
    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return tokens / (time.perf_counter() - started)


async def main(model, spins):
    rates = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as logs:
        async with running_host(logs) as host:

            async def three(**env):
                return [await load(host, order_for(model, spec={"env": env})) for _ in range(3)]

            roost = await three()
            cases = {"Roost, embedded": (roost, True), "Roost, fixed threads": (roost, False)}
            for spin in spins:
                cases[f"fixed threads, spin {spin}"] = (
                    await three(GOMP_SPINCOUNT=str(spin)),
                    False,
                )
            for _ in range(ROUNDS):
                for name, (engines, shared) in cases.items():
                    for count in (1, 2, 3):
                        for engine in engines:
                            host.share_cores([engine])
                        if shared:
                            host.share_cores(engines[:count])
                        rates[name][count].append(await tokens_per_s(engines[:count]))
            started = time.perf_counter()
            for turn in range(200):
                host.share_cores(roost[: 1 + turn % 2])
            call_us = (time.perf_counter() - started) / 200 * 1e6
    print(f"{'Tokens/s in all, by busy engines':36}{1:7}{2:7}{3:7}")
    for name, by_count in rates.items():
        print(f"{name:36}", *(f"{statistics.median(each):6.0f}" for each in by_count.values()))
    print(f"One change of shares: {call_us:.0f} us")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--spin", nargs="*", type=int, default=[OPENMP_DEFAULT_SPIN])
    arguments = parser.parse_args()
    uvloop.run(main(arguments.model or smol_gguf(), arguments.spin))
