"""Times `roost status` as a process, and what recording a request costs a gateway.

python -m benchmarks.watching
"""

import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from serve_apps.gateway.inference import RequestOutcome
from serve_apps.observability.metrics import Metrics
from serve_apps.observability.recorder import BATCH, Recorder
from serve_apps.observability.trace import TraceWriter
from tests.serve_apps.observability.cases import busy_status

RUNS = 5
BATCHES = 300
REPLY = {
    "choices": [{"message": {"role": "assistant", "content": "word " * 200}}],
    "usage": {"completion_tokens": 200, "prompt_tokens": 100},
}


def status_of(nodes):
    one = busy_status("chat")
    names = [f"node-{number}" for number in range(nodes)]
    return one | {
        "nodes": [one["nodes"][0] | {"name": name} for name in names],
        "instances": [i | {"node": name} for name in names for i in one["instances"]],
    }


def process_s(*arguments):
    def once():
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(RUNS))


def status_s(nodes):
    body = json.dumps(status_of(nodes)).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        seconds = process_s("-m", "roost", "status", f"--url=127.0.0.1:{server.server_port}")
        server.shutdown()
    return seconds


async def recording_s(folder):
    """For each request: before its reply is sent, and later."""
    recorder = Recorder(Metrics(None, int).count, TraceWriter(folder, "a").append)
    reply = json.dumps(REPLY).encode()
    outcome = RequestOutcome(
        "chat", "/v1/chat/completions", 0.0, {}, "ok", False, 0.1, 0, reply, reply
    )
    before, later = [], []
    for _ in range(BATCHES):
        began = time.perf_counter()
        for _ in range(BATCH):
            recorder.observe(outcome)
        observed = time.perf_counter()
        recorder.flush()
        before.append((observed - began) / BATCH)
        later.append((time.perf_counter() - observed) / BATCH)
    return statistics.median(before), statistics.median(later)


def main():
    bare_s = process_s("-c", "pass")
    for nodes in (1, 50):
        seconds = status_s(nodes)
        print(
            f"roost status, {nodes} nodes: {seconds:.2f} s, {seconds / bare_s:.0f}x a bare Python"
        )
    with tempfile.TemporaryDirectory() as folder:
        before_s, later_s = asyncio.run(recording_s(Path(folder)))
    print(f"recording a request: {before_s * 1e6:.1f} us on its path, {later_s * 1e6:.0f} us later")


if __name__ == "__main__":
    main()
