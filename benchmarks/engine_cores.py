"""Tokens per second of busy CPU engines, by how they share the cores. No Ray.

python -m benchmarks.engine_cores [MODEL.gguf] [--binary LLAMA_SERVER]
"""

import argparse
import asyncio
import contextlib
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import uvloop

from fit.launch import Engine
from placement.catalogue import EngineSettings
from tests.support.engines import load, order_for, request, running_host
from tests.support.models import smol_gguf

ROUNDS = 3
WINDOW_S = 0.8
LOADS = {"1 busy": (1, False), "2 busy": (2, False), "3 busy": (3, False), "1 + other": (1, True)}
OPENMP_DEFAULT = {"GOMP_SPINCOUNT": "300000"}


async def streamed_tokens(engine):
    body = {"prompt": "1, 2, 3,", "ignore_eos": True, "temperature": 0, "stream": True}
    tokens = 0
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(WINDOW_S), request(engine, "/v1/completions", body) as response:
            async for line in response.content:
                tokens += line.startswith(b"data:")
    return tokens


async def tokens_per_s(host, engines, shared, crowded):
    """`crowded` runs another program that wants one whole core."""
    other = subprocess.Popen(["sh", "-c", "while :; do :; done" if crowded else ":"])  # noqa: ASYNC220
    try:
        host.share_cores(engines if shared else [])
        tokens = sum(await asyncio.gather(*map(streamed_tokens, engines)))
    finally:
        other.kill()
        other.wait()
        host.share_cores([])
    for engine in engines:
        while (progress := await engine.progress()) is None or progress.stage:
            pass
    return tokens / WINDOW_S


async def main(model, binary):
    rates = defaultdict(lambda: defaultdict(list))
    async with contextlib.AsyncExitStack() as stack:
        logs = stack.enter_context(tempfile.TemporaryDirectory())

        async def case(settings, env, shared):
            host = await stack.enter_async_context(running_host(logs, settings))
            order = order_for(model, spec={"env": env})
            return host, [await load(host, order) for _ in range(3)], shared

        cases = {
            "embedded, unmanaged": await case({}, OPENMP_DEFAULT, False),
            "embedded, Roost": await case({}, {}, True),
        }
        if binary:
            named = {Engine.LLAMA_CPP: EngineSettings(binary=binary)}
            cases["binary, unmanaged"] = await case(named, OPENMP_DEFAULT, False)
            cases["binary, Roost"] = await case(named, {}, True)
        for _ in range(ROUNDS):
            for column, (count, crowded) in LOADS.items():
                for name, (host, engines, shared) in cases.items():
                    rate = await tokens_per_s(host, engines[:count], shared, crowded)
                    rates[name][column].append(rate)
        host, engines, _ = cases["embedded, Roost"]
        calls_us = []
        for turn in range(100):
            started = time.perf_counter()
            host.share_cores(engines[: turn % 3])
            calls_us.append((time.perf_counter() - started) * 1e6)
            await asyncio.sleep(0.001)
    print(f"{'Tokens/s in all':22}", *(f"{column:>10}" for column in LOADS))
    for name, by_load in rates.items():
        print(f"{name:22}", *(f"{statistics.median(each):10.0f}" for each in by_load.values()))
    print(f"One change in the set of busy engines: {statistics.median(calls_us):.0f} us")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--binary", type=Path)
    arguments = parser.parse_args()
    uvloop.run(main(arguments.model or smol_gguf(), arguments.binary))
