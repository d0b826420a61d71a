"""Which NVIDIA devices this process may use."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from placement.probes.kernel import read

_INTEGRATED_NAMES = ("GB10", "Orin", "Thor", "Xavier", "Tegra")
_NVIDIA_PCI_VENDOR = b"0x10de"
_DISPLAY_PCI_CLASS = b"0x03"

JETSON = "jetson"
"""The key of a Jetson's GPU where NVML is absent and so gives no UUID. CUDA calls it 0."""


@dataclass(frozen=True, slots=True, kw_only=True)
class NvidiaDevice:
    """A whole card, or one MIG instance of it."""

    uuid: str
    index: int
    """The card's number in `nvidia-smi`."""
    card_uuid: str = ""
    name: str = ""
    handle: Any = None
    """None if NVML cannot open it."""
    integrated: bool = False
    bandwidth_bytes_s: float | None = None
    compute_capability: tuple[int, int] | None = None


def open_card(nvml: Any, index: int) -> list[NvidiaDevice]:
    """The card, or its instances if MIG is on. Raises `NVMLError`."""
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
    card = NvidiaDevice(
        uuid=uuid,
        index=index,
        card_uuid=uuid,
        name=name,
        handle=handle,
        compute_capability=_compute_capability(nvml, handle),
    )
    if not _mig_enabled(nvml, handle):
        integrated = any(word in _INTEGRATED_NAMES for word in name.split())
        bandwidth = _bandwidth_bytes_s(nvml, handle)
        return [replace(card, integrated=integrated, bandwidth_bytes_s=bandwidth)]
    instances = []
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(nvml.NVMLError_NotFound):  # The slots in use can have gaps.
            part = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            part_uuid, part_name = nvml.nvmlDeviceGetUUID(part), nvml.nvmlDeviceGetName(part)
            instances.append(replace(card, uuid=part_uuid, name=part_name, handle=part))
    return instances or [unopened(index, f"{name} in MIG mode with no instance")]


def unopened(index: int, name: str = "") -> NvidiaDevice:
    """A placeholder for a GPU that cannot be read, so that the node is not taken for CPU-only."""
    return NvidiaDevice(uuid=f"unknown-{index}", index=index, name=name)


def visible(devices: Sequence[NvidiaDevice], setting: str | None) -> list[NvidiaDevice]:
    """Apply `CUDA_VISIBLE_DEVICES`, which NVML ignores. Numbers are those of `nvidia-smi`.

    As in CUDA, a UUID may be cut short, and the list ends at the first entry that names nothing.
    """
    if setting is None:
        return list(devices)
    chosen: dict[str, NvidiaDevice] = {}
    for entry in (entry.strip() for entry in setting.split(",")):
        if entry.isdecimal():
            found = [device for device in devices if device.index == int(entry)]
        elif entry.startswith(("GPU-", "MIG-")):
            found = [
                d for d in devices if d.uuid.startswith(entry) or d.card_uuid.startswith(entry)
            ]
            found = found or [device for device in devices if device.handle is None]
        else:
            break
        if len({device.card_uuid for device in found}) != 1:
            break
        chosen.update({device.uuid: device for device in found})
    return sorted(chosen.values(), key=devices.index)


def is_jetson(root: Path) -> bool:
    return (root / "etc/nv_tegra_release").exists()


def has_device_files(root: Path) -> bool:
    """A container has these only for the GPUs that it was given."""
    return any((root / "dev").glob("nvidia[0-9]*"))


def has_card_on_bus(root: Path) -> bool:
    return any(
        read(f"{slot}/vendor").startswith(_NVIDIA_PCI_VENDOR)
        and read(f"{slot}/class").startswith(_DISPLAY_PCI_CLASS)
        for slot in (root / "sys/bus/pci/devices").glob("*")
    )


def _mig_enabled(nvml: Any, handle: Any) -> bool:
    try:
        return bool(nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE)
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        return False


def _compute_capability(nvml: Any, handle: Any) -> tuple[int, int] | None:
    try:
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    except nvml.NVMLError:
        return None
    return major, minor


def _bandwidth_bytes_s(nvml: Any, handle: Any) -> float | None:
    try:
        clock_mhz = nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_MEM)
        bus_bits = nvml.nvmlDeviceGetMemoryBusWidth(handle)
    except nvml.NVMLError:
        return None
    return float(2 * clock_mhz * 1e6 * bus_bits / 8) or None  # Two transfers a cycle.
