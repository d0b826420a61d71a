"""Estimates against the real llama.cpp, on stand-ins with ten public models' shapes.

    python -m benchmarks.estimate_engine figures        # weights and KV, at full size
    python -m benchmarks.estimate_engine splits BIN     # the same for each of three devices
    python -m benchmarks.estimate_engine peaks [NAME]   # the total, against peak RSS

BIN is a folder with `llama-fit-params` and `ggml-rpc-server`, built with `-DGGML_RPC=ON`.
"""

import argparse
import asyncio
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from fit.estimate import estimate
from fit.launch import Launch
from fit.units import MiB
from tests.support.engines import order_for
from tests.support.figures import engine_weights_and_kv_mib
from tests.support.peaks import measured_peak_bytes
from tests.support.standins import PUBLIC, SHAPES, shape_of, write_standin

FIGURE_CASES = (
    (None, Launch(context=32768, slots=4)),
    (None, Launch(context=5000, slots=1, kv_type="q8_0", ubatch=256)),
    (None, Launch(context=131072, slots=8, kv_type="q4_0", ubatch=2048)),
    (7, Launch(context=8192, slots=2, flash_attn=False)),
)
PEAK_CASES = (
    {"context": 512, "slots": 4, "ubatch": 256},
    {"context": 768, "slots": 1, "ubatch": 512, "kv_type": "q8_0", "repack": True},
    {"context": 512, "slots": 8, "ubatch": 128, "flash_attn": False},
)
PEAK_LAYERS = {"gemma3-12b": 6, "qwen3.5-9b": 4}
"""Enough to hold one layer of each kind. The others get two."""


def _report(name: str, differences: list[float]) -> None:
    """The engine rounds down, so an exact estimate is 0 to 1 MiB above it."""
    print(f"| {name} | {len(differences)} | {min(differences):+.2f} | {max(differences):+.2f} |")


def figures(folder: Path, names: list[str]) -> None:
    print("| Model | Figures | Least difference, MiB | Greatest |\n| --- | --- | --- | --- |")
    for name in names:
        differences = []
        for layers, launch in FIGURE_CASES:
            path = folder / f"{name}-{layers}.gguf"
            if not path.exists():
                write_standin(name, path, layers=layers)
            host = estimate(shape_of(path), launch).host
            weights, kv = engine_weights_and_kv_mib(path, launch)
            differences += [host.weights / MiB - weights, host.kv / MiB - kv]
        _report(name, differences)


@contextmanager
def _rpc_server(binaries: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [binaries / "ggml-rpc-server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            time.sleep(1)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def splits(folder: Path, names: list[str], binaries: Path) -> None:
    """RPC servers stand in for GPUs: the engine assigns layers to any device by the same rule."""
    print("| Model | Figures | Least difference, MiB | Greatest |\n| --- | --- | --- | --- |")
    with ExitStack() as stack:
        servers = ",".join(stack.enter_context(_rpc_server(binaries)) for _ in range(2))
        for name in names:
            path, layers = write_standin(name, folder / "model.gguf"), SHAPES[name].layers
            whole = Launch(context=8192, slots=1, gpu_layers=(layers - 4, 5), cpu_moe=layers // 3)
            differences = []
            for launch in (whole, replace(whole, gpu_layers=(3, layers // 2), cpu_moe=layers - 2)):
                footprint = estimate(shape_of(path), launch)
                lines = _fit_params(binaries, path, launch, servers)
                for usage, line in zip((*footprint.gpus, footprint.host), lines, strict=True):
                    weights, kv = map(int, line.split()[1:3])
                    differences += [usage.weights / MiB - weights, usage.kv / MiB - kv]
            _report(name, differences)


def _fit_params(binaries: Path, path: Path, launch: Launch, servers: str) -> list[str]:
    command = [
        *(binaries / "llama-fit-params", "--fit-print", "on", "--model", path, "--no-repack"),
        *("--rpc", servers, "--flash-attn", "on", "--ctx-size", launch.context),
        *("--gpu-layers", sum(launch.gpu_layers), "--n-cpu-moe", launch.cpu_moe),
        *("--tensor-split", ",".join(map(str, launch.gpu_layers))),
    ]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


def peaks(folder: Path, names: list[str]) -> None:
    print("Each cell: measured peak in MiB, then the estimate's excess. ! marks a miss.")
    for name in names:
        layers = PEAK_LAYERS.get(name, 2)
        path = write_standin(name, folder / "model.gguf", fill=True, layers=layers)
        cells = []
        for case in PEAK_CASES:
            order = order_for(path, **case)
            peak = asyncio.run(measured_peak_bytes(order, folder))
            excess = estimate(order.files.shape, order.placement.launch).host.total - peak
            mark = "" if 0 <= excess <= max(64 * MiB, peak / 20) else " !"
            cells.append(f"{peak / MiB:,.0f}, {excess / MiB:+.0f}{mark}")
        print(f"| {name} | {layers} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    checks = parser.add_subparsers(dest="check", required=True)
    for name in ("figures", "splits", "peaks"):
        check = checks.add_parser(name)
        if name == "splits":
            check.add_argument("binaries", type=Path, metavar="BIN")
        check.add_argument("names", nargs="*", metavar="NAME", default=list(PUBLIC))
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        if args.check == "splits":
            splits(Path(folder), args.names, args.binaries)
        else:
            (figures if args.check == "figures" else peaks)(Path(folder), args.names)


if __name__ == "__main__":
    main()
