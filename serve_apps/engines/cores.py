"""Shares a node's cores among the engines that are computing on them.

llama.cpp's threads meet at hundreds of barriers for each token. When one of them has no core, the
others wait for it, so too many threads are many times slower than too few.
"""

import asyncio
import contextlib
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from serve_apps.engines.process import GuardedProcess

_TURN_S = 0.04
_WATCH_S = 0.1
_USABLE_PART = 0.55
"""A core counts as free if other programs leave this much of it."""


def divide(cores: int, limits: Sequence[int]) -> list[int]:
    """Even shares, each within its limit and at least 1. What one cannot use goes to the rest."""
    shares = [1] * len(limits)
    for done, index in enumerate(sorted(range(len(limits)), key=limits.__getitem__)):
        shares[index] = max(1, min(limits[index], cores // (len(limits) - done)))
        cores -= shares[index]
    return shares


class Shares:
    """Sets the threads of busy engines. Has no timer running while none is busy."""

    def __init__(self, cores: int) -> None:
        self._cores = self._free_cores = cores
        self._busy: Sequence[GuardedProcess] = ()
        self._reserved = 0
        self._meter = FreeCores()
        self._worked: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None

    def update(self, busy: Sequence[GuardedProcess], reserved: int) -> None:
        self._busy, self._reserved = busy, reserved
        if not busy:
            return
        limits = [process.max_threads for process in busy]
        batch = divide(self._cores - reserved, limits)
        # A batch has few barriers for its work, and loses nothing by competing with others.
        single = divide(min(self._cores - reserved, self._free_cores), limits)
        for process, for_batch, for_single in zip(busy, batch, single, strict=True):
            process.use_threads(for_batch, for_single)
            self._worked.add(process.pid)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_WATCH_S, self._watch)

    def _watch(self) -> None:
        worked, self._worked, self._timer = self._worked, set(), None
        if (free := self._meter.read(worked)) is not None:
            # On a crowded host the kernel may owe us more than looks free.
            self._free_cores = max(self._cores // 2, int(free + 1 - _USABLE_PART))
        self.update(self._busy, self._reserved)


class FreeCores:
    """Measures how many CPUs other programs leave to the engines."""

    def __init__(self) -> None:
        self._cpus = {b"cpu%d" % cpu for cpu in os.sched_getaffinity(0)}
        self._ticks = self._node_ticks()
        self._engine_ticks: dict[int, int] = {}

    def read(self, engines: set[int]) -> float | None:
        """The mean since the last reading. `engines` are the ids of those that worked since."""
        (total_before, free_before), self._ticks = self._ticks, self._node_ticks()
        total, free = self._ticks[0] - total_before, self._ticks[1] - free_before
        for pid in engines | self._engine_ticks.keys():
            before = self._engine_ticks.pop(pid, 0)
            with contextlib.suppress(OSError):
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                self._engine_ticks[pid] = int(fields[11]) + int(fields[12])
                free += self._engine_ticks[pid] - before
        return len(self._cpus) * free / total if total > 0 else None

    def _node_ticks(self) -> tuple[int, int]:
        total = free = 0
        for line in Path("/proc/stat").read_bytes().splitlines():
            if line.partition(b" ")[0] in self._cpus:
                user, nice, system, idle, iowait, irq, softirq = map(int, line.split()[1:8])
                free += nice + idle + iowait
                total += user + nice + system + idle + iowait + irq + softirq
        return total, free


class Turns:
    """Runs engines that cannot change their threads by turns, where they do not fit together."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._line: list[GuardedProcess] = []
        self._paused: set[GuardedProcess] = set()
        self._timer: asyncio.TimerHandle | None = None

    def update(self, busy: Sequence[GuardedProcess]) -> None:
        if busy or self._line:
            # A newcomer goes first: someone is waiting for its first token.
            newcomers = [process for process in busy if process not in self._line]
            self._line = newcomers + [process for process in self._line if process in busy]
            self._apply()

    def _apply(self) -> None:
        paused, threads = set(), 0
        for place, process in enumerate(self._line):
            threads += process.max_threads
            if place and threads > self._cores:
                paused.add(process)
        for process in paused - self._paused:
            process.group.send_signal(signal.SIGSTOP)
        for process in self._paused - paused:
            process.group.send_signal(signal.SIGCONT)
        self._paused = paused
        if paused and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TURN_S, self._rotate)

    def _rotate(self) -> None:
        self._timer = None
        self._line.sort(key=lambda process: process not in self._paused)
        self._apply()
