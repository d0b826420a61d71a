"""The RAM and the cores that this process may use, within its cgroup's limits."""

import os
from pathlib import Path

from fit.snapshot import RAM, Pool
from fit.units import KiB
from placement.probes.cgroup import Cgroup
from placement.probes.kernel import figure, read


def ram_pool(
    root: Path, cgroup: Cgroup, limit_bytes: int | None, reserve_share: float = 0.0
) -> Pool:
    meminfo = read(f"{root}/proc/meminfo")
    available = figure(meminfo, b"MemAvailable:")
    machine = (figure(meminfo, b"MemTotal:") or 0) * KiB
    levels = [(machine, None if available is None else available * KiB), *cgroup.memory()]
    known = [free for _, free in levels if free is not None]
    total = min(total for total, _ in levels)
    free = max(0, min(known) - int(total * reserve_share)) if len(known) == len(levels) else None
    return Pool(key=RAM, total_bytes=total, free_bytes=free, limit_bytes=limit_bytes)


def usable_cores(root: Path, cgroup: Cgroup) -> int:
    """Physical cores within the affinity mask and the quota. More threads than this only spin."""
    siblings = {
        read(f"{root}/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return max(1, int(min(len(siblings), cgroup.cpu_quota() or len(siblings))))
