"""The RAM and the cores that this process may use, within its cgroup's limits."""

import os
from pathlib import Path, PurePosixPath

from fit.snapshot import RAM, Pool
from fit.units import KiB
from placement.probes.kernel import figure, read

_NO_LIMIT = 1 << 60
"""v1 writes "no limit" as a number near 2**63."""


class Cgroup:
    def __init__(self, root: Path) -> None:
        self._memory, self._memory_v1 = _folders(root, "memory")
        self._cpu, self._cpu_v1 = _folders(root, "cpu")
        # A container cannot see the folders above its own, but v1 tells it their tightest limit.
        top = read(f"{self._memory[-1]}/memory.stat") if self._memory_v1 else b""
        self._inherited_bytes = figure(top, b"hierarchical_memory_limit ") or _NO_LIMIT

    def memory(self) -> list[tuple[int, int | None]]:
        """(limit, free) in bytes for each level that has a limit. Free is None if unreadable.

        Usage includes cached files, which the kernel drops before it kills, so they count as free.
        """
        levels: list[tuple[int, int | None]] = []
        for folder in self._memory:
            limit = self._limit_bytes(folder)
            if limit >= _NO_LIMIT:
                continue
            name = "memory.usage_in_bytes" if self._memory_v1 else "memory.current"
            usage, stat = read(f"{folder}/{name}"), read(f"{folder}/memory.stat")
            prefix = b"total_" if self._memory_v1 else b""
            cache = sum(
                figure(stat, prefix + label) or 0
                for label in (b"active_file ", b"inactive_file ", b"slab_reclaimable ")
            )
            levels.append((limit, max(0, limit - max(0, int(usage) - cache)) if usage else None))
        return levels

    def cpu_quota(self) -> float | None:
        """The tightest quota, in cores."""
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if self._cpu_v1 else ("cpu.max",)
        quotas = []
        for folder in self._cpu:
            words = [word for name in names for word in read(f"{folder}/{name}").split()]
            if len(words) == 2 and words[0].isdigit():
                quotas.append(int(words[0]) / int(words[1]))
        return min(quotas, default=None)

    def _limit_bytes(self, folder: str) -> int:
        # Past memory.high the kernel throttles a process nearly to a halt, so it is a limit too.
        names = ("memory.limit_in_bytes",) if self._memory_v1 else ("memory.max", "memory.high")
        texts = (read(f"{folder}/{name}").strip() for name in names)
        inherited = self._inherited_bytes if folder == self._memory[-1] else _NO_LIMIT
        return min([inherited, *(int(text) for text in texts if text.isdigit())])


def _folders(root: Path, controller: str) -> tuple[list[str], bool]:
    """The visible folders from this process's own upwards, and whether they are v1."""
    paths = {}
    for line in read(f"{root}/proc/self/cgroup").decode(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    v1 = controller in paths
    own = paths.get(controller if v1 else "")
    if own is None:
        return [], False
    for line in (root / "proc/self/mountinfo").read_text(errors="surrogateescape").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split()[0], filesystem.split()[-1].split(",")
        if (kind == "cgroup" and controller in options) if v1 else kind == "cgroup2":
            shown, point = mount.split()[3:5]
            inner = own.relative_to(shown) if own.is_relative_to(shown) else PurePosixPath()
            return [str(root / point.lstrip("/") / part) for part in (inner, *inner.parents)], v1
    return [], False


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
