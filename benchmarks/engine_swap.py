"""What a start, a park and a wake cost one llama.cpp engine, in time and in memory. No Ray.

    python -m benchmarks.engine_swap [MODEL.gguf] [--gpu UUID]

With `--gpu` it times a restart from the page cache beside the driver's process checkpoint, which
needs NVIDIA's `cuda-checkpoint` on the PATH: the two ways in which a GPU engine could return.
"""

import argparse
import asyncio
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import uvloop

from fit.units import MiB
from placement.probes import Prober
from tests.support.engines import CHAT, chat, load, order_for, post, rss_bytes, running_host
from tests.support.models import smol_gguf
from tests.support.standins import shape_of

ROUNDS = 7
figures = defaultdict(list)


def story(name):
    return " ".join(f"{name} {number} carried {number * 7} crates." for number in range(45))


async def timed(name, work):
    started = time.perf_counter()
    result = await work
    figures[f"{name}, ms"].append((time.perf_counter() - started) * 1000)
    return result


def first_token(engine, text):
    return post(engine, CHAT, chat(text, 1))


async def stop(engine):
    engine.kill()
    await engine.exited()


async def cold_start(host, order):
    engine = await load(host, order)
    await first_token(engine, "Hello")
    return engine


async def starts(host, order, spare):
    host.keep_spare(spare)
    await asyncio.sleep(0.25)
    name = f"start to first token, {'with' if spare else 'no'} spare"
    engine = await timed(name, cold_start(host, order))
    host.keep_spare(False)
    figures["RSS ready, MiB"].append(rss_bytes(engine.pid) / MiB)
    return engine


async def on_cpu(host, order):
    for _ in range(ROUNDS):
        await stop(await starts(host, order, spare=False))
        engine = await starts(host, order, spare=True)
        await engine.park()
        figures["RSS parked, MiB"].append(rss_bytes(engine.pid) / MiB)
        await stop(engine)

    engines = {name: await load(host, order) for name in ("Ship", "Barge")}
    for name, engine in engines.items():
        reply = await timed("long conversation, first turn", first_token(engine, story(name)))
        figures["long conversation, tokens"].append(reply["usage"]["prompt_tokens"])
    (name, engine), (other_name, other) = engines.items()
    await engine.park()
    await asyncio.sleep(1)  # A quiet moment, in which the host moves the weights to huge pages.

    async def swap():
        await timed("park", other.park())
        await timed("wake", engine.wake())
        await first_token(engine, story(name))

    for _ in range(3 * ROUNDS):
        await timed("long conversation, after a park and a wake", swap())
        figures["RSS parked with it, MiB"].append(rss_bytes(other.pid) / MiB)
        await timed("long conversation, warm", first_token(engine, story(name)))
        name, engine, other_name, other = other_name, other, name, engine


async def on_gpu(host, order, gpu):
    async def toggle():
        command = ("cuda-checkpoint", "--toggle", "--pid", str(engine.pid))
        if await (await asyncio.create_subprocess_exec(*command)).wait():
            raise SystemExit("cuda-checkpoint failed")

    def note_memory(state):
        free_bytes = next(pool.free_bytes for pool in prober.sample({}).gpus if pool.key == gpu)
        figures[f"GPU free, {state}, MiB"].append(free_bytes / MiB)
        figures[f"RSS, {state}, MiB"].append(rss_bytes(engine.pid) / MiB)

    prober = Prober(None)
    for _ in range(ROUNDS):
        engine = await starts(host, order, spare=False)
        await timed("warm first token", first_token(engine, "Hello"))
        note_memory("ready")
        if shutil.which("cuda-checkpoint"):
            await timed("checkpoint", toggle())
            note_memory("checkpointed")
            await timed("restore", toggle())
            await timed("first token after it", first_token(engine, "Hello"))
        await timed("stop", stop(engine))


async def main(model, gpu):
    with tempfile.TemporaryDirectory() as logs:
        async with running_host(logs) as host:
            if gpu:
                layers = (shape_of(model).layers + 1,)
                await on_gpu(host, order_for(model, slots=1, gpus=[gpu], gpu_layers=layers), gpu)
            else:
                await on_cpu(host, order_for(model, slots=1))
    for name, values in figures.items():
        print(f"{name:50}{statistics.median(values):9.1f}   (most {max(values):.1f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--gpu", metavar="UUID")
    arguments = parser.parse_args()
    uvloop.run(main(arguments.model or smol_gguf(), arguments.gpu))
