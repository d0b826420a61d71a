"""Roost beside its peers, with six 1B stand-ins under a RAM limit that holds about three.

Needs root, and `roost doctor --fix` first: the router is that same build. Ollama contacts outside
hosts, so run this in a network namespace that has only loopback. Results are appended to
FOLDER/results.jsonl, and `--runs 0` only prints them.
"""

import argparse
import json
import secrets
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.peers.report import print_tables
from benchmarks.peers.systems import SYSTEMS, Setup, running
from benchmarks.peers.workloads import EMBEDDER, MODELS, WORKLOADS, Client
from benchmarks.replay import summary
from placement.config.quantities import parse_size


async def play(port, names, seed):
    """Each model answers once beforehand, untimed, so that no system is met on its first start."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
        client = Client(session, seed)
        await client.embed(EMBEDDER)
        for model in MODELS:
            await client.chat(model, [client.say(1)], 1)
        return {n: summary(await WORKLOADS[n](Client(session, f"{seed} {n}"))) for n in names}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for models, logs and results")
    parser.add_argument("--ollama", default="ollama")
    parser.add_argument("--limit", type=parse_size, default="3.5GiB")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=secrets.randbits(24), help="default: fresh")
    args = parser.parse_args()
    setup = Setup(args.folder.absolute(), args.ollama, args.limit)
    setup.write_models()
    results = setup.folder / "results.jsonl"
    for seed in range(args.seed, args.seed + args.runs):
        for system in args.systems:
            # Not parking stands for a GPU, and is there only for the returning turns.
            names = [n for n in args.workloads if n == "agents" or system != "Roost, no parking"]
            with running(system, setup) as port:
                played = uvloop.run(play(port, names, seed))
            with results.open("a") as file:
                for workload, figures in played.items():
                    row = {"system": system, "workload": workload, "seed": seed}
                    print(json.dumps(row | figures), file=file)
    print_tables([json.loads(line) for line in results.read_text().splitlines()])


if __name__ == "__main__":
    main()
