"""Shadows `pynvml` with a driver that answers from the folder named by FAKE_NVML_STATE.

Errors and constants are the real package's. See tests/support/fake_nvml.py.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

_here = Path(__file__).resolve().parent
_spec = importlib.machinery.PathFinder.find_spec(
    "pynvml", [entry for entry in sys.path if Path(entry).resolve() != _here]
)
_real = importlib.util.module_from_spec(_spec)
_shadow, sys.modules["pynvml"] = sys.modules.get("pynvml"), _real
_spec.loader.exec_module(_real)  # It adds its error classes to sys.modules["pynvml"].
sys.modules["pynvml"] = _shadow or _real


def __getattr__(name):
    value = getattr(_real, name)
    if name.startswith("nvml") and callable(value):
        raise AttributeError(f"the fake NVML has no {name}")
    return value


def _folder():
    return Path(os.environ["FAKE_NVML_STATE"])


def _state():
    state = json.loads((_folder() / "machine.json").read_text())
    _fail(state["error"])
    return state


def _fail(error):
    if error:
        raise getattr(_real, f"NVMLError_{error}")()


def _card(uuid):
    cards = _state()["cards"]
    card = next(c for top in cards for c in (top, *(top["mig"] or ())) if c and c["uuid"] == uuid)
    _fail(card["error"])
    return card


def _running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _bookings(uuid):
    sizes = {
        int(path.stem): json.loads(path.read_text()).get(uuid, 0)
        for path in _folder().glob("[0-9]*.json")
        if _running(path.stem)
    }
    return {pid: size for pid, size in sizes.items() if size}


def nvmlInit():
    _state()


def nvmlShutdown():
    pass


def nvmlSystemGetCudaDriverVersion_v2():
    return _state()["cuda"]


def nvmlDeviceGetCount():
    return len(_state()["cards"])


def nvmlDeviceGetHandleByIndex(index):
    return nvmlDeviceGetUUID(_state()["cards"][index]["uuid"])


def nvmlDeviceGetUUID(handle):
    return _card(handle)["uuid"]


def nvmlDeviceGetName(handle):
    return _card(handle)["name"]


def nvmlDeviceGetCudaComputeCapability(handle):
    return tuple(_card(handle)["capability"])


def nvmlDeviceGetMigMode(handle):
    _fail("NotSupported" if _card(handle)["mig"] is None else "")
    return [_real.NVML_DEVICE_MIG_ENABLE] * 2


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, index):
    instance = dict(enumerate(_card(handle)["mig"])).get(index)
    _fail("" if instance else "NotFound")
    return instance["uuid"]


def nvmlDeviceGetMaxClockInfo(handle, clock):
    return 10501


def nvmlDeviceGetMemoryBusWidth(handle):
    return 384


def nvmlDeviceGetMemoryInfo(handle, version=None):
    card = _card(handle)
    _fail(card["memory_error"] or ("NoPermission" if card["mig"] is not None else ""))
    total, reserved = card["total"], card["reserved"]
    used = card["foreign"] + sum(_bookings(handle).values())
    free = max(0, total - reserved - used)
    if version is None:
        return SimpleNamespace(total=total, free=free, used=used + reserved)
    _fail("" if _state()["v2"] else "FunctionNotFound")
    return SimpleNamespace(total=total, free=free, used=used, reserved=reserved)


def nvmlDeviceGetComputeRunningProcesses(handle):
    _card(handle)
    mode = _state()["processes"]
    _fail("NoPermission" if mode == "refused" else "")
    return [
        SimpleNamespace(
            pid=pid + (1 << 23 if mode == "host_pids" else 0),
            usedGpuMemory=None if mode == "no_sizes" else size,
        )
        for pid, size in _bookings(handle).items()
        if mode != "empty"
    ]
