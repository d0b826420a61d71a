"""Each command as a whole process, on a catalogue of 10 models and of 100."""

import statistics
import tempfile
import time
from pathlib import Path

from tests.support.running import Roost
from tests.support.standins import write_standin

RUNS = 5


def median_s(roost, *arguments):
    times = []
    for _ in range(RUNS):
        began = time.perf_counter()
        done = roost.command(*arguments)
        times.append(time.perf_counter() - began)
        assert done.returncode == 0, done.stdout + done.stderr
    return statistics.median(times)


def measure(folder, count):
    tiny = write_standin("tiny", folder / "tiny.gguf", fill=True)
    large = write_standin("llama3.2-1b" if count == 10 else "llama3.3-70b", folder / "large.gguf")
    (folder / "hardware.yaml").write_text(
        f"nodes: [{{name: n, ram: 64GiB, gpus: [RTX 4090, RTX 4090], count: {count // 10}}}]"
    )
    rows = (f"{second},m{second % count},200,100\n" for second in range(count * 10))
    (folder / "trace.csv").write_text("time_s,model,input_tokens,output_tokens\n" + "".join(rows))
    models = {f"m{number}": {"source": str(tiny), "device": "any"} for number in range(count)}
    roost, hardware = Roost(folder, {"models": models}), ("--hardware", "hardware.yaml")
    times = {
        "estimate": median_s(roost, "estimate", large),
        "plan --hardware": median_s(roost, "plan", "m1", *hardware),
        "simulate": median_s(roost, "simulate", *hardware, "--trace", "trace.csv"),
        "pull": median_s(roost, "pull"),
        "doctor": median_s(roost, "doctor"),
    }
    with roost:
        time.sleep(3)
        for command in (("load", "m1"), ("plan", "m2"), ("status",), ("apply", "models.yaml")):
            times[command[0]] = median_s(roost, *command)
        times["unload"] = median_s(roost, "unload", "m1")
    return times


def main():
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        few, many = measure(Path(small), 10), measure(Path(large), 100)
    print("| Command | Small | Ten times larger |\n| --- | --- | --- |")
    for name in few:
        print(f"| `{name}` | {few[name]:.2f} s | {many[name]:.2f} s |")


if __name__ == "__main__":
    main()
