"""A live Roost under steady traffic while its engines are killed and frozen at random.

More models are asked for than fit under the cap, in every dialect, and some clients leave early.
Exits with 1 unless every request ended exactly once, the cap held, no process was orphaned, and
the gateway's and the controller's memory stayed flat. SIGTERM ends it early, with its figures.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from fit.units import MiB
from tests.support.models import smol_gguf
from tests.support.running import PeakRss, Roost, alive, eventually
from tests.support.standins import write_standin
from tests.support.traffic import PROMPT, chat_body, files_with_canary

CAP_BYTES = 500 * MiB
STALL_S = 5
REQUEST_LIMIT_S = 180
"""A request that takes longer has hung."""
FLAT_BYTES = 8 * MiB
FRAME_EVENTS = 8
"""The most events in a stream that carry no token."""
CLOSING = {
    "/v1/chat/completions": b"data: [DONE]",
    "/v1/completions": b"data: [DONE]",
    "/v1/responses": b'"usage":',
    "/v1/messages": b"event: message_stop",
}
FAULT_CODES = {"engine_failed", "engine_stalled", "load_failed"}
"""What a kill or a freeze may rightly cause."""
ENOUGH = threading.Event()
WEIGHTS = {"smol-a": 2, "smol-b": 1, "tiny-a": 6, "tiny-b": 4, "tiny-c": 2, "tiny-d": 1}


def catalogue(folder):
    tiny = write_standin("tiny", folder / "tiny.gguf", fill=True)
    args = {"threads": 1, "ignore-eos": True}
    # The bias keeps the stand-in's random weights from writing broken UTF-8.
    kinds = {
        "smol": {"source": str(smol_gguf()), "args": args},
        "tiny": {"source": str(tiny), "args": args | {"logit-bias": "300+100"}},
    }
    models = {name: kinds[name[:4]] | {"device": "cpu", "context": 1024} for name in WEIGHTS}
    return {"models": models, "policy": {"stall_timeout": STALL_S}}


class Soak:
    def __init__(self, roost, seed):
        self.roost, self.rng = roost, random.Random(seed)
        self.runner, self.controller = roost.titled("Runner"), roost.titled("::Controller")
        self.endings, self.faults = Counter(), Counter()
        self.seconds = self.sent = self.most_strays = 0
        self.ok_s, self.stalled_s, self.memory = [], [], []
        self._unexplained = set()

    async def run(self, seconds, rate, fault_s):
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(self.roost.url, connector=connector) as self.session:
            helpers = [asyncio.create_task(work) for work in (self.disturb(fault_s), self.watch())]
            began = time.monotonic()
            async with asyncio.TaskGroup() as requests:
                while self.seconds < seconds and not ENOUGH.is_set():
                    requests.create_task(self.request())
                    await asyncio.sleep(self.rng.expovariate(rate))
                    self.seconds = time.monotonic() - began
                for helper in helpers:
                    if not helper.cancel():
                        helper.result()

    async def request(self):
        rng, self.sent = self.rng, self.sent + 1
        (model,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        path, stream = rng.choice(list(CLOSING)), rng.random() < 0.7
        tokens = rng.randint(4, 48) if model.startswith("smol") else rng.randint(16, 200)
        body = chat_body(model, max_tokens=tokens)
        if path == "/v1/completions":
            body = {"model": model, "prompt": PROMPT, "max_tokens": tokens}
        elif path == "/v1/responses":
            body = {"model": model, "input": PROMPT, "max_output_tokens": tokens}
        leaves = rng.random() < 0.1
        try:
            async with asyncio.timeout(rng.uniform(0.02, 0.3) if leaves else REQUEST_LIMIT_S):
                ending = await self.answer(path, body | {"stream": stream}, tokens)
        except TimeoutError:
            ending = "client left" if leaves else "WRONG: hung"
        except (aiohttp.ClientError, ValueError) as error:
            ending = f"WRONG: {type(error).__name__}"
        self.endings[ending] += 1

    async def answer(self, path, body, tokens):
        began = last_at = time.monotonic()
        content, gap_s = b"", 0.0
        async with self.session.post(path, json=body) as response:
            async for chunk in response.content.iter_any():
                gap_s = time.monotonic() - last_at if content else 0.0
                content, last_at = content + chunk, time.monotonic()
        errors = re.findall(rb'"error":\{.*"code":"(\w+)"', content)
        closings = content.count(CLOSING[path]) if body["stream"] else int(not errors)
        if len(errors) + closings != 1:
            return f"WRONG: {len(errors)} errors and {closings} closing events"
        if errors:
            code, where = errors[0].decode(), "in its stream" if response.ok else "as its status"
            if code == "engine_stalled" and response.ok:
                self.stalled_s.append(gap_s)
            return f"{code} {where}" if code in FAULT_CODES else f"WRONG: {code}"
        # A retry that repeated output, or an answer cut short, would change the count.
        written = re.findall(rb'"(?:predicted_n|output_tokens)":(\d+)', content)[-1:]
        if written != [b"%d" % tokens] or content.count(b"\n\n") > tokens + FRAME_EVENTS:
            return "WRONG: output of another length"
        self.ok_s.append(time.monotonic() - began)
        return "ok"

    async def status(self):
        async with self.session.get("/roost/status") as response:
            return await response.json()

    async def disturb(self, fault_s):
        """Engines in any state are hit, and working ones most."""
        while True:
            await asyncio.sleep(self.rng.expovariate(1 / fault_s))
            engines = [i for i in (await self.status())["instances"] if i["pid"]]
            ours = {child.pid: child for child in self.runner.children()}
            if not (engines := [i for i in engines if i["pid"] in ours]):
                continue
            (victim,) = self.rng.choices(engines, [1 + 8 * bool(i["running"]) for i in engines])
            verb = self.rng.choice(["kill", "suspend"])
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(ours[victim["pid"]], verb)()
                self.faults[f"{verb} {'busy' if victim['running'] else victim['state']}"] += 1

    async def watch(self):
        while True:
            self.memory.append([p.memory_info().rss for p in (self.runner, self.controller)])
            self.most_strays = max(self.most_strays, self.strays(await self.status()))
            if len(self.memory) % 30 == 0:
                sizes = [round(size / MiB, 1) for size in self.memory[-1]]
                print(dict(self.endings), sizes, file=sys.stderr)
            await asyncio.sleep(1)

    def strays(self, status):
        """The runner's children that were no instance twice running, less its guard and spare."""
        known = {instance["pid"] for instance in status["instances"]}
        before, self._unexplained = (
            self._unexplained,
            {c.pid for c in self.runner.children()} - known,
        )
        return max(0, len(before & self._unexplained) - 2)

    def growth_bytes(self):
        """The medians of the second fifth and of the last: the first is for warming up."""
        fifth = max(1, len(self.memory) // 5)
        spans = (self.memory[fifth : 2 * fifth], self.memory[-fifth:])
        return [[statistics.median(row[n] for row in span) for span in spans] for n in (0, 1)]


def settled(roost):
    status = roost.client.status()
    held = [i for i in status["instances"] if i["running"] or i["waiting"]]
    return not held and not status["queue"]


def soak(folder, args):
    with Roost(folder, catalogue(folder), "--ram", str(CAP_BYTES)) as roost:
        run = Soak(roost, args.seed)
        with PeakRss(run.runner, period_s=0.05) as rss:
            asyncio.run(run.run(args.seconds, args.rate, args.fault_every))
        eventually(lambda: settled(roost), 4 * STALL_S)
        for name in WEIGHTS:
            eventually(lambda: roost.command("load", name).returncode == 0, 90)  # noqa: B023
        restarted = not (alive(run.runner) and alive(run.controller))
        roost.processes()
        roost.client.down()
        roost.process.wait(30)
        with contextlib.suppress(AssertionError):
            eventually(lambda: not roost.processes(), 10)
        orphans = len(roost.processes())
    gateway, controller = run.growth_bytes()
    checks = {
        "every request ended once": run.endings.total() == run.sent
        and not any(ending.startswith("WRONG") for ending in run.endings),
        "the cap held": rss.peak_bytes <= CAP_BYTES,
        "no orphans": not orphans and not run.most_strays,
        "flat memory": all(late - early < FLAT_BYTES for early, late in (gateway, controller)),
        "Roost never restarted": not restarted,
        "no prompt in any file": not files_with_canary(folder),
    }
    ranks = statistics.quantiles(run.ok_s, n=100, method="inclusive")
    return {
        "seconds": round(run.seconds),
        "requests": run.sent,
        "endings": dict(run.endings.most_common()),
        "faults": dict(sorted(run.faults.items())),
        "ok_s": {"p50": ranks[49], "p99": ranks[98], "max": max(run.ok_s)},
        "stall_timeout_s": STALL_S,
        "longest_silence_before_a_stall_error_s": max(run.stalled_s, default=None),
        "engines_mib": {"peak": rss.peak_bytes / MiB, "cap": CAP_BYTES / MiB},
        "gateway_mib": [size / MiB for size in gateway],
        "controller_mib": [size / MiB for size in controller],
        "checks": checks,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--rate", type=float, default=2, help="requests a second")
    parser.add_argument("--fault-every", type=float, default=5, help="mean seconds between faults")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: ENOUGH.set())
    folder = Path(tempfile.mkdtemp(prefix="roost-soak-"))
    report = soak(folder, args)
    print(json.dumps(report, indent=2))
    if not all(report["checks"].values()):
        sys.exit(f"The soak failed. Its logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
