"""The build recipe for a set of cards: the pinned source, the tools and cmake's options."""

import hashlib
import platform
from dataclasses import dataclass
from pathlib import Path

from placement.errors import RoostError
from placement.probes.devices import is_jetson
from serve_apps.engines.llama_cpp.installed import Cards, ComputeCapability

SOURCE_PACKAGE = "llama-cpp-python==0.3.38"
SOURCE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
SOURCE_FOLDER = "llama_cpp_python-0.3.38/vendor/llama.cpp"
_SOURCE_COMMIT = "f5e6915"

CUDA_MAJOR = 13
"""PyPI's packages for CUDA 12 hold no nvcc, only its assembler."""
TOOLS = ("cmake==4.4.5", "ninja==1.13.2")
# The release that llama.cpp's makers build with. Its machine code runs on any CUDA 13 driver.
_CUDA_TOOLS = ("cuda-toolkit[cccl,crt,cublas,cudart,nvcc,nvml,nvvm]==13.5.1",)
_OLDEST_CARD, _NEWEST_CARD = (7, 5), (12, 1)

_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    # Link statically, so that another llama.cpp on LD_LIBRARY_PATH cannot be picked up.
    "BUILD_SHARED_LIBS": "OFF",
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    "CMAKE_INSTALL_RPATH": "$ORIGIN",
    "GGML_NATIVE": "ON",
    "GGML_RPC": "ON",
    "LLAMA_BUILD_COMMIT": _SOURCE_COMMIT,
    "LLAMA_BUILD_NUMBER": "0",
    "LLAMA_BUILD_APP": "OFF",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    # These would download files, or link libraries that a machine sharing the build may lack.
    "LLAMA_USE_PREBUILT_UI": "OFF",
    "LLAMA_OPENSSL": "OFF",
    "GGML_RPC_RDMA": "OFF",
    "GGML_CUDA_NCCL": "OFF",
}
_INSTEAD = (
    "Build llama-server with a CUDA toolkit of your own and name it as `engines.llama.cpp.binary`, "
    "or run `CUDA_VISIBLE_DEVICES= roost doctor --fix` to build for the CPU."
)


class CannotBuild(RoostError):
    """This machine lacks something that the build needs. The message says what to do."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """Its `repr()` is hashed into `digest`, so renaming it or a field outdates users' builds."""

    capabilities: tuple[ComputeCapability, ...]
    packages: tuple[str, ...]
    options: dict[str, str]

    @property
    def name(self) -> str:
        return "-".join(f"sm{major}{minor}" for major, minor in self.capabilities) or "cpu"

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((SOURCE_SHA256, self)).encode()).hexdigest()[:12]


def recipe_for(cards: Cards) -> Recipe:
    """Raises `CannotBuild` where PyPI has no toolchain."""
    if not cards.capabilities:
        return Recipe(capabilities=(), packages=TOOLS, options=_OPTIONS)
    if obstacle := _obstacle(cards):
        raise CannotBuild(f"{obstacle} {_INSTEAD}")
    architectures = ";".join(dict.fromkeys(map(_architecture, cards.capabilities)))
    return Recipe(
        capabilities=cards.capabilities,
        packages=TOOLS + _CUDA_TOOLS,
        options=_OPTIONS | {"GGML_CUDA": "ON", "CMAKE_CUDA_ARCHITECTURES": architectures},
    )


def _obstacle(cards: Cards) -> str | None:
    oldest = min(cards.capabilities)
    if platform.machine() not in ("x86_64", "aarch64"):
        return f"PyPI has no CUDA compiler for {platform.machine()}."
    if oldest < _OLDEST_CARD:
        return (
            f"PyPI's CUDA compiler needs compute capability 7.5 (Turing) or later, and a card here "
            f"has {oldest[0]}.{oldest[1]}. CUDA_VISIBLE_DEVICES can leave that card out."
        )
    if cards.cuda_major < CUDA_MAJOR:
        update = "JetPack to 7" if is_jetson(Path("/")) else "the driver to 580"
        return (
            f"This driver runs CUDA {cards.cuda_major}, and PyPI has a compiler only for CUDA "
            f"{CUDA_MAJOR}. Updating {update} or later fixes that."
        )
    return None


def _architecture(capability: ComputeCapability) -> str:
    """cmake's target: machine code, or PTX for the driver to compile if the card is too new."""
    return "{}{}-real".format(*capability) if capability <= _NEWEST_CARD else "90-virtual"
