"""Finds an engine's processes and their RAM, without scanning every process on the machine."""

import os
import time
from contextlib import suppress

from fit.units import KiB
from placement.probes.kernel import figure, read

_ALL_THREADS_EVERY_S = 5.0


class ProcessTree:
    """A process group's leader and its descendants, including known ones whose parent has died."""

    def __init__(self, leader: int) -> None:
        self.leader = leader
        self._groups: dict[int, int] = {}
        self._all_threads_due = 0.0

    def members(self) -> list[int]:
        # The kernel lists children by thread. Engines have dozens and spawn from the main one,
        # so the others are read only now and then.
        now = time.monotonic()
        all_threads = now >= self._all_threads_due
        if all_threads:
            self._all_threads_due = now + _ALL_THREADS_EVERY_S
        # A known pid that is now in another group has been reused by an unrelated process.
        pending = [pid for pid, group in self._groups.items() if group_of(pid) == group]
        pending.append(self.leader)
        self._groups = {}
        while pending:
            pid = pending.pop()
            if pid not in self._groups and (group := group_of(pid)) is not None:
                self._groups[pid] = group
                pending += _children(pid, all_threads)
        return list(self._groups)


def group_of(pid: int) -> int | None:
    """None if there is no such process."""
    try:
        return os.getpgid(pid) if pid > 0 else None
    except OSError:
        return None


def resident_bytes(pids: list[int]) -> tuple[int, int]:
    """(anonymous, all) bytes in RAM. Pinned buffers are shared memory, and count as anonymous.

    Processes of one engine map the same libraries and segments, so only the largest counts.
    """
    private = shared = mapped = 0
    for pid in pids:
        status = read(f"/proc/{pid}/status")
        anonymous, segments = figure(status, b"RssAnon:") or 0, figure(status, b"RssShmem:") or 0
        private += anonymous
        shared = max(shared, segments)
        mapped = max(mapped, (figure(status, b"VmRSS:") or 0) - anonymous - segments)
    return (private + shared) * KiB, (private + shared + mapped) * KiB


def _children(pid: int, all_threads: bool) -> list[int]:
    threads = [str(pid)]
    if all_threads:
        with suppress(OSError):
            threads = os.listdir(f"/proc/{pid}/task")  # noqa: PTH208
    return [
        int(child)
        for thread in threads
        for child in read(f"/proc/{pid}/task/{thread}/children").split()
    ]
