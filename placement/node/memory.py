"""Attributes a GPU's bytes to instances when the driver's figures for processes do not."""

from collections.abc import Iterable, Mapping

from placement.probes.sample import Sample


def unexplained_bytes(sample: Sample, known: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """By GPU, the bytes in use that none of the `known` holdings accounts for."""
    used = {g.key: g.total_bytes - g.free_bytes for g in sample.gpus if g.free_bytes is not None}
    for holding in known:
        for key, size in holding.items():
            if key in used:
                used[key] -= size
    return used
