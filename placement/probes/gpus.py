"""Reads each GPU's memory and processes through NVML."""

import os
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from fit.units import MiB
from placement.probes import devices
from placement.probes.devices import JETSON, NvidiaDevice
from placement.probes.kernel import read
from placement.probes.processes import group_of

_EMPTY_BYTES = 64 * MiB
"""Less than any CUDA context takes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuReading:
    device: NvidiaDevice
    total_bytes: int = 0
    free_bytes: int | None = None
    by_pid: dict[int, int] = field(default_factory=dict)
    complete: bool = False
    """A process missing from `by_pid` is known to hold nothing."""


class Gpus:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._nvml: Any = import_module("pynvml")  # Here, to spare most commands its 50 ms.
        self._setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._initialised = False
        self._found: list[NvidiaDevice] = []
        self._visible: list[NvidiaDevice] = []
        self._total_bytes: dict[str, int] = {}
        self.cuda_version: tuple[int, int] | None = None
        self.error = ""
        self._discover()

    def read(self) -> list[GpuReading]:
        # On a cluster, the runner changes this as Ray grants it GPUs.
        setting, self._setting = self._setting, os.environ.get("CUDA_VISIBLE_DEVICES")
        if self.error or setting != self._setting:
            self._discover()
        return [self._read(device) for device in self._visible]

    def _discover(self) -> None:
        """Lists the devices. One that was seen before is kept, so a failure cannot hide a GPU."""
        nvml, self.error = self._nvml, ""
        try:
            if not self._initialised:
                nvml.nvmlInit()
                self._initialised = True
            found = [d for index in range(nvml.nvmlDeviceGetCount()) for d in self._open(index)]
            version = nvml.nvmlSystemGetCudaDriverVersion_v2()
            self.cuda_version = (version // 1000, version % 1000 // 10)
        except nvml.NVMLError as error:
            found = self._found or self._without_nvml(error)
            if any(not device.integrated for device in found):
                self.error = f"NVML failed: {error}"
        indexes = {device.index for device in found}
        self._found = found + [device for device in self._found if device.index not in indexes]
        self._visible = devices.visible(self._found, self._setting)
        if all(device.handle is not None for device in self._visible):
            self.error = ""  # The failed GPU is not visible, or `_read` will report it again.

    def _open(self, index: int) -> list[NvidiaDevice]:
        try:
            opened = devices.open_card(self._nvml, index)
        except self._nvml.NVMLError_NoPermission:
            return []  # A device cgroup denies access to it, and CUDA skips it too.
        except self._nvml.NVMLError as error:
            self.error = f"NVML cannot open GPU {index}: {error}"
            return [d for d in self._found if d.index == index] or [devices.unopened(index)]
        if opened[0].handle is None:
            self.error = f"GPU {index} is an {opened[0].name}"
        return opened

    def _without_nvml(self, error: Exception) -> list[NvidiaDevice]:
        if devices.is_jetson(self._root):
            return [NvidiaDevice(uuid=JETSON, index=0, name="NVIDIA Jetson", integrated=True)]
        if isinstance(error, self._nvml.NVMLError_LibraryNotFound):
            present = devices.has_device_files(self._root)
        elif isinstance(error, self._nvml.NVMLError_DriverNotLoaded):
            present = devices.has_device_files(self._root) or devices.has_card_on_bus(self._root)
        else:
            present = True
        # Without NVML the card's number is unknown, so assume the first that is visible.
        first = (self._setting or "").split(",")[0].strip()
        return [devices.unopened(int(first) if first.isdecimal() else 0)] if present else []

    def _read(self, device: NvidiaDevice) -> GpuReading:
        if device.handle is None:
            return GpuReading(device=device)
        # Read processes first, so that memory taken between the two calls is not counted as room.
        by_pid = self._processes(device)
        complete = bool(by_pid) and all(
            size and group_of(pid) is not None and not _serves_mps(pid)
            for pid, size in by_pid.items()
        )
        if device.integrated:
            return GpuReading(device=device, by_pid=by_pid, complete=complete)
        try:
            memory = self._memory(device)
        except self._nvml.NVMLError as error:
            self.error = f"NVML cannot read the memory of GPU {device.index}: {error}"
            return GpuReading(device=device, total_bytes=self._total_bytes.get(device.uuid, 0))
        self._total_bytes[device.uuid] = memory.total - getattr(memory, "reserved", 0)
        return GpuReading(
            device=device,
            total_bytes=self._total_bytes[device.uuid],
            free_bytes=memory.free,
            by_pid=by_pid,
            complete=complete or memory.used < _EMPTY_BYTES,
        )

    def _memory(self, device: NvidiaDevice) -> Any:
        nvml = self._nvml
        try:
            return nvml.nvmlDeviceGetMemoryInfo(device.handle, version=nvml.nvmlMemory_v2)
        except nvml.NVMLError:  # Older drivers and WSL have only v1.
            return nvml.nvmlDeviceGetMemoryInfo(device.handle)

    def _processes(self, device: NvidiaDevice) -> dict[int, int]:
        """In a container the list may be refused or empty, or hold the host's pids or no sizes."""
        try:
            listed = self._nvml.nvmlDeviceGetComputeRunningProcesses(device.handle)
        except self._nvml.NVMLError:
            return {}
        return {process.pid: process.usedGpuMemory or 0 for process in listed}


def _serves_mps(pid: int) -> bool:
    """Under MPS the driver lists its server, and not the engines that work through it."""
    return read(f"/proc/{pid}/comm").startswith(b"nvidia-cuda-mps")
