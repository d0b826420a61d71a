"""Reading RAM, cores and an engine's processes, inside and outside cgroup limits."""

import os
import subprocess

import pytest

from fit.snapshot import RAM
from fit.units import GiB, MiB
from placement.probes import Prober

V2 = {
    "proc/self/cgroup": "0::/pod/box",
    "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/",
    "proc/self/mountinfo": (
        "1 0 0:1 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
        "2 0 0:2 /docker/abc /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "3 0 0:3 /docker/abc /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
    ),
}
V1_NO_LIMIT = 9223372036854771712


def v2_level(path, limit, usage, cache=0):
    stat = f"file {cache + GiB}\nshmem {GiB}\ninactive_file {cache // 4}\n"
    return {
        f"sys/fs/cgroup/{path}/memory.max": limit,
        f"sys/fs/cgroup/{path}/memory.current": usage,
        f"sys/fs/cgroup/{path}/memory.stat": f"{stat}active_file {cache * 3 // 4}",
    }


def v1_level(limit, usage, cache=0, inherited=V1_NO_LIMIT):
    stat = f"active_file 1\nhierarchical_memory_limit {inherited}\ntotal_active_file {cache}"
    return {
        "sys/fs/cgroup/memory/memory.limit_in_bytes": limit,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": usage,
        "sys/fs/cgroup/memory/memory.stat": stat,
    }


def ram_gib(root):
    ram = Prober(root=root).sample({}).ram
    return ram.total_bytes / GiB, ram.free_bytes / GiB


@pytest.mark.parametrize(
    "files",
    [
        V2 | v2_level("pod/box", 16 * GiB, 15 * GiB, cache=12 * GiB),
        V1 | v1_level(16 * GiB, 15 * GiB, cache=12 * GiB),
        V1 | v1_level(V1_NO_LIMIT, 15 * GiB, cache=12 * GiB, inherited=16 * GiB),
    ],
)
def test_cached_model_files_in_a_container_count_as_free(machine, files):
    assert ram_gib(machine(files)) == (16, 13)


@pytest.mark.parametrize(
    "files",
    [
        {},
        V2 | v2_level("pod/box", "max", 15 * GiB),
        V1 | v1_level(V1_NO_LIMIT, 15 * GiB),
        V2 | v2_level("pod/box", 500 * GiB, 15 * GiB),
    ],
)
def test_with_no_limit_the_machines_figures_stand(machine, files):
    assert ram_gib(machine(files)) == (64, 60)


def test_a_parent_filled_by_its_other_children_binds(machine):
    files = V2 | v2_level("pod/box", 16 * GiB, 2 * GiB) | v2_level("pod", 32 * GiB, 29 * GiB)
    assert ram_gib(machine(files)) == (16, 3)


def test_the_throttling_limit_binds_too(machine):
    files = V2 | v2_level("pod", "max", 2 * GiB) | {"sys/fs/cgroup/pod/memory.high": 8 * GiB}
    assert ram_gib(machine(files)) == (8, 6)


@pytest.mark.parametrize(
    "files", [{"proc/meminfo": "MemTotal: 1 kB"}, V2 | {"sys/fs/cgroup/pod/memory.max": GiB}]
)
def test_ram_that_cannot_be_read_is_unknown(machine, files):
    assert Prober(root=machine(files)).sample({}).ram.free_bytes is None


@pytest.mark.parametrize(
    ("affinity", "files", "cores"),
    [
        (range(16), {}, 8),
        ([0, 8, 1], {}, 2),
        (range(16), V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000"}, 8),
        (range(16), V2 | {"sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (
            range(16),
            V1
            | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 50000}
            | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000},
            1,
        ),
    ],
)
def test_cores_are_physical_and_within_the_affinity_and_quota(
    machine, monkeypatch, affinity, files, cores
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(affinity))
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    machine({path.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    assert Prober(root=machine(files)).sample({}).cores == cores


def test_this_machine_is_read_and_the_cap_is_carried():
    ram = Prober(GiB).sample({}).ram
    assert 0 < ram.free_bytes <= ram.total_bytes
    assert ram.limit_bytes == GiB


def test_a_mapped_file_is_held_and_not_seen(group, tmp_path):
    weights = tmp_path / "weights"
    weights.write_bytes(bytes(40 * MiB))
    if subprocess.check_output(["stat", "-f", "-c", "%T", weights]).strip() == b"tmpfs":
        pytest.skip("files on tmpfs are shared memory")
    engine, _ = group(
        f"import mmap; file = open({str(weights)!r})\n"
        "mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)\n"
        "mapped[::4096]; print(flush=True)"
    )
    sample = Prober().sample({"a": engine.pid})
    assert sample.held["a"][RAM] > 40 * MiB > sample.seen["a"][RAM]


WORKER = "kept = b'x' * (80 << 20); print(flush=True); import time; time.sleep(600)"
SPAWN = f"subprocess.Popen([sys.executable, '-c', {WORKER!r}])"


@pytest.mark.parametrize(
    "spawn",
    [SPAWN, f"threading.Thread(target=lambda: {SPAWN}.wait()).start()"],
    ids=["main thread", "another thread"],
)
def test_descendants_count_even_after_the_leader_dies(group, spawn):
    leader, _ = group(f"import subprocess, sys, threading; {spawn}")
    other, _ = group()
    prober, groups = Prober(), {"a": leader.pid, "b": other.pid}
    seen = prober.sample(groups).seen
    assert seen["a"][RAM] > 80 * MiB > seen["b"][RAM] > 0
    for process in (leader, other):
        process.kill()
        process.wait()
    seen = prober.sample(groups).seen
    assert seen["a"][RAM] > 80 * MiB > seen["b"][RAM] == 0
