"""The shipped engine's own figures for weights and KV, from the pass that allocates nothing."""

import re
import subprocess
import sys
from pathlib import Path

from fit.launch import Launch

_SCRIPT = """
import sys, xllamacpp
path, context, slots, ubatch, kv_type, flash_attn = sys.argv[1:]
params = xllamacpp.CommonParams()
params.model.path, params.hostnames = path, [path + ".sock"]
params.n_ctx, params.n_parallel, params.n_ubatch = int(context), int(slots), int(ubatch)
params.cache_type_k = params.cache_type_v = xllamacpp.ggml_type["GGML_TYPE_" + kv_type.upper()]
params.flash_attn_type = int(flash_attn == "True")
params.kv_unified = params.fit_params = params.no_alloc = params.no_extra_bufts = True
params.n_gpu_layers, params.verbosity = 0, 4
xllamacpp.Server(params)
"""
_BREAKDOWN = re.compile(r"- Host +\| +\d+ = +(\d+) \+ +(\d+) \+")


def engine_weights_and_kv_mib(path: Path, launch: Launch) -> tuple[int, int]:
    """On the CPU, each rounded down."""
    settings = (
        path,
        launch.context,
        launch.slots,
        launch.ubatch,
        launch.kv_type,
        launch.flash_attn,
    )
    command = [sys.executable, "-c", _SCRIPT, *map(str, settings)]
    seen = []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as engine:
        try:
            for line in engine.stderr:
                if match := _BREAKDOWN.search(line):
                    return int(match[1]), int(match[2])
                seen.append(line)
        finally:
            engine.kill()
            Path(f"{path}.sock").unlink(missing_ok=True)
    raise AssertionError("".join(seen[-20:]))
