"""An imagined NVIDIA driver, for this process and for its children.

    nvml = FakeNvml(tmp_path / "nvml", [card(24 * GiB), card(24 * GiB, foreign=4 * GiB)])
    nvml.install(monkeypatch)                  # this process, and children that inherit from it
    subprocess.run(..., env=nvml.environment())  # or one child alone
    nvml.book(pid, {nvml.uuids[0]: 8 * GiB})   # held until that process ends

Errors are named as in pynvml, without the prefix: "GpuIsLost", "LibRmVersionMismatch".
"""

import importlib.util
import json
import os
import sys
import uuid
from pathlib import Path

from fit.units import GiB

SHADOW_FOLDER = Path(__file__).with_name("fake_nvml_path")


def card(total=24 * GiB, *, name="NVIDIA GeForce RTX 4090", prefix="GPU", **settings):
    """`mig` is a list of `card(prefix="MIG")`, with None for an unused slot."""
    defaults = {"foreign": 0, "reserved": 0, "error": "", "memory_error": "", "mig": None}
    defaults["capability"] = (8, 9)
    return {"uuid": f"{prefix}-{uuid.uuid4()}", "name": name, "total": total} | defaults | settings


def book(folder, pid, sizes):
    """Replace all that a process holds, as bytes by UUID."""
    _write(Path(folder) / f"{pid}.json", sizes)


def _write(path, value):
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.replace(path)


class FakeNvml:
    def __init__(self, folder, cards, **settings):
        """Settings: `error`, `v2`, `cuda`, and `processes`, which is how a container sees them:
        "listed", "host_pids", "no_sizes", "empty" or "refused"."""
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.uuids = [each["uuid"] for each in cards]
        self._state = {"cards": cards, "error": "", "v2": True, "cuda": 13020}
        self.set(**{"processes": "listed"} | settings)

    def set(self, **settings):
        self._state |= settings
        _write(self.folder / "machine.json", self._state)

    def set_card(self, index, **settings):
        self._state["cards"][index] |= settings
        self.set()

    def book(self, pid, sizes):
        book(self.folder, pid, sizes)

    def environment(self, base=None):
        env = dict(os.environ if base is None else base)
        env.pop("CUDA_VISIBLE_DEVICES", None)
        path = os.pathsep.join(filter(None, [str(SHADOW_FOLDER), env.get("PYTHONPATH")]))
        return env | {"PYTHONPATH": path, "FAKE_NVML_STATE": str(self.folder)}

    def install(self, monkeypatch):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name in ("PYTHONPATH", "FAKE_NVML_STATE"):
            monkeypatch.setenv(name, self.environment()[name])
        spec = importlib.util.spec_from_file_location("pynvml", SHADOW_FOLDER / "pynvml.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "pynvml", module)
        spec.loader.exec_module(module)
        return self
