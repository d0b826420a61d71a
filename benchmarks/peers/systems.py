"""The models, and each system that serves them under a limit on its RAM and page cache."""

import contextlib
import os
import shutil
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from benchmarks.peers.workloads import EMBEDDER, MODELS
from serve_apps.engines.llama_cpp.adapter import TUNING
from serve_apps.engines.llama_cpp.installed import built_server
from tests.support.models import minilm_gguf
from tests.support.running import eventually, free_port
from tests.support.standins import write_standin

CONTEXT = 4096
LIMITED = Path(__file__).parents[1] / "limited"
CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
"""What llama.cpp uses for a model that has no template."""


@dataclass(frozen=True)
class Setup:
    folder: Path
    ollama: str
    limit_bytes: int

    def model(self, name):
        return self.folder / "models" / f"{name}.gguf"

    def write_models(self):
        """Each differs in its last weights, or Ollama would take them for one model."""
        self.model(EMBEDDER).parent.mkdir(parents=True, exist_ok=True)
        if not self.model(EMBEDDER).exists():
            for number, name in enumerate(MODELS):
                with write_standin("llama3.2-1b", self.model(name), fill=True).open("r+b") as file:
                    file.seek(-4, os.SEEK_END)
                    file.write(bytes([number]))
            shutil.copy(minilm_gguf(), self.model(EMBEDDER))


def roost(setup, port, **policy):
    """Defaults, but for the context. It finds the build that `roost doctor --fix` made."""
    models = {name: {"source": str(setup.model(name)), "context": CONTEXT} for name in MODELS}
    models[EMBEDDER] = {"source": str(setup.model(EMBEDDER))}
    config = setup.folder / "models.yaml"
    config.write_text(yaml.safe_dump({"models": models, "policy": policy}))
    return [sys.executable, "-m", "roost", "serve", config, "--port", port]


def router(setup, port, resident):
    presets = setup.folder / "presets.ini"
    sections = [f"[{name}]\nmodel = {setup.model(name)}\nc = {CONTEXT}\n" for name in MODELS]
    sections += [f"[{EMBEDDER}]\nmodel = {setup.model(EMBEDDER)}\nembeddings = true\nc = 512\n"]
    presets.write_text("\n".join(sections))
    return [
        *(built_server(), "--port", port, "--offline", "--models-preset", presets),
        *("--models-max", resident, "--no-repack", "--fit", "off", "--no-warmup"),
        *("--cache-ram", 0, "--threads", len(os.sched_getaffinity(0))),
    ]


SYSTEMS = {
    "Roost": roost,
    "Roost, no parking": lambda setup, port: roost(setup, port, parking=False),
    "Router, swapping": lambda setup, port: router(setup, port, 3),
    "Router, all mapped": lambda setup, port: router(setup, port, 7),
    "Ollama": lambda setup, _: [setup.ollama, "serve"],
}


@contextlib.contextmanager
def running(system, setup):
    """Gives its port. It starts with none of the models in the page cache."""
    port = free_port()
    env = os.environ | {
        # As Roost sets for its engines. Without it, peers collapse when two engines compute.
        "GOMP_SPINCOUNT": TUNING["GOMP_SPINCOUNT"],
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(setup.folder / "ollama"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_MAX_LOADED_MODELS": "2",
        "OLLAMA_NUM_PARALLEL": "4",
        "OLLAMA_CONTEXT_LENGTH": str(CONTEXT),
        "OLLAMA_KEEP_ALIVE": "-1",
    }
    command = list(map(str, [LIMITED, setup.limit_bytes, *SYSTEMS[system](setup, port)]))
    with (setup.folder / f"{system}.log").open("w") as log:
        process = psutil.Popen(command, env=env, stdout=log, stderr=log)
    try:
        eventually(lambda: process.poll() is not None or _answers(port), 120)
        assert process.poll() is None, f"{system} ended; see its log"
        if system == "Ollama":
            _import_into_ollama(setup, env)
        _uncache(setup.folder)
        yield port
    finally:
        family = process.children(recursive=True)
        process.terminate()
        for survivor in psutil.wait_procs([process, *family], timeout=15)[1]:
            survivor.kill()


def _answers(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}/v1/models"):
        return True


def _import_into_ollama(setup, env):
    modelfile, threads = setup.folder / "Modelfile", len(os.sched_getaffinity(0))
    for name in (*MODELS, EMBEDDER):
        if any(setup.folder.glob(f"ollama/manifests/*/library/{name}/latest")):
            continue
        template = f'TEMPLATE """{CHATML}"""\n' if name in MODELS else ""
        modelfile.write_text(
            f"FROM {setup.model(name)}\nPARAMETER num_thread {threads}\n{template}"
        )
        command = [setup.ollama, "create", name, "-f", modelfile]
        subprocess.run(command, env=env, check=True, capture_output=True)


def _uncache(folder):
    """A cached file is charged to whoever read it, and so would escape the limit."""
    for path in (*folder.glob("models/*"), *folder.glob("ollama/blobs/*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
