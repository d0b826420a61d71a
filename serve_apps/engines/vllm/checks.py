"""The `roost doctor` checks of vLLM and of the torch that it runs on."""

import platform
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fit.launch import Engine
from fit.snapshot import Capabilities
from fit.units import MiB, format_size
from placement.config.catalogue import Catalogue, EngineSettings, ModelSpec
from placement.config.catalogue.source import parse_source
from placement.probes import Sample
from placement.protocol.failures import Cause, Failure
from serve_apps.engines.checks import FIX, Finding, install, trial_run
from serve_apps.engines.vllm.installation import Installation, own_environment, survey, vllm_binary
from serve_apps.engines.vllm.installing import download_kernels, install_vllm
from serve_apps.engines.vllm.log_patterns import VLLM_LOG_PATTERNS

SUBJECT = str(Engine.VLLM)
INSTALL = FIX
_BY_HAND = ("sh", "-c", "python3 -m venv vllm-env && vllm-env/bin/pip install vllm")

# Loads vLLM's kernel libraries directly, because importing the package is slow.
_TRY_KERNELS = """
import ctypes, importlib.util, pathlib, torch
for library in pathlib.Path(importlib.util.find_spec("vllm").origin).parent.glob("_C*.so"):
    ctypes.CDLL(str(library))
torch.cuda.init()
"""
_TORCH_INDEX = "https://download.pytorch.org/whl/cu130"
_TORCH_FAMILY = ("torch==", "torchvision==", "torchaudio==")
_LEAST_SHM_BYTES = 512 * MiB
_HOPPER = (9, 0)


def check(sample: Sample, catalogue: Catalogue, _: Capabilities | None) -> Iterator[Finding]:
    binary = vllm_binary(catalogue.engines.get(SUBJECT, EngineSettings()))
    if binary is None:
        yield _not_installed(sample, catalogue)
    elif (found := survey(binary)) is None:
        yield _check_wrapper(sample, binary)
    elif found.for_cpu:
        message = f"vllm {found.version} is a build for the CPU."
        if sample.gpus:
            yield Finding("warning", SUBJECT, message, _BY_HAND)
        else:
            yield Finding("ok", SUBJECT, message)
    else:
        yield _check_official_build(sample, found)
        if sample.gpus:
            yield from _check_compilers(sample, binary, found)
        if len(sample.gpus) > 1:
            yield from _check_shared_memory()


def _not_installed(sample: Sample, catalogue: Catalogue) -> Finding:
    """Offer to install vLLM if a model needs it. The official build runs only on a GPU."""
    names = ", ".join(name for name, spec in catalogue.models.items() if _wants_vllm(spec))
    if not names or not sample.gpus:
        return Finding("ok", SUBJECT, "It is not installed, and is optional.")
    message = f"It is not installed, and is the engine for {names}. It takes 9 GiB of disk."
    return Finding("warning", SUBJECT, message, FIX, install_vllm)


def _wants_vllm(spec: ModelSpec) -> bool:
    """Whether a model would use vLLM, judged by its source's name so as to need no network."""
    if spec.rules.engine is not None or spec.device == "cpu":
        return spec.rules.engine is Engine.VLLM
    source = parse_source(spec.source)
    if isinstance(source, Path):
        return source.suffix == ".safetensors" or any(source.glob("*.safetensors"))
    return not (source.file or source.quant or "gguf" in source.repo.lower())


def _check_compilers(sample: Sample, binary: Path, found: Installation) -> Iterator[Finding]:
    """Triton builds a small C extension at every first start, and FlashInfer its kernels."""
    lacking = {}
    if not (shutil.which("gcc") or shutil.which("clang")):
        lacking["a C compiler"] = "gcc"
    if not found.has_headers:
        lacking["Python.h"] = "python3-dev"
    if lacking:
        message = f"No model can start: Triton needs {' and '.join(lacking)}."
        yield Finding("error", SUBJECT, message, ("sudo", "apt-get", "install", *lacking.values()))
    if found.lacks_kernels and (sample.compute_capability or (0, 0)) >= _HOPPER:
        message = "It lacks FlashInfer's prebuilt kernels, so a first start can take minutes more."
        own = binary.is_relative_to(own_environment())
        command = FIX if own else (str(binary), "download-kernels")
        fix = partial(download_kernels, str(binary)) if own else None
        yield Finding("warning", SUBJECT, message, command, fix)


def _check_shared_memory() -> Iterator[Finding]:
    """Multi-GPU workers communicate through /dev/shm, and a container's default is too small."""
    shm = Path("/dev/shm")
    if shm.is_dir() and (free := shutil.disk_usage(shm).free) < _LEAST_SHM_BYTES:
        yield Finding(
            "warning",
            SUBJECT,
            f"/dev/shm has {format_size(free)} free, too little for a model on several GPUs. "
            "In Docker, pass --shm-size=8g.",
            ("sudo", "mount", "-o", "remount,size=8G", "/dev/shm"),
        )


def _check_wrapper(sample: Sample, binary: Path) -> Finding:
    version = trial_run([binary, "--version"], sample, VLLM_LOG_PATTERNS)
    if isinstance(version, Failure):
        return Finding("error", SUBJECT, f"{binary}: {version.message}", _BY_HAND)
    return Finding("ok", SUBJECT, f"{binary} runs. Its Python is unknown, so torch is unchecked.")


def _check_official_build(sample: Sample, found: Installation) -> Finding:
    name = f"vllm {found.version}"
    pins = [each.split(";")[0].strip() for each in found.requires if each.startswith(_TORCH_FAMILY)]
    wanted = next((pin.removeprefix("torch==") for pin in pins if pin.startswith("torch==")), None)
    # PyPI's torch for aarch64 has been CPU-only, so take it and CUDA's libraries from PyTorch.
    index = _TORCH_INDEX if platform.machine() == "aarch64" else None
    restore = install(found.python, "--force-reinstall", *pins or ["torch"], index=index)

    def fault(message: str, command: tuple[str, ...]) -> Finding:
        return Finding("error", SUBJECT, f"{name}: {message}", command)

    if found.torch_version is None:
        return fault("Its torch is missing.", restore)
    if found.torch_cuda is None:
        return fault(f"Its torch {found.torch_version} is a CPU-only build.", restore)
    if wanted and found.torch_version.partition("+")[0] != wanted.partition("+")[0]:
        return fault(f"It was built for torch {wanted}, not for {found.torch_version}.", restore)
    if not sample.gpus or sample.gpu_error:
        message = f"{name} needs a GPU, and none can be used here."
        return Finding("warning", SUBJECT, message, ("nvidia-smi",))
    if sample.cuda_version and sample.cuda_version[0] < int(found.torch_cuda.partition(".")[0]):
        message = f"Its torch needs a driver for CUDA {found.torch_cuda}; update the driver."
        return fault(message, ("nvidia-smi",))
    failure = trial_run([found.python, "-c", _TRY_KERNELS], sample, VLLM_LOG_PATTERNS)
    if not isinstance(failure, Failure):
        return Finding("ok", SUBJECT, f"{name}, on torch {found.torch_version}.")
    if failure.cause is Cause.MISPLACED:
        return fault(f"{failure.message} {failure.advice}", ("nvidia-smi",))
    return fault(
        failure.message, install(found.python, "--force-reinstall", f"vllm=={found.version}")
    )
