"""The runner's state for one engine: its HTTP session, its liveness and its model files."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import aiohttp
import psutil

from placement.config.catalogue.source import parse_source
from placement.probes.processes import ProcessTree
from placement.protocol.reports import Pause
from serve_apps.addresses import LOOPBACK
from serve_apps.engines.interface import EngineOrder, EngineProcess

KEEP_ALIVE_S = 2.0
"""Under the 5 s after which the engines close an idle connection."""
_MODEL_SUFFIXES = frozenset({".gguf", ".jinja", ".json", ".model", ".safetensors", ".txt"})
"""The files of a model's folder that decide its answers."""
_Stamp = tuple[int, int, int]


class FileWatch:
    """Notices changes to an engine's files. Create it before the engine starts; close it after."""

    def __init__(self, order: EngineOrder | None) -> None:
        self.stamps = {path: _stamp(path) for path in map(str, _inputs(order) if order else ())}
        self._mapped: dict[int, _Stamp | None] = {}
        for path in filter(None, (*order.files.weights, order.files.draft)) if order else ():
            self._mapped[os.open(path, os.O_PATH)] = self.stamps[str(path)]

    def changed(self) -> bool:
        """Whether a restarted engine would read other bytes. A deleted file is not a change."""
        return any(_stamp(path) not in (was, None) for path, was in self.stamps.items())

    def overwritten(self) -> bool:
        """Whether the weights that the engine has mapped were written to in place.

        The kernel updates a file's mtime before writing, so output read before a False is sound.
        """
        return any(_stamp(descriptor) != was for descriptor, was in self._mapped.items())

    def close(self) -> None:
        while self._mapped:
            os.close(self._mapped.popitem()[0])


def _stamp(file: str | int) -> _Stamp | None:
    try:
        status = os.stat(file)  # noqa: PTH116 - it takes a descriptor too
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _inputs(order: EngineOrder) -> Iterator[Path]:
    """What the engine reads, what that was converted from, and files in `args` such as adapters."""
    files, spec = order.files, order.spec
    yield from filter(None, (*files.weights, files.projector, files.draft))
    # An adapter that is missing is watched too, so that its arrival is noticed.
    for lora in spec.sources[1:]:
        if isinstance(path := parse_source(lora), Path) and not path.is_dir():
            yield path
    yield from (path for path in files.loras.values() if path.is_file())
    for source in map(parse_source, spec.sources):
        if isinstance(source, Path):
            folder = source.parent if source.suffix == ".safetensors" else source
            yield from (path for path in folder.glob("*") if path.suffix in _MODEL_SUFFIXES)
    for value in spec.args.values():
        # llama.cpp takes lists of adapters, each with a scale after a colon.
        words = str(value).replace(":", ",").split(",")
        yield from (Path(word) for word in words if os.path.isfile(word))  # noqa: PTH113


class EngineHandle:
    def __init__(self, process: EngineProcess, files: FileWatch, takes_media: bool) -> None:
        self.process = process
        self.files = files
        self.takes_media = takes_media
        self.state_key = process.state_format and (process.state_format, *files.stamps.items())
        """The key under which its conversations are saved."""
        self.produced = False
        """The engine has sent output since the last tick."""
        self.counter: float | None = None
        """`Progress.counter` at the last poll. The engine has progressed if that changes."""
        self.polling = False
        self.pause: Pause | None = None
        """Why the engine is paused, as of the last call to `frozen_s`."""
        self.abandoned: list[int] = []
        """Cancelled or set-aside requests that the engine may still be working on."""
        connector: Callable[..., aiohttp.BaseConnector] = aiohttp.TCPConnector
        if not process.port:
            connector = partial(aiohttp.UnixConnector, str(process.socket))
        self.session = aiohttp.ClientSession(
            f"http://{LOOPBACK}:{process.port}" if process.port else "http://localhost",
            connector=connector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        )
        self._processes = ProcessTree(process.pid)
        self._running_at = time.monotonic()

    def frozen_s(self, busy: bool) -> float:
        """How long a process of this engine has been suspended. Call it on each tick.

        A busy engine gives 0: it is judged by its progress, and core sharing may suspend it.
        """
        now = time.monotonic()
        if self.process.shares_cores:
            self.pause = "taking turns"
        else:
            self.pause = "suspended" if any(map(_suspended, self._processes.members())) else None
        if busy or self.pause != "suspended":
            self._running_at = now
        return now - self._running_at


def _suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
