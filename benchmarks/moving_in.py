"""The commands that keep models.yaml, as whole processes, on 10 models and on 1,000."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.roost.importing.ollama_stores import CHATML, write_model
from tests.support.running import free_port
from tests.support.standins import write_standin

RUNS = 3


def measure(folder, count):
    tiny = write_standin("tiny", folder / "tiny.gguf", fill=True)
    first = write_model(
        folder, "registry.ollama.ai/library/m/0", model=tiny.read_bytes(), template=CHATML
    )
    for number in range(1, count):
        first.with_name(str(number)).write_bytes(first.read_bytes())
    env = os.environ | {"ROOST_HOME": str(folder / "home"), "ROOST_URL": f"127.0.0.1:{free_port()}"}
    times = {"import .": [], "list": [], "add tiny.gguf": [], "rm tiny": []}
    for _ in range(RUNS):
        (folder / "models.yaml").unlink(missing_ok=True)
        for command, taken in times.items():
            began = time.perf_counter()
            words = [sys.executable, "-m", "roost", *command.split()]
            subprocess.run(words, cwd=folder, env=env, check=True, capture_output=True)
            taken.append(time.perf_counter() - began)
    return {command.split()[0]: statistics.median(taken) for command, taken in times.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as many:
        small, large = measure(Path(few), 10), measure(Path(many), 1000)
    print("| Command | 10 models | 1,000 models | Ratio |\n| --- | --- | --- | --- |")
    for name, few_s in small.items():
        print(f"| `{name}` | {few_s:.2f} s | {large[name]:.2f} s | {large[name] / few_s:.1f} |")
