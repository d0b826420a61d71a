"""A real engine through Roost beside the same engine alone, and the cost of a parked model.

The model is SmolLM2-135M-Instruct as Q8_0, on the CPU.
"""

import argparse
import asyncio
import json
import operator
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import aiohttp
import psutil
import uvloop

from fit.units import MiB
from tests.support.models import smol_gguf
from tests.support.running import Roost, eventually

WORDS = "river stone king ship garden winter horse bridge storm city forest letter".split()  # noqa: SIM905
ONE_READY_AND_ONE_PARKED = 360 * MiB
TOKENS = 64


async def stream(session, model, messages, tokens):
    """Seconds to the first token."""
    body = {"model": model, "messages": messages, "max_tokens": tokens, "stream": True}
    began, first_s = time.perf_counter(), None
    options = {"temperature": 0, "ignore_eos": True}
    async with session.post("/v1/chat/completions", data=json.dumps(body | options)) as reply:
        assert reply.status == 200, await reply.text()
        async for chunk in reply.content.iter_any():
            if first_s is None and b'"content":"' in chunk:
                first_s = time.perf_counter() - began
    return first_s


def user(text):
    return {"role": "user", "content": text}


async def throughput(roost, rounds):
    """Tokens a second, from rounds that alternate between the two ways to one process."""
    roost.chat("a")
    engine = psutil.Process(roost.instances("a")[0]["pid"])
    (path,) = {c.laddr for c in engine.net_connections("unix") if c.laddr.endswith(".sock")}
    # llama.cpp often drops a connection that is reused straight after a stream.
    connector = aiohttp.UnixConnector(path, force_close=True)
    bare = aiohttp.ClientSession("http://localhost", connector=connector)
    async with bare, aiohttp.ClientSession(roost.url) as through:
        for streams in (1, 8):
            rates = {bare: [], through: []}
            for number in range(rounds):
                for session in (bare, through) if number % 2 else (through, bare):
                    began = time.perf_counter()
                    prompts = ([user(f"Tell story {n}.")] for n in range(streams))
                    await asyncio.gather(*(stream(session, "a", p, TOKENS) for p in prompts))
                    rates[session].append(streams * TOKENS / (time.perf_counter() - began))
            alone, relayed = map(statistics.median, rates.values())
            ratios = map(operator.truediv, rates[through], rates[bare])
            quartiles = ", ".join(f"{ratio:.1%}" for ratio in statistics.quantiles(ratios))
            print(f"{streams} at once: {relayed:.0f} of {alone:.0f} tokens/s", end="; ")
            print(f"quartiles of the rounds' ratios: {quartiles}")


async def parking(roost, rounds):
    """Each visit to a model is two turns: one that finds it parked, and one that finds it warm."""
    rng = random.Random()
    talks = {name: [user(" ".join(rng.choices(WORDS, k=1200)))] for name in "ab"}
    first, parked, warm = [], [], []
    async with aiohttp.ClientSession(roost.url) as session:
        for name, talk in talks.items():
            first.append(await stream(session, name, talk, 1))
        for _ in range(rounds):
            for name, talk in talks.items():
                eventually(partial(roost.instances, name, "parked"), timeout_s=2)
                for times in (parked, warm):
                    talk += [{"role": "assistant", "content": "Yes."}, user(rng.choice(WORDS))]
                    times.append(await stream(session, name, talk, 1))
    first_ms, parked_ms, warm_ms = (statistics.median(t) * 1000 for t in (first, parked, warm))
    print(f"first turn {first_ms:.0f} ms, parked {parked_ms:.1f} ms, warm {warm_ms:.1f} ms")
    print(f"parked: {first_ms / parked_ms:.0f} times faster than a first turn, ", end="")
    extra_s = statistics.median(cold - hot for cold, hot in zip(parked, warm, strict=True))
    print(f"{extra_s * 1000:.1f} ms over the warm turn that follows it")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["throughput", "parking"])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    model = {"source": str(smol_gguf()), "context": 2048, "device": "cpu"}
    with tempfile.TemporaryDirectory() as scratch:
        if args.what == "throughput":
            roost = Roost(Path(scratch), {"models": {"a": model | {"slots": 8, "context": 4096}}})
        else:
            catalogue = {"models": dict.fromkeys("ab", model)}
            roost = Roost(Path(scratch), catalogue, "--ram", str(ONE_READY_AND_ONE_PARKED))
        with roost:
            uvloop.run((throughput if args.what == "throughput" else parking)(roost, args.rounds))


if __name__ == "__main__":
    main()
