"""The build of xllamacpp, which embeds llama.cpp, that suits a machine's GPUs and driver.

Its makers publish CUDA builds for x86-64 and aarch64 on indexes of their own, under the name and
version of the CPU-only wheel. The addresses and limits here are from the package's description.
"""

import platform
from collections.abc import Mapping

from fit.launch import Engine
from fit.snapshot import Abilities
from placement.probes import Sample
from placement.probes.devices import JETSON

_INDEX = "https://xorbitsai.github.io/xllamacpp/whl/{}"
_NATIVE_IN_CUDA_13 = ((7, 5), (8, 6), (8, 9), (12, 0), (12, 1))
_JETSON_CAPABILITIES = ((5, 3), (6, 2), (7, 2), (8, 7), (11, 0))
_OWN_BUILD = "Build llama-server with CUDA, and name it as `engines.llama.cpp.binary`."


class NoGpuBuild(Exception):
    """No published build suits this machine. The message says what to do."""


def gpu_build_warning(sample: Sample, abilities: Mapping[Engine, Abilities]) -> str | None:
    """What to say at once on a machine whose GPUs its llama.cpp cannot use."""
    llama = abilities.get(Engine.LLAMA_CPP)
    if not sample.gpus or llama is None or llama.gpu:
        return None
    embedded = llama.build.startswith("xllamacpp")
    return (
        f"This machine has {sample.gpus[0].name or 'an NVIDIA GPU'}, but its llama.cpp "
        f"({llama.build}) is a CPU-only build. "
        "That takes only models with `device: cpu` or `any`. "
        + ("Run `roost doctor --fix` to install the GPU build." if embedded else _OWN_BUILD)
    )


def gpu_index(sample: Sample) -> str:
    """Raises `NoGpuBuild`."""
    cuda, capability = sample.cuda_version, sample.compute_capability
    libc, version = platform.libc_ver()
    if platform.machine() not in ("x86_64", "aarch64"):
        raise NoGpuBuild(f"No GPU build is published for {platform.machine()}. {_OWN_BUILD}")
    if sample.gpus[0].key == JETSON or capability in _JETSON_CAPABILITIES:
        raise NoGpuBuild(f"No GPU build is published for Jetson. {_OWN_BUILD}")
    if libc != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 35):
        raise NoGpuBuild(f"The GPU builds need glibc 2.35 or later. {_OWN_BUILD}")
    if cuda is None:
        raise NoGpuBuild("Mend the driver first: its version decides which build is needed.")
    if cuda < (12, 8):
        raise NoGpuBuild(
            f"The GPU builds need a driver for CUDA 12.8 or later (570), and this one is for "
            f"{cuda[0]}.{cuda[1]}. Update it, or: {_OWN_BUILD}"
        )
    # An older 13.x driver runs the 13.2 build's machine code, but cannot compile its portable code.
    # CUDA 13 has dropped the GPUs before Turing.
    native = cuda >= (13, 0) and capability in _NATIVE_IN_CUDA_13
    same_kind = len({gpu.name for gpu in sample.gpus}) == 1
    portable = cuda >= (13, 2) and capability is not None and capability >= (7, 5)
    return _INDEX.format("cu132" if portable or (native and same_kind) else "cu128")
