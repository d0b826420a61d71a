"""What Roost keeps in Ray's key-value store, which outlives any one controller process.

The store has no public interface, so this is the only module that calls it. It also outlives an
upgrade: a record must be JSON or plain values, unless only the actor that wrote it reads it.
"""

import contextlib
import pickle
from typing import TypeVar

import msgspec
import psutil
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from placement.controller.messages import VersionedCatalogue

CATALOGUE = b"roost-catalogue"
DRAINS = b"roost-drains"
KNOWN_NODES = b"roost-known-nodes"
PROCESS = b"roost-controller"
DEPLOYED_PROTOCOL = b"roost-protocol"

Record = TypeVar("Record")


def load(key: bytes, kind: type[Record]) -> Record | None:
    content = _internal_kv_get(key)
    return msgspec.json.decode(content, type=kind) if content else None


def save(key: bytes, record: object) -> None:
    _internal_kv_put(key, msgspec.json.encode(record))


def load_catalogue(controller_id: str) -> VersionedCatalogue | None:
    """The catalogue that this actor applied last, before its process restarted."""
    author, _, content = (_internal_kv_get(CATALOGUE) or b"").partition(b" ")
    return pickle.loads(content) if author == controller_id.encode() else None


def save_catalogue(controller_id: str, catalogue: VersionedCatalogue) -> None:
    _internal_kv_put(CATALOGUE, controller_id.encode() + b" " + pickle.dumps(catalogue))


def save_controller_process() -> None:
    process = psutil.Process()
    _internal_kv_put(PROCESS, pickle.dumps((process.pid, process.create_time())))


def controller_process() -> psutil.Process | None:
    """Finds the controller's process without calling it, as it may be frozen. Use on the head."""
    if stored := _internal_kv_get(PROCESS):
        pid, created = pickle.loads(stored)
        with contextlib.suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(pid)).create_time() == created:
                return process
    return None
