"""Each Python call and HTTP route, on small input and on ten times as much.

python -m benchmarks.calls hypothetical|live
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import matplotlib
from matplotlib import pyplot

import roost
from placement.simulator import write_trace
from tests.support.models import minilm_gguf, reranker_gguf, smol_gguf
from tests.support.standins import write_standin

RUNS = 5
ADMIN_KEY = "for-the-benchmark"


class Times(dict):
    def take(self, label, call, runs=RUNS):
        """Keeps the median, and returns what the last call did."""
        times = []
        for _ in range(runs):
            began = time.perf_counter()
            result = call()
            times.append(time.perf_counter() - began)
        self[label] = statistics.median(times)
        return result


def shown(*results):
    return [(result._repr_html_(), result.to_frame()) for result in results]


def plotted(simulation):
    figure = simulation.plot_timeline().figure
    figure.canvas.draw()
    pyplot.close(figure)


def hypothetical(folder, scale):
    """10 models, a node of two GPUs and 200 requests, times `scale`."""
    times, names = Times(), [f"m{number}" for number in range(10 * scale)]
    model = {"source": "named:llama-3.1-8b:Q4_K_M", "context": 8192}
    config = {"models": dict.fromkeys(names, model) | {"huge": model | {"context": 10**7}}}
    node = {"name": "n", "count": scale, "ram": "64GiB", "gpus": ["RTX 4090"] * 2}
    hardware = {"nodes": [node | {"running": [{"model": name} for name in names[1:7]]}]}
    source = f"named:{'qwen3-8b' if scale == 1 else 'qwen2.5-72b'}:Q4_K_M"
    estimate = times.take("`estimate`", lambda: roost.estimate(source))
    plan = times.take("`plan`", lambda: roost.plan("m0", config, hardware))
    refusal = times.take("`plan`, refused", lambda: roost.plan("huge", config, hardware))
    assert plan and not refusal
    times.take("Those three as HTML and frames", lambda: shown(estimate, plan, refusal))
    for name in ("conversations", "agent_bursts", "hot_and_scan", "skewed"):
        generate = partial(getattr(roost.workloads, name), names, 200 * scale, 0.1 * scale)
        rows = times.take(f"`workloads.{name}`", generate)
    write_trace(folder / "trace.csv", rows)
    trace = times.take("`read_trace`", lambda: roost.read_trace(folder / "trace.csv"))
    run = times.take("`simulate`", lambda: roost.simulate(config, hardware, trace), runs=3)
    times.take("A simulation as HTML and frames", lambda: (shown(run), run.timeline()))
    times.take("`compare`", lambda: roost.compare(dict.fromkeys(names, run)))
    times.take("`plot_timeline`, drawn", lambda: plotted(run), runs=3)
    return times


def live(folder, scale):
    """10 tiny models with one loaded, 50 requests and inputs of 20 words, times `scale`.

    The profile, the embeddings and the ranking are by three real models, which are loaded too.
    """
    times, names = Times(), [f"m{number}" for number in range(10 * scale)]
    tiny = write_standin("tiny", folder / "tiny.gguf", fill=True)
    models = {name: {"source": str(tiny), "context": 2048} for name in (*names, "idle")}
    real = {"chat": smol_gguf(), "embed": minilm_gguf(), "rank": reranker_gguf()}
    models |= {name: {"source": str(path)} for name, path in real.items()}
    profile = {"model": "chat", "json_schema": {"const": 1}, "max_tokens": 64}
    config = {
        "models": {name: model | {"device": "cpu"} for name, model in models.items()},
        "profiles": {"p": profile | {"max_input_chars": 10_000}},
    }
    os.environ.update(ROOST_HOME=str(folder), ROOST_ADMIN_KEY=ADMIN_KEY)
    with times.take("`start`", lambda: roost.start(config), runs=1) as cluster:
        for name in (*names[:scale], *real):
            cluster.load(name)
        burst = [(0.0, names[number % scale], 8, 2) for number in range(50 * scale)]
        times.take("`replay`, all at once", lambda: cluster.replay(burst), runs=1)
        times.take("`status`, as HTML and a frame", lambda: shown(cluster.status()))
        trace = times.take("`trace`", cluster.trace)
        snapshot = times.take("`snapshot`", cluster.snapshot)
        times.take("`measured_traits`", lambda: roost.measured_traits(trace, snapshot))
        node = {"name": "new", "ram": "64GiB", "count": scale}
        times.take("`with_ram`, `with_nodes`", lambda: snapshot.with_ram("8GiB").with_nodes(node))
        time_routes(times, cluster.url, config, "red " * 20 * scale)
        (folder / "corpus.jsonl").write_text('{"text": "red"}\n' * scale)
        corpus = ["-m", "roost", "corpus", "p", folder / "corpus.jsonl", "--url", cluster.url]
        command = partial(subprocess.check_output, [sys.executable, *corpus])
        times.take("`roost corpus` of 1 document, as a process", command, runs=1)
        times.take("`unload`", lambda: cluster.unload("m0"), runs=1)
        times.take("`load`, from stopped", lambda: cluster.load("m0"), runs=1)
        times.take("`stop`", cluster.stop, runs=1)
    return times


def time_routes(times, url, config, text):
    message = {"messages": [{"role": "user", "content": text}]}
    gets = ("/health", "/", "/v1/models", "/v1/models/m1", "/metrics")
    gets += tuple(f"/roost/{name}" for name in ("status", "overview", "snapshot", "trace"))
    posts = [
        ("/roost/plan", "", {"model": "idle"}),
        ("/roost/load", ", ready", {"model": "m0"}),
        ("/roost/apply", ", unchanged", config),
        ("/v1/chat/completions", "", {"model": "m0", "max_tokens": 1, **message}),
        ("/v1/chat/completions", ", a profile", {"model": "p", **message}),
        ("/v1/completions", "", {"model": "m0", "max_tokens": 1, "prompt": text}),
        ("/v1/responses", "", {"model": "m0", "max_output_tokens": 1, "input": text}),
        ("/v1/messages", "", {"model": "m0", "max_tokens": 1, **message}),
        ("/v1/embeddings", "", {"model": "embed", "input": text}),
        ("/v1/rerank", "", {"model": "rank", "query": "red", "documents": [text]}),
    ]
    with closing(HTTPConnection(url.removeprefix("http://"))) as client:

        def call(method, path, body=None):
            client.request(method, path, body and json.dumps(body), {"x-api-key": ADMIN_KEY})
            reply = client.getresponse()
            content = reply.read()
            assert reply.status == 200, content

        for path in gets:
            times.take(f"`GET {path}`", partial(call, "GET", path))
        for path, case, body in posts:
            times.take(f"`POST {path}`{case}", partial(call, "POST", path, body))


def main():
    parts = {"hypothetical": hypothetical, "live": live}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    measure = parts[parser.parse_args().part]
    matplotlib.use("agg")
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        few, many = measure(Path(small), 1), measure(Path(large), 10)
    print("| Call | Small, ms | Ten times larger, ms |\n| --- | --- | --- |")
    for name in few:
        print(f"| {name} | {few[name] * 1000:,.1f} | {many[name] * 1000:,.1f} |")


if __name__ == "__main__":
    main()
