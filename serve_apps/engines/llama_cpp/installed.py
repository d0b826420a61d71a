"""Finds the llama-server to run: the user's binary, a build by `roost doctor --fix`, or the wheel.

Different machines may share `ROOST_HOME`. So `builds/` has a folder for each kind of CPU and C
library, with a JSON record for each set of cards. A record names an immutable folder of programs.
"""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

import msgspec

from placement.config.catalogue import EngineSettings
from placement.probes.gpus import Gpus
from placement.storage.home import roost_home
from serve_apps.engines.adapter import launcher_command
from serve_apps.engines.caches import cached_output
from serve_apps.engines.llama_cpp.rpc import RPC_PROGRAM
from serve_apps.engines.process.environment import engine_environment

SERVER_PROGRAM = "llama-server"
ComputeCapability = tuple[int, int]


class BuildRecord(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1]
    folder: str
    """The name of the programs' folder, which is next to the record."""
    recipe: str
    """A digest of the source, the toolchain and the options."""
    cuda_major: int = 0
    capabilities: tuple[ComputeCapability, ...] = ()
    """The compute capabilities that the build has code for; empty for a build without CUDA."""


@dataclass(frozen=True, slots=True)
class Cards:
    """The properties of the visible GPUs that decide which build can run."""

    cuda_major: int = 0
    capabilities: tuple[ComputeCapability, ...] = ()


class CardsUnknown(Exception):
    """A GPU is present, but the driver does not report its compute capability."""


def built_server() -> Path | None:
    """The llama-server that `--fix` built for this machine. Asks NVML if there is a CUDA build."""
    record = current_record()
    return (builds_folder() / record.folder / SERVER_PROGRAM).resolve() if record else None


def current_record() -> BuildRecord | None:
    """The newest build for the visible cards, or else the one for the CPU."""
    found = list(records())
    with contextlib.suppress(CardsUnknown):
        for record in found:
            if record.capabilities and _covers(record, visible_cards()):
                return record
    return next((record for record in found if not record.capabilities), None)


def records() -> Iterator[BuildRecord]:
    """This machine's build records, newest first. Damaged or later-format ones are skipped."""
    folder, found = builds_folder(), []
    for file in folder.glob("*.json"):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            record = msgspec.json.decode(file.read_bytes(), type=BuildRecord)
            found.append(((folder / record.folder / SERVER_PROGRAM).stat().st_mtime_ns, record))
    return (record for _, record in sorted(found, key=lambda each: each[0], reverse=True))


def builds_folder() -> Path:
    return roost_home() / "builds" / machine_kind()


@cache
def machine_kind() -> str:
    """A name shared by machines that can run each other's native builds."""
    cpuinfo = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace")
    return kind_of(platform.machine(), cpuinfo, "-".join(platform.libc_ver()))


def kind_of(architecture: str, cpuinfo: str, libc: str) -> str:
    """Hash the CPU model and instruction sets only, since kernel updates add other CPU flags."""
    model = re.findall(r"^(?:cpu family|model|CPU implementer|CPU part)\s*:.*", cpuinfo, re.M)
    flags = " ".join(re.findall(r"^(?:flags|Features|isa)\s*:(.*)", cpuinfo, re.M)).split()
    if architecture == "x86_64":
        flags = [flag for flag in flags if re.match(r"sse|ssse|avx|amx|fma|f16c|bmi|gfni", flag)]
    digest = hashlib.sha256(repr((sorted({*model, *flags}), libc)).encode()).hexdigest()
    return f"{architecture}-{digest[:12]}"


@cache
def visible_cards() -> Cards:
    """Cached on success. Raises `CardsUnknown`."""
    gpus = Gpus(Path("/"))
    found = [reading.device.compute_capability for reading in gpus.read()]
    if not found:
        return Cards()
    if gpus.cuda_version is None or None in found:
        raise CardsUnknown(gpus.error or "NVML does not give the GPU's compute capability")
    return Cards(gpus.cuda_version[0], tuple(sorted(set(filter(None, found)))))


def _covers(record: BuildRecord, cards: Cards) -> bool:
    return (
        bool(cards.capabilities)
        and set(cards.capabilities) <= set(record.capabilities)
        and cards.cuda_major >= record.cuda_major
    )


@dataclass(frozen=True)
class Program:
    """A llama-server. Its properties run it and block, once for each version of its file."""

    path: Path
    """A binary, or the wheel's library."""
    launcher: tuple[str, ...] = ()
    """For the wheel: the command that runs its library as a program."""

    @property
    def command(self) -> list[str]:
        return [*self.launcher, str(self.path)]

    @property
    def build(self) -> str:
        if self.launcher:
            return f"xllamacpp {importlib.metadata.version('xllamacpp')}"
        if (output := self._output("--version")) is None:
            return "a llama-server that does not run"
        version = re.search(r"^version: (.+)", output, re.MULTILINE)
        return f"llama-server {version[1] if version else '(version unknown)'}"

    @property
    def has_cuda(self) -> bool:
        """Run with no GPU visible: only a CUDA build then logs that it found none.

        llama.cpp logs from a thread, and may exit before the line is written. So the first option
        here starts the backends, and the second waits for the log to be flushed.
        """
        output = self._output("--override-tensor", "x=CPU", "--log-disable", "--list-devices")
        return bool(re.search(r"ggml_cuda_init.* CUDA|CUDA0", output or ""))

    @property
    def rpc_server(self) -> Path | None:
        beside = (path.with_name(RPC_PROGRAM) for path in (self.path, self.path.resolve()))
        return next((path for path in beside if path.is_file()), None)

    def knows(self, word: str) -> bool:
        """Whether the program's `--help` lists this option or value."""
        return word in self._help_words

    @cached_property
    def _help_words(self) -> frozenset[str]:
        return frozenset(re.findall(r"[\w-]+", self._output("--help") or ""))

    def _output(self, *options: str) -> str | None:
        return cached_output(self.path, [*self.command, *options], engine_environment())


def find_program(settings: EngineSettings) -> Program | None:
    """The binary that the user names, else the one built for this machine, else the wheel."""
    binary = settings.binary or built_server()
    return Program(binary.absolute()) if binary else wheel_program()


def wheel_program() -> Program | None:
    package = importlib.util.find_spec("xllamacpp")
    if package is None or package.origin is None:
        return None
    library = next(Path(package.origin).parent.glob("xllamacpp*.so"), None)
    launcher = tuple(launcher_command(f"{__package__}.launcher"))
    return Program(library, launcher) if library else None
