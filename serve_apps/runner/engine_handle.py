"""A running engine as the runner sees it: its connections, and its signs of life."""

import time
from collections.abc import Callable
from functools import partial

import aiohttp
import psutil

from placement.probes.family import Family
from placement.protocol.reports import Pause
from serve_apps.addresses import LOOPBACK
from serve_apps.engines import EngineProcess
from serve_apps.runner.file_watch import FileWatch

KEEP_ALIVE_S = 2.0
"""Under the 5 s after which the engines close an idle connection."""


class EngineHandle:
    def __init__(self, process: EngineProcess, files: FileWatch, takes_media: bool) -> None:
        self.process = process
        self.files = files
        self.takes_media = takes_media
        self.state_key = process.state_format and (process.state_format, *files.stamps.items())
        """What its saved conversations go under."""
        self.produced = False
        """It has sent output since it was last polled."""
        self.counter: float | None = None
        self.polling = False
        self.pause: Pause | None = None
        """As `frozen_s` last found it."""
        self.abandoned: list[int] = []
        """Requests that it may still work on, though they were set aside or lost their clients."""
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
        self._family = Family(process.pid)
        self._running_at = time.monotonic()

    def frozen_s(self, busy: bool) -> float:
        """How long one of its processes has been suspended, as far as each call has seen.

        A busy engine is judged by its progress instead, and may be suspended to share the cores.
        """
        now = time.monotonic()
        if self.process.takes_turns:
            self.pause = "taking turns"
        else:
            self.pause = "suspended" if any(map(_suspended, self._family.members())) else None
        if busy or self.pause != "suspended":
            self._running_at = now
        return now - self._running_at


def _suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
