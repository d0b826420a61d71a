"""Samples a node: each pool's free bytes, and each instance's share of what is taken."""

from collections.abc import Mapping
from pathlib import Path

from fit.snapshot import RAM, Pool
from placement.probes.gpus import GpuReading, Gpus
from placement.probes.host import Cgroup, ram_pool, usable_cores
from placement.probes.processes import ProcessTree, group_of, resident_bytes
from placement.probes.sample import Sample


class Prober:
    def __init__(
        self, ram_limit_bytes: int | None = None, root: Path = Path("/"), reserve_share: float = 0.0
    ) -> None:
        """`root` is where the machine's /proc, /sys, /dev and /etc are found.

        `reserve_share` of the RAM never counts as free.
        """
        self._reserve_share = reserve_share
        self._ram_limit_bytes = ram_limit_bytes
        self._root = root
        self._cgroup = Cgroup(root)
        self._cores = usable_cores(root, self._cgroup)
        self._gpus = Gpus(root)
        self._trees: dict[str, ProcessTree] = {}

    def sample(self, groups: Mapping[str, int]) -> Sample:
        """Reads the node's memory. `groups` maps each instance to its process group's leader.

        A pool that cannot be read has `free_bytes` None. The instances are read before the free
        bytes, so that memory which an engine takes meanwhile is never counted as room.
        """
        self._trees = {name: self._tree(name, leader) for name, leader in groups.items()}
        pids_of = {name: tree.members() for name, tree in self._trees.items()}
        resident = {name: resident_bytes(pids) for name, pids in pids_of.items()}
        readings = self._gpus.read()
        # A discrete card beside an integrated one is the one worth using.
        readings = [gpu for gpu in readings if not gpu.device.integrated] or readings
        unified = any(gpu.device.integrated for gpu in readings)
        ram = ram_pool(self._root, self._cgroup, self._ram_limit_bytes, self._reserve_share)

        seen, held = {}, {}
        for name, leader in groups.items():
            anonymous, everything = resident[name]
            on_gpus = _gpu_bytes(readings, leader, pids_of[name])
            seen[name], held[name] = {RAM: anonymous, **on_gpus}, {RAM: everything, **on_gpus}
            if unified:
                # Managed memory can be in both figures, so only the larger is a lower bound.
                seen[name][RAM] = max(anonymous, sum(on_gpus.values()))
                held[name][RAM] += sum(on_gpus.values())
        return Sample(
            ram=ram,
            gpus=tuple(_pool(gpu, ram) for gpu in readings),
            unified=unified,
            cores=self._cores,
            seen=seen,
            held=held,
            gpu_error=self._gpus.error,
            cuda_version=self._gpus.cuda_version,
            compute_capability=min(
                filter(None, (gpu.device.compute_capability for gpu in readings)), default=None
            ),
        )

    def _tree(self, name: str, leader: int) -> ProcessTree:
        known = self._trees.get(name)
        return known if known and known.leader == leader else ProcessTree(leader)


def _gpu_bytes(readings: list[GpuReading], leader: int, pids: list[int]) -> dict[str, int]:
    """An instance's bytes by GPU UUID, leaving out each GPU that cannot attribute its memory."""
    found = {}
    for gpu in readings:
        size = sum(n for pid, n in gpu.by_pid.items() if pid in pids or group_of(pid) == leader)
        if size or gpu.complete:
            found[gpu.device.uuid] = size
    return found


def _pool(gpu: GpuReading, ram: Pool) -> Pool:
    device = gpu.device
    memory = ram if device.integrated else gpu
    return Pool(
        key=device.uuid,
        total_bytes=memory.total_bytes,
        free_bytes=memory.free_bytes,
        index=device.index,
        name=device.name,
        bandwidth_bytes_s=device.bandwidth_bytes_s,
    )
