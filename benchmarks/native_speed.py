"""Roost's port beside a bare native llama-server at its best settings, as ratios from one run.

    roost doctor --fix && python -m benchmarks.native_speed

Roost runs at its defaults, with the build and the measured speeds in ROOST_HOME. The bare binary
first runs over a grid of settings. The winners then alternate with Roost in fresh rounds, so that
the luck that chose them does not count against it. Times are the client's, for streamed requests.
"""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from fit.planner.costs import TYPICAL_INPUT_TOKENS, TYPICAL_OUTPUT_TOKENS
from placement.storage.home import roost_home
from serve_apps.engines.llama_cpp.installed import built_server
from tests.support.models import smol_gguf
from tests.support.running import Roost, eventually, free_port
from tests.support.standins import write_standin

GRID = [
    f"{repack} --ubatch-size {ubatch} --flash-attn {flash}"
    for repack, ubatch, flash in itertools.product(
        ("--repack", "--no-repack"), (256, 512), ("on", "off")
    )
]
DECODED_TOKENS = 64
http = build_opener(ProxyHandler({}))
words = random.Random(0)


class Round(NamedTuple):
    """Seconds for each token."""

    prompts: float
    decoding: float

    @property
    def typical(self):
        return TYPICAL_INPUT_TOKENS * self.prompts + TYPICAL_OUTPUT_TOKENS * self.decoding


def timed(url, name, prompt, answer):
    body = {"model": name, "prompt": words.choices(range(1000, 30000), k=prompt)}
    body |= {"max_tokens": answer, "temperature": 0, "ignore_eos": True, "stream": True}
    headers = {"content-type": "application/json"}
    began = time.perf_counter()
    with http.open(Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)) as reply:
        text = reply.read()
    seconds = time.perf_counter() - began
    assert b'"finish_reason":"length"' in text, text[-500:]
    return seconds


def rounds_of(urls, name, count):
    """Each round begins with another server."""
    found = {label: [] for label in urls}
    for number in range(count):
        labels = list(urls)
        for label in labels[number % len(labels) :] + labels[: number % len(labels)]:
            prompt_s = timed(urls[label], name, TYPICAL_INPUT_TOKENS, 1)
            answer_s = timed(urls[label], name, 1, DECODED_TOKENS)
            found[label].append(Round(prompt_s / TYPICAL_INPUT_TOKENS, answer_s / DECODED_TOKENS))
    return found


@contextlib.contextmanager
def bare(binary, path, settings, threads):
    port = free_port()
    command = [binary, "--model", path, "--host", "127.0.0.1", "--port", port, "--offline"]
    command += ["--ctx-size", 4096, "--threads", threads, "--device", "none", *settings.split()]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    url = f"http://127.0.0.1:{port}"

    def ready():
        assert process.poll() is None, f"llama-server did not start with {settings}"
        with contextlib.suppress(OSError), http.open(f"{url}/health"):
            return True

    with subprocess.Popen(list(map(str, command)), **quiet) as process:
        try:
            eventually(ready, 120)
            yield url
        finally:
            process.kill()


def compare(roost, binary, name, path, args):
    timed(roost.url, name, TYPICAL_INPUT_TOKENS, 1)
    command = psutil.Process(roost.instances(name)[0]["pid"]).cmdline()
    assert Path(command[0]) == binary, f"Roost runs {command[0]}, not the native build"
    threads, ubatch = (command[command.index(flag) + 1] for flag in ("--threads", "--ubatch-size"))
    repack = "--no-repack" if "--no-repack" in command else "--repack"
    print(f"\n{name}: Roost chose {repack} --ubatch-size {ubatch}, with {threads} threads")
    with contextlib.ExitStack() as stack:
        urls = {each: stack.enter_context(bare(binary, path, each, threads)) for each in GRID}
        grid = rounds_of(urls, name, args.grid_rounds)
        grid = {each: Round(*map(min, zip(*found, strict=True))) for each, found in grid.items()}
        for settings, best in grid.items():
            print(f"  {settings:<48} {1 / best.prompts:6.0f} {1 / best.decoding:6.1f} tokens/s")
        winners = {
            aim: min(grid, key=lambda each: getattr(grid[each], aim))
            for aim in ("typical", "prompts", "decoding")
        }
        finalists = {"Roost": roost.url} | {each: urls[each] for each in winners.values()}
        final = rounds_of(finalists, name, args.rounds)
    for aim, settings in winners.items():
        print(f"  Roost's speed over that of the best for {aim} ({settings}):")
        for measure in Round._fields if aim == "typical" else (aim,):
            pairs = zip(final[settings], final["Roost"], strict=True)
            ratios = [getattr(alone, measure) / getattr(ours, measure) for alone, ours in pairs]
            spread = f"{min(ratios):.0%} to {max(ratios):.0%}"
            print(f"    {measure}: median {statistics.median(ratios):.1%}, rounds from {spread}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--grid-rounds", type=int, default=2)
    parser.add_argument("--only", choices=("smol", "1b"))
    args = parser.parse_args()
    if (binary := built_server()) is None:
        raise SystemExit("There is no native build; run `roost doctor --fix` first.")
    with tempfile.TemporaryDirectory() as folder:
        makers = {
            "smol": smol_gguf,
            "1b": lambda: write_standin("llama3.2-1b", Path(folder, "1b.gguf"), fill=True),
        }
        paths = {name: make() for name, make in makers.items() if args.only in (None, name)}
        models = {name: {"source": str(path), "device": "cpu"} for name, path in paths.items()}
        env = {"ROOST_HOME": str(roost_home())}
        with Roost(Path(folder), {"models": models}, env=env) as roost:
            for name, path in paths.items():
                compare(roost, binary, name, path, args)


if __name__ == "__main__":
    main()
