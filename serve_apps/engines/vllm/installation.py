"""Which vLLM and which torch a `vllm` command would run, without the seconds of importing them."""

import importlib.util
import json
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from placement.catalogue import EngineSettings
from serve_apps.engines.environment import engine_environment

_SURVEY = """
import importlib.metadata as metadata, importlib.util, json, pathlib, runpy
vllm, torch = metadata.distribution("vllm"), importlib.util.find_spec("torch")
about = runpy.run_path(str(pathlib.Path(torch.origin).with_name("version.py"))) if torch else {}
print(json.dumps([vllm.version, vllm.requires or [], about.get("__version__"), about.get("cuda")]))
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Installation:
    python: Path
    version: str
    requires: tuple[str, ...]
    torch_version: str | None
    torch_cuda: str | None
    """The CUDA that torch was built for; None for a CPU-only torch."""

    @property
    def for_cpu(self) -> bool:
        return self.version.endswith("cpu")


def vllm_binary(settings: EngineSettings) -> Path | None:
    """The named one, or else that of the extra."""
    if settings.binary:
        return settings.binary.absolute()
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
        version, requires, torch_version, torch_cuda = json.loads(output)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return Installation(
        python=python,
        version=version,
        requires=tuple(requires),
        torch_version=torch_version,
        torch_cuda=torch_cuda,
    )
