"""Fake NVIDIA cards, for this process and for its children.

    nvml = FakeNvml(tmp_path / "nvml", [card(24 * GiB), card(24 * GiB, foreign=4 * GiB)])
    nvml.install(monkeypatch)                  # this process, and children that inherit from it
    subprocess.run(..., env=nvml.environment())  # or one child alone
    nvml.book(pid, {nvml.uuids[0]: 8 * GiB})   # held until that process ends

Errors are named as in pynvml, without the prefix: "GpuIsLost", "LibRmVersionMismatch".
"""

import ctypes
import os
import uuid
from pathlib import Path
from typing import NamedTuple

import pynvml

from fit.units import GiB, MiB
from tests.support.dry_gpu.libraries import compiled, link

_LIBRARY = "libnvidia-ml.so.1"


class Allocation(NamedTuple):
    pid: int
    gpu: str
    held_bytes: int
    """All that the process then held on that card."""
    refused: bool


def card(total=24 * GiB, *, name="NVIDIA GeForce RTX 4090", prefix="GPU", **settings):
    """`mig` is a list of `card(prefix="MIG")`, with None for an unused slot."""
    defaults = {"foreign": 0, "reserved": 0, "error": "", "memory_error": "", "mig": None}
    defaults["capability"] = (8, 9)
    return {"uuid": f"{prefix}-{uuid.uuid4()}", "name": name, "total": total} | defaults | settings


def book(folder, pid, sizes):
    """Replace all that a process holds, as bytes by UUID."""
    _write(Path(folder, "held", str(pid)), sizes.items())


class FakeNvml:
    def __init__(self, folder, cards, **settings):
        """Settings: `error`, `v2`, `cuda`, `context`, the bytes that CUDA takes for each process,
        and `processes`, which is how a container sees them: "listed", "host_pids", "no_sizes",
        "empty" or "refused"."""
        self.folder = Path(folder)
        (self.folder / "held").mkdir(parents=True, exist_ok=True)
        (self.folder / "ledger").touch()
        link(self.folder / _LIBRARY, compiled("nvml.c"))
        self.uuids = [each["uuid"] for each in cards]
        self._state = {"cards": cards, "error": "", "v2": True, "cuda": 13020, "context": 384 * MiB}
        self.set(**{"processes": "listed"} | settings)

    def set(self, **settings):
        state = self._state = self._state | settings
        driver = [int(state["v2"]), state["cuda"], state["context"], state["processes"]]
        instances = [
            _line(instance, parent, slot)
            for parent, each in enumerate(state["cards"])
            for slot, instance in enumerate(each["mig"] or ())
            if instance
        ]
        lines = [[_code(state["error"]), *driver], *map(_line, state["cards"]), *instances]
        _write(self.folder / "machine", lines)

    def set_card(self, index, **settings):
        self._state["cards"][index] |= settings
        self.set()

    def book(self, pid, sizes):
        book(self.folder, pid, sizes)

    def allocations(self):
        """Those made through the stand-in for CUDA, oldest first."""
        lines = map(str.split, (self.folder / "ledger").read_text().splitlines())
        return [Allocation(int(pid), gpu, int(n), how == "refused") for pid, gpu, n, how in lines]

    def environment(self, base=None):
        env = dict(os.environ if base is None else base)
        env.pop("CUDA_VISIBLE_DEVICES", None)
        folders = filter(None, [str(self.folder), os.environ.get("LD_LIBRARY_PATH")])
        return env | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}

    def install(self, monkeypatch):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("LD_LIBRARY_PATH", self.environment()["LD_LIBRARY_PATH"])
        # The loader read that variable when this process began.
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(self.folder / _LIBRARY)))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return self


def _line(device, parent=-1, slot=0):
    return [
        *(device[key] for key in ("uuid", "total", "foreign", "reserved")),
        *(_code(device[key]) for key in ("error", "memory_error")),
        *device["capability"],
        *(int(device["mig"] is not None), parent, slot, device["name"]),
    ]


def _code(error):
    return getattr(pynvml, f"NVMLError_{error}")().value if error else 0


def _write(path, lines):
    draft = path.with_name(f"draft-{path.name}")
    draft.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    draft.replace(path)
