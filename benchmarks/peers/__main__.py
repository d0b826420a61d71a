"""Runs Roost beside its peers, appending each result to a file of JSON lines.

Each peer first plays a short trace at each of its settings, and keeps the best; the router then
picks its slots for each workload, and the floor takes the same. Before each workload a system
answers once for every model, untimed, so that all start from a steady state.
Ollama contacts outside hosts: run this in a network namespace that has only loopback.
"""

import argparse
import itertools
import json
import os
import secrets
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks.peers.files import names, write_models
from benchmarks.peers.report import print_tables
from benchmarks.peers.systems import COMMANDS, Running, Setup
from benchmarks.replay import replay, summary
from placement.simulator import Arrival, read_trace, workloads

PER_S = 4.0


def generated(seconds, seed):
    """By name: the family of models, and the trace."""
    same, count = names("m"), int(seconds * PER_S)
    common = {"lengths": workloads.SHORT, "seed": seed}
    talk = {"turns": 6, "prefix_tokens": 300, "think_s": seconds / 8, **common}
    return {
        "skewed": ("m", workloads.skewed(same, count, PER_S, **common)),
        "agent bursts": ("m", workloads.agent_bursts(same, count, PER_S, **common)),
        "hot and scan": ("m", workloads.hot_and_scan(same, count, PER_S, **common)),
        "conversations": ("m", workloads.conversations(same, count // 2, PER_S * 0.75, **talk)),
        "mixed sizes": ("x", workloads.skewed(names("x"), count, PER_S, **common)),
    }


def one_request(running, model):
    (result,) = uvloop.run(replay(running.port, [Arrival(0, model, 17, 4)], secrets.randbits(32)))
    return result


def cold_start_s(running, family):
    """The median first token of models that it has never run, their files in the page cache."""
    waits = []
    for model in names(family):
        time.sleep(0.3)
        waits.append(one_request(running, model).ttft_s)
    return statistics.median(waits)


def play(running, family, trace, seed):
    for model in names(family):
        one_request(running, model)
    running.reset()
    start_s = trace[0].time_s
    rows = [row._replace(time_s=row.time_s - start_s) for row in trace]
    return summary(uvloop.run(replay(running.port, rows, seed))) | {
        "loads": running.loads(),
        "engine_peak_bytes": running.engine_peak_bytes,
        "total_peak_bytes": running.total_peak_bytes,
    }


def router_engine_bytes(setup):
    """The RSS of one of the router's engines, for each model."""
    sizes = {}
    for model in ("m0", *names("x")):
        with Running("router", replace(setup, resident=1)) as running:
            for _ in range(3):
                one_request(running, model)
            sizes[model] = running.engine_peak_bytes
    return sizes


def most_resident(sizes, family, factor):
    """As many as stay under the cap whichever they are."""
    largest = sorted((sizes.get(name, sizes["m0"]) for name in names(family)), reverse=True)
    return sum(total <= factor * sizes["m0"] for total in itertools.accumulate(largest))


def best_settings(system, setup, seed):
    cores = len(os.sched_getaffinity(0))
    trace = workloads.skewed(names("m"), 32, PER_S, lengths=workloads.SHORT, seed=seed)
    tried = {}
    for threads in sorted({1, max(cores // 2, 1), cores}):
        for slots in (1,) if system == "serve" else (1, 4):
            with Running(system, replace(setup, threads=threads, slots=slots)) as running:
                tried[threads, slots] = play(running, "m", trace, seed)["mean_s"]
    print(system, "mean s by (threads, slots):", tried, flush=True)
    return dict(zip(("threads", "slots"), min(tried, key=tried.get), strict=True))


def best_slots(setup, traces):
    """By workload: several slots keep more conversations, and one decodes faster on a CPU."""
    tried = {workload: {} for workload in traces}
    for workload, (family, trace) in traces.items():
        for slots in (1, 4):
            with Running("router", replace(setup, slots=slots)) as running:
                tried[workload][slots] = play(running, family, trace, 0)["mean_s"]
    print("router mean s by slots:", tried, flush=True)
    return {workload: min(means, key=means.get) for workload, means in tried.items()}


def calibrated(setup, systems, trials):
    """Each system's settings, kept in the folder so that a run can be taken in parts."""
    path = setup.folder / "settings.json"
    settings = json.loads(path.read_text()) if path.exists() else {"roost": {}}
    if "engine_bytes" not in settings:
        settings["engine_bytes"] = router_engine_bytes(setup)
    for system in set(systems) - settings.keys():
        crowded = replace(setup, resident=6 if system == "floor" else 2)
        settings[system] = best_settings(system, crowded, 0)
    slots = settings.setdefault("router_slots", {})
    if "router" in systems:
        untried = {name: trial for name, trial in trials.items() if name not in slots}
        slots |= best_slots(replace(setup, resident=2, **settings["router"]), untried)
    path.write_text(json.dumps(settings))
    return settings


def measure(system, cap, setup, settings, traces, seed):
    """A row for each trace. Roost is given bytes, and a peer the number of models they hold."""
    sizes = settings["engine_bytes"]
    slots = settings["router_slots"] if system in ("router", "floor") else {}
    groups = defaultdict(list)
    for workload, (family, trace) in traces.items():
        groups[family, slots.get(workload)].append((workload, trace))
    for (family, own_slots), group in groups.items():
        count = most_resident(sizes, family, cap) if cap else len(names(family))
        chosen = settings[system] | ({"slots": own_slots} if own_slots else {})
        chosen |= {"resident": count, "cap_bytes": int((cap or 0) * sizes["m0"])}
        with Running(system, replace(setup, **chosen)) as running:
            chosen["cold_s"] = cold_start_s(running, family)
            for workload, trace in group:
                row = {"system": system, "cap": cap, "workload": workload, "seed": seed}
                yield row | chosen | play(running, family, trace, seed)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for models, logs and results.jsonl")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--ollama", default="ollama")
    parser.add_argument("--systems", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--caps", nargs="+", type=float, default=[2.5, 3.0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=12, help="of each generated trace")
    parser.add_argument("--seed", type=int, default=secrets.randbits(24), help="default: fresh")
    parser.add_argument("--traces", nargs="+", type=Path, help="CSV over m0..m5, run instead")
    return parser.parse_args()


def main():
    args = arguments()
    setup = Setup(args.folder.absolute(), args.llama_server, args.ollama)
    write_models(setup.models)
    given = {path.stem: ("m", read_trace(path)) for path in args.traces or ()}
    openings = {name: ("m", rows[: int(args.seconds * PER_S)]) for name, (_, rows) in given.items()}
    settings, results = calibrated(setup, args.systems, openings or generated(args.seconds, 0)), []
    for seed in range(args.seed, args.seed + args.runs):
        traces = given or generated(args.seconds, seed)
        # The systems follow each other at one cap, since a shared machine's speed drifts.
        plays = [(system, cap) for cap in args.caps for system in args.systems if system != "floor"]
        for system, cap in plays + [("floor", None)] * ("floor" in args.systems):
            for row in measure(system, cap, setup, settings, traces, seed):
                results.append(row)
                with (setup.folder / "results.jsonl").open("a") as file:
                    print(json.dumps(row), file=file)
    print_tables(results)


if __name__ == "__main__":
    main()
