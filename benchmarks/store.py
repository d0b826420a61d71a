"""Times the catalogue, a fetch with nothing to do, and conversion.

python -m benchmarks.store [--llama-cpp CHECKOUT --python PYTHON]

With a llama.cpp checkout, and a Python that has its requirements, its converter is timed too.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from fit.launch import Engine
from placement.config.catalogue import ModelSpec, load_catalogue
from placement.models.store.fetching import fetch

SOURCE = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = """\
  model-{0}:
    source: hf://org/model-{0}-GGUF:Q4_K_M
    context: {{min: 4096, max: 8192}}
    idle_timeout: 30m
"""


def median_ms(action, runs):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        action()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def time_catalogue(path, count):
    path.write_text("models:\n" + "".join(map(MODEL.format, range(count))))
    ours = median_ms(lambda: load_catalogue(path), 3)
    plain = median_ms(lambda: yaml.load(path.read_bytes(), yaml.CSafeLoader), 3)
    catalogue = load_catalogue(path)
    near = median_ms(lambda: catalogue.near("modle-77"), 9)
    print(
        f"{count} models: load and check {ours:.1f} ms, {ours / plain:.2f} times PyYAML's C loader "
        f"alone; near names {near:.1f} ms"
    )


def time_process(label, command):
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    print(f"{label}: {time.perf_counter() - start:.1f} s, peak RSS {usage.ru_maxrss // 1024} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--python", default=sys.executable)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["ROOST_HOME"] = name
        spec = ModelSpec(source=SOURCE)
        folder = fetch(spec, Engine.VLLM).path
        time_process("roost pull, converting", [sys.executable, "-m", "roost", "pull", SOURCE])
        if args.llama_cpp:
            script = args.llama_cpp / "convert_hf_to_gguf.py"
            options = [folder, "--outtype", "bf16", "--outfile", Path(name, "theirs.gguf")]
            time_process("llama.cpp's converter", [args.python, script, *options])
        print(
            f"fetch, nothing to do: {median_ms(lambda: fetch(spec, Engine.LLAMA_CPP), 99):.2f} ms"
        )
        for count in (10, 10_000):
            time_catalogue(Path(name, "models.yaml"), count)


if __name__ == "__main__":
    main()
