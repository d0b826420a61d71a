"""Byte units, and sizes and durations as people read them."""

KiB = 1024
MiB = 1024 * KiB
GiB = 1024 * MiB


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
