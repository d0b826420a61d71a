"""The builds of llama.cpp that `roost doctor --fix` made, and which of them suits this machine.

Unlike machines may share `ROOST_HOME`. So each kind of CPU and system has a folder under `builds`,
with a record for each set of cards. A record names a folder of programs, which never changes.
"""

import contextlib
import hashlib
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from placement.probes.gpus import Gpus
from placement.storage.home import roost_home

SERVER_PROGRAM = "llama-server"
Capability = tuple[int, int]


class Record(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1]
    folder: str
    """Beside the record."""
    recipe: str
    """A digest of the source, the toolchain and the options."""
    cuda_major: int = 0
    capabilities: tuple[Capability, ...] = ()
    """The cards that it has code for. With none, it is built without CUDA."""


@dataclass(frozen=True, slots=True)
class Cards:
    """The visible GPUs, as far as they decide which build runs."""

    cuda_major: int = 0
    capabilities: tuple[Capability, ...] = ()


class CardsUnknown(Exception):
    """A GPU is there, and the driver does not say of what kind."""


def built_server() -> Path | None:
    """This machine's llama-server, with ggml-rpc-server beside it.

    It reads a few small files. Where there is a CUDA build, the first call also asks NVML.
    """
    record = current_record()
    return (builds_folder() / record.folder / SERVER_PROGRAM).resolve() if record else None


def current_record() -> Record | None:
    """The newest build for the visible cards, or else the one for the CPU."""
    found = list(records())
    with contextlib.suppress(CardsUnknown):
        for record in found:
            if record.capabilities and _covers(record, visible_cards()):
                return record
    return next((record for record in found if not record.capabilities), None)


def records() -> Iterator[Record]:
    """Newest first. One that is damaged, or of a later format, counts as absent."""
    folder, found = builds_folder(), []
    for file in folder.glob("*.json"):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            record = msgspec.json.decode(file.read_bytes(), type=Record)
            found.append(((folder / record.folder / SERVER_PROGRAM).stat().st_mtime_ns, record))
    return (record for _, record in sorted(found, key=lambda each: each[0], reverse=True))


def builds_folder() -> Path:
    return roost_home() / "builds" / machine_kind()


@cache
def machine_kind() -> str:
    """The same on machines that can run each other's native builds."""
    cpuinfo = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace")
    return kind_of(platform.machine(), cpuinfo, "-".join(platform.libc_ver()))


def kind_of(architecture: str, cpuinfo: str, libc: str) -> str:
    """Goes by the model and the instruction sets, as kernel updates add flags of other kinds."""
    model = re.findall(r"^(?:cpu family|model|CPU implementer|CPU part)\s*:.*", cpuinfo, re.M)
    flags = " ".join(re.findall(r"^(?:flags|Features|isa)\s*:(.*)", cpuinfo, re.M)).split()
    if architecture == "x86_64":
        flags = [flag for flag in flags if re.match(r"sse|ssse|avx|amx|fma|f16c|bmi|gfni", flag)]
    digest = hashlib.sha256(repr((sorted({*model, *flags}), libc)).encode()).hexdigest()
    return f"{architecture}-{digest[:12]}"


@cache
def visible_cards() -> Cards:
    """Raises `CardsUnknown`, which is not remembered."""
    gpus = Gpus(Path("/"))
    found = [reading.device.compute_capability for reading in gpus.read()]
    if not found:
        return Cards()
    if gpus.cuda_version is None or None in found:
        raise CardsUnknown(gpus.error or "NVML does not give the GPU's compute capability")
    return Cards(gpus.cuda_version[0], tuple(sorted(set(filter(None, found)))))


def _covers(record: Record, cards: Cards) -> bool:
    return (
        bool(cards.capabilities)
        and set(cards.capabilities) <= set(record.capabilities)
        and cards.cuda_major >= record.cuda_major
    )
