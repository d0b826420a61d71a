"""Which vLLM and which torch a `vllm` command would run, without the seconds of importing them."""

import importlib.util
import json
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from placement.config.catalogue import EngineSettings
from placement.storage.home import roost_home
from serve_apps.engines.process.environment import engine_environment

READY_FILE = "roost-ready"
"""Marks an environment whose installation has finished."""
_SURVEY = """
import importlib.metadata as metadata, importlib.util, json, pathlib, runpy, sysconfig
vllm, torch = metadata.distribution("vllm"), importlib.util.find_spec("torch")
about = runpy.run_path(str(pathlib.Path(torch.origin).with_name("version.py"))) if torch else {}
def version(name):
    found = next(iter(metadata.distributions(name=name)), None)
    return found and found.version.partition("+")[0]
kernels = {version("flashinfer-cubin"), version("flashinfer-jit-cache")}
wanted = version("flashinfer-python")
print(json.dumps({
    "version": vllm.version,
    "requires": vllm.requires or [],
    "torch_version": about.get("__version__"),
    "torch_cuda": about.get("cuda"),
    "has_headers": pathlib.Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists(),
    "lacks_kernels": bool(wanted) and kernels != {wanted},
}))
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Installation:
    python: Path
    version: str
    requires: list[str]
    torch_version: str | None
    torch_cuda: str | None
    """The CUDA that torch was built for; None for a CPU-only torch."""
    has_headers: bool
    """Python.h, which Triton compiles against."""
    lacks_kernels: bool
    """FlashInfer's prebuilt kernels are missing, or are those of another version."""

    @property
    def for_cpu(self) -> bool:
        return self.version.endswith("cpu")


def own_environment() -> Path:
    """Where Roost installs it."""
    return roost_home() / "vllm"


def vllm_binary(settings: EngineSettings) -> Path | None:
    """The named one, or the one that Roost installed, or one in Roost's own environment."""
    if settings.binary:
        return settings.binary.absolute()
    if (own_environment() / READY_FILE).exists():
        return own_environment() / "bin/vllm"
    return Path(sysconfig.get_path("scripts"), "vllm") if importlib.util.find_spec("vllm") else None


def survey(binary: Path) -> Installation | None:
    """None if its Python cannot be found, as behind a wrapper script. Blocks."""
    try:
        with binary.open("rb") as script:
            words = script.readline(4096).removeprefix(b"#!").decode(errors="replace").split()
        python = Path(words[0] if words else "")
        if not python.name.startswith("python"):
            # Installers go through /bin/sh when the path is long or holds a space.
            python = binary.resolve().with_name("python")
        output = subprocess.run(
            [python, "-c", _SURVEY],
            env=engine_environment(),
            cwd="/",
            capture_output=True,
            timeout=30,
            check=True,
        ).stdout
        return Installation(python=python, **json.loads(output))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
