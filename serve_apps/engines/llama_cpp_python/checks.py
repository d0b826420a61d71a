"""What `roost doctor` checks of llama-cpp-python."""

import sys
from collections.abc import Iterator
from importlib.metadata import distribution

from fit.launch import Engine
from fit.snapshot import Capabilities
from placement.config.catalogue import Catalogue
from placement.probes import Sample
from placement.protocol.failures import Failure
from serve_apps.engines.checks import Finding, install, trial_run

SUBJECT = str(Engine.LLAMA_CPP_PYTHON)
INSTALL = install(sys.executable, SUBJECT)
_LOAD_LIBRARY = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"


def check(sample: Sample, catalogue: Catalogue, found: Capabilities | None) -> Iterator[Finding]:
    if found is None:
        yield Finding("ok", SUBJECT, "It is not installed, and is optional.")
        return
    package = distribution(SUBJECT)
    library = str(package.locate_file("llama_cpp/lib/libllama.so"))
    loaded = trial_run([sys.executable, "-ISc", _LOAD_LIBRARY, library], sample)
    afresh = ("--force-reinstall", "--no-deps", "--no-cache-dir")
    rebuild = (
        *(("env", "CMAKE_ARGS=-DGGML_CUDA=on") if sample.gpus else ()),
        *install(sys.executable, *afresh, f"{SUBJECT}=={package.version}"),
    )
    if isinstance(loaded, Failure):
        yield Finding("error", SUBJECT, f"{found.build}: {loaded.message}", rebuild)
    elif sample.gpus and not found.gpu:
        message = f"{found.build} is a CPU-only build. Rebuilding it needs the CUDA toolkit."
        yield Finding("warning", SUBJECT, message, rebuild)
    else:
        yield Finding("ok", SUBJECT, f"{found.build}, for {'CUDA' if found.gpu else 'the CPU'}.")
