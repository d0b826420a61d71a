"""Installs vLLM into an environment of its own, since its pins clash with Roost's.

`roost doctor --fix` calls this, and `scripts/install vllm` runs it as a module.
"""

import shutil
import subprocess
import sys
import venv

from filelock import FileLock

from fit.units import GiB
from placement.errors import RoostError
from serve_apps.engines.build_steps import pip_install, require_disk, run_step, say
from serve_apps.engines.vllm.installation import READY_FILE, own_environment

REQUIREMENT = "vllm==0.36.0"
"""The release that Roost's options and estimates are checked against."""
DISK_BYTES = 15 * GiB
"""The environment takes 9 GiB, and its downloads the rest."""


def install_vllm() -> None:
    """Install vLLM. A running Roost uses it only once it is complete. Raises `RoostError`."""
    folder = own_environment()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if (folder / READY_FILE).exists() and (folder / "bin/python").exists():
            return
        # An environment cannot be moved, so it is made in place.
        shutil.rmtree(folder, ignore_errors=True)
        require_disk("vLLM", folder.parent, DISK_BYTES)
        log = folder.with_suffix(".log")
        log.unlink(missing_ok=True)
        venv.create(folder, symlinks=True)
        # pip goes in too: `vllm download-kernels` and the doctor's repairs run it.
        # vLLM does not require timm, but cannot build Gemma 3n without it.
        command = (*pip_install(folder / "bin/python"), "pip", "timm", REQUIREMENT)
        run_step(f"installing {REQUIREMENT} into {folder}", command, log)
        (folder / READY_FILE).touch()


def download_kernels(binary: str) -> None:
    """Raises `RoostError`."""
    say("downloading vLLM's prebuilt kernels")
    if subprocess.run([binary, "download-kernels"], stdout=subprocess.PIPE).returncode:
        raise RoostError("`vllm download-kernels` failed. vLLM still runs, but starts more slowly.")


if __name__ == "__main__":
    try:
        install_vllm()
    except RoostError as error:
        sys.exit(f"roost: {error}")
