"""A real CUDA llama-server, with no device code, on the stand-in for CUDA. It is built by the
builder of `roost doctor --fix`. With no card in sight it computes on the CPU, as any build does.
"""

import shutil
from dataclasses import replace

from filelock import FileLock

from placement.probes import Prober
from serve_apps.engines.llama_cpp.building import compiling
from serve_apps.engines.llama_cpp.building.recipe import recipe_for
from serve_apps.engines.llama_cpp.installed import SERVER_PROGRAM, Cards, machine_kind
from tests.support.dry_gpu.libraries import CACHE, HERE, compiled, link

_REAL = recipe_for(Cards(13, ((8, 9),)))
_NO_DEVICE_CODE = {
    "CMAKE_CUDA_ARCHITECTURES": "89-virtual",
    "CMAKE_CUDA_FLAGS": "-fdevice-syntax-only",
    "CMAKE_CUDA_FLAGS_RELEASE": "-DNDEBUG",
}
_RECIPE = replace(_REAL, options=_REAL.options | _NO_DEVICE_CODE)
FOLDER = CACHE / f"{machine_kind()}-{_RECIPE.digest}"


def dry_server():
    """None until it has been built."""
    if not FOLDER.exists():
        return None
    cuda = _stand_in(FOLDER / "include")
    for name in ("cuda.so.1", "cudart.so.13", "cublas.so.13", "cublasLt.so.13"):
        link(FOLDER / f"lib{name}", cuda)
    return FOLDER / SERVER_PROGRAM


def build():
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if FOLDER.exists():
            return
        work, log = FOLDER.with_suffix(".work"), CACHE / "build.log"
        compiling.fetch(_RECIPE, work, log)
        headers = compiling.toolkit_folder(work) / "include"
        driver = {"CUDA_cuda_driver_LIBRARY": str(_stand_in(headers))}
        recipe = replace(_RECIPE, options=_RECIPE.options | driver)
        compiling.compile_programs(recipe, work, log, compiling.parallel_jobs(Prober().sample({})))
        programs = work / "objects/bin"
        # cuda.c may change, and is then compiled again.
        shutil.copytree(
            headers, programs / "include", ignore=lambda *_: ["cccl"], dirs_exist_ok=True
        )
        programs.rename(FOLDER)
        shutil.rmtree(work)


def _stand_in(headers):
    versions = f"-Wl,--version-script={HERE / 'cuda.versions'}"
    return compiled("cuda.c", "-Wl,-soname,libcuda.so.1", f"-I{headers}", versions)
