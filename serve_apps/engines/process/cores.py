"""Shares a node's cores among the engines that are computing on them.

llama.cpp's threads meet at hundreds of barriers for each token. When one of them has no core, the
others wait for it, so too many threads are many times slower than too few. An engine's thread count
is fixed at its start, so engines that do not fit together are stopped and continued in rotation.
"""

import asyncio
import signal
from collections.abc import Sequence

from serve_apps.engines.process.guarded import GuardedProcess

_SLICE_S = 0.15
_FIRST_SLICE_S = 0.3
"""Enough to read a short prompt, and not so long that other streams seem to hang."""


class CoreSharing:
    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._line: list[GuardedProcess] = []
        self._paused: set[GuardedProcess] = set()
        self._taking_turns: set[GuardedProcess] = set()
        self._timer: asyncio.TimerHandle | None = None

    def update(self, busy: Sequence[GuardedProcess]) -> None:
        if busy or self._line:
            # A newcomer goes first: someone is waiting for its first token.
            newcomers = [process for process in busy if process not in self._line]
            self._line = newcomers + [process for process in self._line if process in busy]
            if newcomers and self._timer:
                self._timer.cancel()
                self._timer = None
            self._apply(_FIRST_SLICE_S if newcomers else _SLICE_S)

    def _apply(self, slice_s: float) -> None:
        paused, threads = set(), 0
        for place, process in enumerate(self._line):
            threads += process.threads
            if place and threads > self._cores:
                paused.add(process)
        taking_turns = set(self._line) if paused else set()
        for process in taking_turns | self._taking_turns:
            process.takes_turns = process in taking_turns
        self._taking_turns = taking_turns
        for process in paused - self._paused:
            process.group.send_signal(signal.SIGSTOP)
        for process in self._paused - paused:
            process.group.send_signal(signal.SIGCONT)
        self._paused = paused
        if paused and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(slice_s, self._rotate)

    def _rotate(self) -> None:
        self._timer = None
        self._line.sort(key=lambda process: process not in self._paused)
        self._apply(_SLICE_S)
