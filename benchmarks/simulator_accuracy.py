"""The simulator against Roost's real runs of `benchmarks.peers`.

    python -m benchmarks.simulator_accuracy FOLDER [--results FILE] [--limit 3.5GiB]

FOLDER is that of the real runs, and ROOST_HOME the one that they used. The same workload code, with
the same seeds, is played on the simulator. No figure is taken from the real runs' results: speeds
are those of `roost selftest`, and the disk's is measured here by reading a model's file.
"""

import argparse
import asyncio
import json
import os
import selectors
import statistics
import time
from dataclasses import replace
from itertools import takewhile
from operator import eq
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from benchmarks.peers import workloads
from benchmarks.peers.systems import CONTEXT, Setup
from benchmarks.replay import Result, summary
from fit import Snapshot
from placement.config.quantities import parse_size
from placement.hardware.file import Hardware
from placement.simulator.cluster.world import World
from placement.simulator.experiment import setting_of
from placement.simulator.requests import Arrival, SimulatedRequest
from serve_apps.engines.registry import discover

POLICIES = {"Roost": {}, "Roost, no parking": {"parking": False}}
FIGURES = {"mean_s": "First token", "whole_mean_s": "Whole answer"}
OWN_RAM = "520MiB"
"""Ray's and Roost's own, from `benchmarks.footprint`. It counts towards the limit."""
TOLERANCE = 0.25


class WorldSelector(selectors.SelectSelector):
    """Where an event loop would sleep, this runs the world, until a request ends or time is up."""

    def __init__(self, world):
        super().__init__()
        self.world, self.awaited = world, {}

    def select(self, timeout=None):
        clock = self.world.clock
        until = float("inf") if timeout is None else clock.now + timeout
        while clock.next_at <= until:
            clock.advance()
            if ended := [request for request in self.awaited if request.ended_at is not None]:
                for request in ended:
                    self.awaited.pop(request).set()
                return []
        clock.now = until
        return []


class WorldLoop(asyncio.SelectorEventLoop):
    def __init__(self, world):
        self.selector = WorldSelector(world)
        super().__init__(self.selector)

    def time(self):
        return self.selector.world.clock.now


class SimulatedClient(workloads.Client):
    """`session` is the last prompt to each model, from which a prompt cache's hit follows."""

    def chat(self, model, messages, tokens, due=None):
        turns = (f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
        return self.ask(model, "".join(turns) + "<|im_start|>assistant\n", tokens, due)

    def unbounded(self, model, messages, tokens, limit=None):
        return self.chat(model, messages, tokens)

    def embed(self, text):
        return self.ask(workloads.EMBEDDER, text.split(), 0, None)

    async def ask(self, model, prompt, tokens, due):
        """The stand-ins read each character as a token, those of the chat template included."""
        loop = asyncio.get_running_loop()
        world, due = loop.selector.world, due or loop.time()
        await asyncio.sleep(due - loop.time())
        shared = sum(takewhile(bool, map(eq, prompt, self.session.get(model, ""))))
        self.session[model] = prompt
        request = SimulatedRequest(
            Arrival(due, model, len(prompt), tokens, model), shared_tokens=shared
        )
        ended = loop.selector.awaited[request] = asyncio.Event()
        world.gateway.arrive(request)
        try:
            await ended.wait()
        finally:
            for host in world.nodes.values():
                for attempt in [
                    attempt
                    for attempt in host.traffic.attempts.values()
                    if attempt.request is request
                ]:
                    host.traffic.cancel(attempt.number, "client_left", "")
        first_s = (request.first_token_at or request.ended_at) - due
        return Result(first_s, request.ended_at - due, error=request.error)


async def play(names, seed):
    """As `benchmarks.peers.play` does."""
    prompts = {}
    await asyncio.sleep(-asyncio.get_running_loop().time())
    client = SimulatedClient(prompts, seed)
    await client.embed(workloads.EMBEDDER)
    for model in workloads.MODELS:
        await client.chat(model, [client.say(1)], 1)
    return {
        name: summary(await workloads.WORKLOADS[name](SimulatedClient(prompts, f"{seed} {name}")))
        for name in names
    }


def simulated(setup, machine, policy, names, seed):
    models = {m: {"source": str(setup.model(m)), "context": CONTEXT} for m in workloads.MODELS}
    models[workloads.EMBEDDER] = {"source": str(setup.model(workloads.EMBEDDER))}
    loop = WorldLoop(World(setting_of({"models": models, "policy": policy}, machine)))
    with (
        mock.patch.object(workloads, "time", SimpleNamespace(monotonic=loop.time)),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        return runner.run(play(names, seed))


def this_machine(setup):
    cores = len(os.sched_getaffinity(0))
    node = {"name": "a", "ram": setup.limit_bytes, "foreign": OWN_RAM, "cores": cores}
    [view] = Hardware(nodes=[node]).views()
    disk_bytes_s = statistics.median(read_speed(setup.model(name)) for name in workloads.MODELS)
    print(f"The disk reads {disk_bytes_s / 2**30:.2f} GiB/s.\n")
    return Snapshot(nodes=(replace(view, engines=discover({}), disk_bytes_s=disk_bytes_s),))


def read_speed(path):
    """As `read_ahead` reads it, with none of it in the page cache."""
    with path.open("rb") as file, Path(os.devnull).open("wb") as sink:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began = time.monotonic()
        while os.sendfile(sink.fileno(), file.fileno(), None, 2**30):
            pass
        return path.stat().st_size / (time.monotonic() - began)


def main(setup, results):
    runs = {}
    for row in map(json.loads, results.read_text().splitlines()):
        if row["system"] in POLICIES:
            runs.setdefault((row["system"], row["seed"]), {})[row["workload"]] = row
    machine, pairs = this_machine(setup), {}
    for (system, seed), real in runs.items():
        for name, figures in simulated(setup, machine, POLICIES[system], real, seed).items():
            pairs.setdefault((system, name), []).append((real[name], figures))
    print(f"| System | Workload | Runs | {' | '.join(FIGURES.values())} |\n{'| --- ' * 5}|")
    errors = []
    for (system, name), both in pairs.items():
        cells = []
        for key in FIGURES:
            real_s, ours_s = (statistics.fmean(pair[at][key] for pair in both) for at in (0, 1))
            errors.append(ours_s / real_s - 1)
            cells.append(f"{real_s:.2f} / {ours_s:.2f} ({errors[-1]:+.0%})")
        print(f"| {system} | {name} | {len(both)} | {' | '.join(cells)} |")
    within = sum(abs(error) <= TOLERANCE for error in errors)
    print(
        f"\nMean seconds, real / simulated. {within} of {len(errors)} are within {TOLERANCE:.0%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="that of `benchmarks.peers`")
    parser.add_argument("--results", type=Path, help="default: FOLDER/results.jsonl")
    parser.add_argument("--limit", type=parse_size, default="3.5GiB")
    args = parser.parse_args()
    main(
        Setup(args.folder.absolute(), "", args.limit), args.results or args.folder / "results.jsonl"
    )
