"""Time to read a header, to estimate a launch, and to run `roost estimate` as a whole process.

    python -m benchmarks.estimate_speed [--peer]

`--peer` also opens the file with the `gguf` package's reader, which takes several seconds.
"""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat

from gguf import GGUFReader

from fit.estimate import estimate
from fit.launch import Launch
from tests.support.standins import shape_of, write_standin


def best_s(work: Callable[[], object], number: int = 1, runs: int = 5) -> float:
    return min(repeat(work, number=number, repeat=runs)) / number


def main() -> None:
    with TemporaryDirectory() as folder:
        path = write_standin("gemma3-12b", Path(folder, "model.gguf"))
        shape = shape_of(path)
        header_s = best_s(lambda: shape_of(path))
        print(f"header, {shape.dims.vocab:,} tokens: {header_s * 1e3:.0f} ms")
        if "--peer" in sys.argv:
            peer_s = best_s(lambda: GGUFReader(path), runs=1)
            print(f"gguf.GGUFReader: {peer_s * 1e3:.0f} ms, {peer_s / header_s:.0f} times as long")
        for gpu_layers in ((), (49,), (25, 24)):
            launch = Launch(context=32768, gpu_layers=gpu_layers)
            call_s = best_s(lambda launch=launch: estimate(shape, launch), 2000)
            print(f"estimate, {len(gpu_layers)} GPUs: {call_s * 1e6:.1f} us")
        command = [sys.executable, "-m", "roost", "estimate", str(path), "--gpu-layers", "0"]
        process_s = best_s(lambda: subprocess.run(command, check=True, capture_output=True))
        print(f"roost estimate: {process_s * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
