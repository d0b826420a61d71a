"""The NVIDIA cards that Roost knows, with their published memory, bandwidth and compute."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from fit.snapshot import Pool
from fit.units import GB, MiB

TFLOPS = 1e12


class Card(NamedTuple):
    memory_bytes: int
    """As the driver reports it."""
    bandwidth_bytes_s: float
    flops: float
    """The tensor cores' rate for dense FP16 with FP32 accumulation."""
    shader_flops: float
    """FP32 outside the tensor cores, where quantised weights are unpacked."""
    pcie: int = 4
    """The generation of its bus. Each is twice as fast as the last."""
    fp8: bool = False
    nvlink: bool = False
    unified: bool = False


def _card(mib: int, gb_s: float, tensor: float, shader: float, pcie: int = 4, **has: bool) -> Card:
    return Card(mib * MiB, gb_s * GB, tensor * TFLOPS, shader * TFLOPS, pcie, **has)


NAMED_GPUS: Mapping[str, Card] = {
    "T4": _card(15360, 320, 65, 8.1, pcie=3),
    "V100": _card(32768, 900, 125, 15.7, nvlink=True, pcie=3),
    "A10": _card(23028, 600, 125, 31.2),
    "A10G": _card(23028, 600, 70, 31.5),
    "A30": _card(24576, 933, 165, 10.3),
    "A40": _card(46068, 696, 150, 37.4),
    "A100": _card(81920, 2039, 312, 19.5, nvlink=True),
    "A100 40GB": _card(40960, 1555, 312, 19.5, nvlink=True),
    "A100 PCIe": _card(81920, 1935, 312, 19.5),
    "L4": _card(23034, 300, 121, 30.3, fp8=True),
    "L40": _card(46068, 864, 181, 90.5, fp8=True),
    "L40S": _card(46068, 864, 362, 91.6, fp8=True),
    "H20": _card(97871, 4000, 148, 39.5, fp8=True, nvlink=True, pcie=5),
    "H100": _card(81559, 3350, 989, 66.9, fp8=True, nvlink=True, pcie=5),
    "H100 PCIe": _card(81559, 2000, 756, 51.2, fp8=True, pcie=5),
    "H100 NVL": _card(95830, 3900, 835, 60.3, fp8=True, pcie=5),
    "H200": _card(143771, 4800, 989, 66.9, fp8=True, nvlink=True, pcie=5),
    "H200 NVL": _card(143771, 4800, 836, 60.3, fp8=True, pcie=5),
    "B200": _card(183359, 8000, 2250, 74.5, fp8=True, nvlink=True, pcie=5),
    "B300": _card(275040, 8000, 2250, 77.0, fp8=True, nvlink=True, pcie=5),
    "GB10": _card(122880, 273, 100, 29.7, fp8=True, unified=True),
    "RTX A4000": _card(16376, 448, 77, 19.2),
    "RTX A5000": _card(24564, 768, 111, 27.8),
    "RTX A6000": _card(49140, 768, 155, 38.7),
    "RTX 2000 Ada": _card(16380, 224, 48, 12.0, fp8=True),
    "RTX 4000 Ada": _card(20475, 360, 107, 26.7, fp8=True),
    "RTX 5000 Ada": _card(32760, 576, 261, 65.3, fp8=True),
    "RTX 6000 Ada": _card(49140, 960, 364, 91.1, fp8=True),
    "RTX PRO 4000": _card(24467, 672, 150, 36.8, fp8=True, pcie=5),
    "RTX PRO 4500": _card(32623, 896, 200, 50.5, fp8=True, pcie=5),
    "RTX PRO 5000": _card(48935, 1344, 280, 66.9, fp8=True, pcie=5),
    "RTX PRO 6000": _card(97887, 1792, 500, 126.0, fp8=True, pcie=5),
    "RTX PRO 6000 Max-Q": _card(97887, 1792, 440, 109.7, fp8=True, pcie=5),
    "RTX 2080 Ti": _card(11264, 616, 54, 13.4, pcie=3),
    "RTX 3060": _card(12288, 360, 25, 12.7),
    "RTX 3070": _card(8192, 448, 41, 20.3),
    "RTX 3080": _card(10240, 760, 60, 29.8),
    "RTX 3080 Ti": _card(12288, 912, 68, 34.1),
    "RTX 3090": _card(24576, 936, 71, 35.6),
    "RTX 3090 Ti": _card(24564, 1008, 80, 40.0),
    "RTX 4060": _card(8188, 272, 30, 15.1, fp8=True),
    "RTX 4060 Ti": _card(16380, 288, 44, 22.1, fp8=True),
    "RTX 4070": _card(12282, 504, 58, 29.1, fp8=True),
    "RTX 4070 Super": _card(12282, 504, 71, 35.5, fp8=True),
    "RTX 4070 Ti": _card(12282, 504, 80, 40.1, fp8=True),
    "RTX 4070 Ti Super": _card(16376, 672, 88, 44.1, fp8=True),
    "RTX 4080": _card(16376, 717, 97, 48.7, fp8=True),
    "RTX 4080 Super": _card(16376, 736, 104, 52.2, fp8=True),
    "RTX 4090": _card(24564, 1008, 165, 82.6, fp8=True),
    "RTX 5060": _card(8151, 448, 38, 19.2, fp8=True, pcie=5),
    "RTX 5060 Ti": _card(16311, 448, 47, 23.7, fp8=True, pcie=5),
    "RTX 5070": _card(12227, 672, 62, 30.9, fp8=True, pcie=5),
    "RTX 5070 Ti": _card(16303, 896, 88, 43.9, fp8=True, pcie=5),
    "RTX 5080": _card(16303, 960, 113, 56.3, fp8=True, pcie=5),
    "RTX 5090": _card(32607, 1792, 209, 104.8, fp8=True, pcie=5),
}
"""The A100, H100 and H200 without a suffix are the SXM cards."""

