"""What Roost adds to a swap: two models that evict each other, beside the same engine by hand.

    roost doctor --fix && python -m benchmarks.swap [--dry-gpu]

By hand means: kill one llama-server, start the other with Roost's own command line, ask it until it
is ready, and send the request. The two ways alternate, with the files in the page cache.
"""

import argparse
import contextlib
import http.client
import json
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from fit.engines.llama_cpp import CUDA_CONTEXT_BYTES
from fit.units import MiB
from placement.storage.home import roost_home
from tests.support.dry_gpu.llama import dry_server
from tests.support.fake_nvml import FakeNvml, card
from tests.support.running import Roost
from tests.support.standins import write_standin

SWAPS = 6
PAUSE_S = 0.3


def ask(connection, model):
    """Whether it answered with one token."""
    body = json.dumps({"model": model, "prompt": "Hi", "max_tokens": 1})
    with contextlib.closing(connection):
        connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
        return connection.getresponse().status == 200


def through_roost(roost, model):
    began = time.perf_counter()
    assert ask(http.client.HTTPConnection("127.0.0.1", roost.port), model)
    return time.perf_counter() - began


def by_hand(victim, command, env):
    """The seconds that it took, and the new engine."""
    path = Path(command[command.index("--host") + 1])
    began = time.perf_counter()
    if victim:
        victim.kill()
        victim.wait()
    path.unlink(missing_ok=True)
    engine = subprocess.Popen(
        command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while engine.poll() is None:
        connection = http.client.HTTPConnection("engine")
        connection.sock = socket.socket(socket.AF_UNIX)
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.sock.connect(str(path))
            if ask(connection, "any"):
                return time.perf_counter() - began, engine
        time.sleep(0.005)
    raise SystemExit("The engine did not start.")


def compare(roost, rounds):
    launches, times = {}, {"Roost": [], "By hand": []}
    for model in "ab":
        through_roost(roost, model)
        (instance,) = roost.instances(state="ready")
        process = psutil.Process(instance["pid"])
        launches[model] = process.cmdline(), process.environ()
    for _ in range(rounds):
        for model in "ab" * (SWAPS // 2):
            time.sleep(PAUSE_S)
            times["Roost"].append(through_roost(roost, model))
        roost.client.unload("b")
        _, engine = by_hand(None, *launches["b"])
        for model in "ab" * (SWAPS // 2):
            time.sleep(PAUSE_S)
            seconds, engine = by_hand(engine, *launches[model])
            times["By hand"].append(seconds)
        engine.kill()
        engine.wait()
        time.sleep(1)
        through_roost(roost, "b")
    ours, theirs = (statistics.median(each) * 1000 for each in times.values())
    print(f"Roost {ours:.0f} ms, by hand {theirs:.0f} ms: {ours / theirs:.2f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dry-gpu", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = {n: write_standin("llama3.2-1b", folder / f"{n}.gguf", fill=True) for n in "ab"}
        keys = {"context": 4096, "offload": "never", "prompt_cache": 0}
        models = {n: {"source": str(path), **keys} for n, path in paths.items()}
        catalogue = {"models": models, "policy": {"parking": False}}
        env, options = {"ROOST_HOME": str(roost_home())}, ("--ram", "1200MiB")
        if args.dry_gpu:
            nvml = FakeNvml(folder / "nvml", [card(2560 * MiB)], context=CUDA_CONTEXT_BYTES)
            catalogue["engines"] = {"llama.cpp": {"binary": str(dry_server())}}
            env, options = nvml.environment({}), ()
        with Roost(folder, catalogue, *options, env=env) as roost:
            compare(roost, args.rounds)


if __name__ == "__main__":
    main()
