"""Pauses an engine's computing threads in mid-step, while the rest of the process runs on."""

import _thread
import os
import time
from collections.abc import Callable

_LOOK_S = 0.0002
_STRAGGLERS_S = 0.02
"""Threads that are told to spin never come to rest, so they are awaited only this long."""


class Gate:
    """`divert(True)` makes the threads call `pass_through` between operations, until `False`."""

    def __init__(self, divert: Callable[[bool], None]) -> None:
        self._divert = divert
        self._closed = _thread.allocate_lock()
        self._is_closed = False
        self._reached_at: float | None = None

    def close(self) -> None:
        if not self._is_closed:
            self._closed.acquire()
            self._is_closed = True
            self._divert(True)

    def open(self) -> None:
        if self._is_closed:
            self._divert(False)
            self._is_closed, self._reached_at = False, None
            self._closed.release()

    def pass_through(self) -> None:
        if self._is_closed:
            self._reached_at = time.monotonic()
        with self._closed:
            pass

    def await_rest(self) -> None:
        """Return once the operation that was under way is over, and touches no more pages."""
        while _others_run():
            if self._reached_at and time.monotonic() > self._reached_at + _STRAGGLERS_S:
                return
            time.sleep(_LOOK_S)


def _others_run() -> bool:
    own = str(_thread.get_native_id())
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208 - pathlib is large
        try:
            with open(f"/proc/self/task/{thread}/stat", "rb", buffering=0) as file:  # noqa: PTH123
                state = file.read(128).rpartition(b") ")[2][:1]
        except OSError:
            continue
        if thread != own and state in (b"R", b"D"):
            return True
    return False
