"""Byte units and rates, and sizes, durations and devices as people read them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

KiB = 1024
MiB = 1024 * KiB
GiB = 1024 * MiB
GB = 10**9


class Transfer(NamedTuple):
    """A fixed delay, then bytes at a steady rate."""

    fixed_s: float
    bytes_s: float

    def seconds(self, size_bytes: float) -> float:
        return self.fixed_s + size_bytes / self.bytes_s


def format_size(size_bytes: float) -> str:
    if abs(size_bytes) >= GiB:
        return f"{size_bytes / GiB:.2f} GiB"
    if abs(size_bytes) >= MiB:
        return f"{size_bytes / MiB:.0f} MiB"
    return f"{size_bytes / KiB:.0f} KiB"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def place(devices: Iterable[Mapping[str, Any]]) -> str:
    """Names the devices of a plan's JSON by node, as in "a GPU 0 + RAM; b GPU 1"."""
    by_node: dict[str, list[str]] = {}
    for device in devices:
        by_node.setdefault(device["node"], []).append(
            "RAM" if device["gpu"] is None else f"GPU {device['gpu']}"
        )
    return "; ".join(f"{node} {' + '.join(pools)}" for node, pools in by_node.items())
