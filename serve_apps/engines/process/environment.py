"""The environment that an engine gets: what it needs to run, and nothing of Roost's."""

import os
import re
from collections.abc import Mapping, Sequence

from placement.errors import InputError
from placement.probes.devices import JETSON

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
    """`gpus` are UUIDs, because CUDA and NVML may number the same cards differently."""
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    visible = ",".join("0" if gpu == JETSON else gpu for gpu in gpus)
    return inherited | _FIXED | {"CUDA_VISIBLE_DEVICES": visible}


def check_environment(env: Mapping[str, str]) -> None:
    """Raise `InputError` for a model's variable that no engine may be given."""
    for name, value in env.items():
        if "\0" in value:
            raise InputError(f"env.{name} holds a NUL character.")
        for pattern, reason in _REFUSED.items():
            if re.fullmatch(pattern, name):
                raise InputError(f"env.{name} is refused: {reason}.")