UNKNOWN_BYTES_S = 900 * GB
UNKNOWN_FLOPS_PER_BYTE = 150
"""Assumed for a live card that is not in the table, until it has been measured."""
MOST_SHADER_FLOPS = 100 * TFLOPS

SIZE_IN_NAME = re.compile(r"\b(\d+) ?gb\b", re.IGNORECASE)
_NOISE = re.compile(
    r"nvidia|geforce|tesla|rtx|generation|blackwell|workstation|server|edition|hbm\w*|sxm\d?|[\W_]"
)
_BY_SPELLING = {_NOISE.sub("", name.lower()): name for name in NAMED_GPUS}


def known_name(name: str) -> str | None:
    """The key of `NAMED_GPUS` for a name as people write it, or as NVML gives it."""
    whole, sizeless = (_NOISE.sub("", text.lower()) for text in (name, SIZE_IN_NAME.sub("", name)))
    return _BY_SPELLING.get(whole) or _BY_SPELLING.get(sizeless)


def card_of(gpu: Pool | None) -> Card:
    """A GPU's speed figures: those that it states, else the table's, else the assumed ones."""
    return _completed(gpu.name, gpu.bandwidth_bytes_s, gpu.flops) if gpu else _completed("")


@lru_cache(maxsize=256)
def _completed(name: str, bytes_s: float | None = None, flops: float | None = None) -> Card:
    if known := NAMED_GPUS.get(known_name(name) or ""):
        flops = flops or known.flops
        return known._replace(
            bandwidth_bytes_s=bytes_s or known.bandwidth_bytes_s,
            flops=flops,
            shader_flops=known.shader_flops * flops / known.flops,
        )
    bytes_s = bytes_s or UNKNOWN_BYTES_S
    flops = flops or bytes_s * UNKNOWN_FLOPS_PER_BYTE
    return Card(0, bytes_s, flops, min(flops / 4, MOST_SHADER_FLOPS))
