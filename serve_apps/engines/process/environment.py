"""The environment of an engine's process: what it needs to run, and none of Roost's secrets."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from placement.errors import InputError
from placement.probes.devices import JETSON

PROBE_TIMEOUT_S = 60
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|TMPDIR|XDG_CACHE_HOME|LD_LIBRARY_PATH"
    r"|CUDA_(HOME|PATH|CACHE_\w+|MPS_\w+)|NCCL_\w+"
)
_FIXED = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_COLOR": "1",
}
_REFUSED = {
    r"\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER": "Roost chooses the devices; set `device` instead",
    r"LLAMA_ARG_\w+|LLAMA_API_KEY|LLAMA_SERVER_\w+": "it is a hidden argument; use `args` instead",
    r"LLAMA_LOG_\w+": "logs must hold no prompts",
    r"GGML_CUDA_ENABLE_UNIFIED_MEMORY": "it lets GPU memory spill into RAM outside the plan",
    r"HF_HUB_OFFLINE|XDG_CONFIG_HOME": "engines read only what Roost gives them",
}


def engine_environment(gpus: Sequence[str] = ()) -> dict[str, str]:
    """The variables for an engine. `gpus` are UUIDs, as CUDA's and NVML's numbering can differ."""
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    visible = ",".join("0" if gpu == JETSON else gpu for gpu in gpus)
    return inherited | _FIXED | {"CUDA_VISIBLE_DEVICES": visible}


def run_captured(
    command: Sequence[str | Path], env: Mapping[str, str]
) -> subprocess.CompletedProcess[bytes]:
    """Run a short engine command in `/`, as llama.cpp loads libraries from its working folder."""
    return subprocess.run(
        command,
        env=env,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=PROBE_TIMEOUT_S,
    )


def check_environment(env: Mapping[str, str], refused: Mapping[str, str] = _REFUSED) -> None:
    """Raise `InputError` for a variable that matches a regex in `refused`, giving its reason."""
    for name, value in env.items():
        if "\0" in value:
            raise InputError(f"env.{name} holds a NUL character.")
        for pattern, reason in refused.items():
            if re.fullmatch(pattern, name):
                raise InputError(f"env.{name} is refused: {reason}.")
