"""Starting each system, and watching its memory."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from benchmarks.peers.files import LAYERS, names
from serve_apps.engines.llama_server.adapter import TUNING
from tests.support.running import eventually, free_port

CONTEXT = 2048
SAMPLE_S = 0.05
LOADED_BYTES = 100 * 2**20
"""A process that has been this large has loaded a model."""


@dataclass(frozen=True)
class Setup:
    folder: Path
    llama_server: str
    ollama: str
    cap_bytes: int = 0
    resident: int = 6
    """How many models a peer that only counts them may hold under the cap."""
    threads: int = 1
    slots: int = 1

    @property
    def models(self) -> Path:
        return self.folder / "models"


def roost(setup, port):
    """Defaults, but for the context."""
    models = {
        name: {"source": str(setup.models / f"{name}.gguf"), "context": CONTEXT, "device": "cpu"}
        for family in LAYERS
        for name in names(family)
    }
    config = setup.folder / "models.yaml"
    config.write_text(yaml.safe_dump({"models": models}))
    return [
        sys.executable,
        "-m",
        "roost",
        "serve",
        config,
        "--port",
        port,
        "--ram",
        setup.cap_bytes,
    ]


def router(setup, port):
    return [
        *(setup.llama_server, "--port", port, "--offline", "--models-dir", setup.models),
        *("--models-max", setup.resident, "-c", CONTEXT, "-np", setup.slots, "--kv-unified"),
        *("-t", setup.threads, "--fit", "off", "--no-warmup", "--cache-ram", 0),
    ]


def ollama(setup, _):
    return [setup.ollama, "serve"]


def serve(setup, port):
    module = "benchmarks.peers.multiplexed"
    return [
        sys.executable,
        "-m",
        module,
        setup.models,
        port,
        setup.resident,
        setup.threads,
        CONTEXT,
    ]


COMMANDS = {"roost": roost, "router": router, "ollama": ollama, "serve": serve, "floor": router}


class Running:
    """One system, started on entry. Keeps its peaks since the last `reset`."""

    def __init__(self, system, setup):
        self.system, self.setup, self.port = system, setup, free_port()
        self.env = os.environ | {
            "ROOST_HOME": str(setup.folder / "home"),
            "HOME": str(setup.folder / "home"),
            # As Roost sets for its engines. Without it, peers collapse at two threads an engine.
            "GOMP_SPINCOUNT": TUNING["GOMP_SPINCOUNT"],
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": str(setup.resident),
            "OLLAMA_NUM_PARALLEL": str(setup.slots),
            "OLLAMA_CONTEXT_LENGTH": str(CONTEXT),
            "OLLAMA_KEEP_ALIVE": "-1",
        }
        self._stop = threading.Event()
        self._loaded = set()
        self._loads_before = 0
        self.engine_peak_bytes = self.total_peak_bytes = 0

    def __enter__(self):
        command = list(map(str, COMMANDS[self.system](self.setup, self.port)))
        with (self.setup.folder / f"{self.system}.log").open("w") as log:
            self.process = psutil.Popen(command, env=self.env, stdout=log, stderr=log)
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()
        try:
            eventually(lambda: self._get("/v1/models") or self.process.poll() is not None, 120)
            assert self.process.poll() is None, f"{self.system} ended; see its log"
            if self.system == "ollama":
                self._import_into_ollama()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._watcher.join()
        if self.process.poll() is not None:
            return
        family = self.process.children(recursive=True)
        self.process.terminate()
        for survivor in psutil.wait_procs([self.process, *family], timeout=10)[1]:
            survivor.kill()

    def reset(self):
        self.engine_peak_bytes = self.total_peak_bytes = 0
        self._loads_before += self.loads()

    def loads(self):
        if self.system == "serve":
            return self._get("/")["loads"] - self._loads_before
        return len(self._loaded) - self._loads_before

    def _get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{self.port}{path}") as r:
            return json.load(r)
        return None

    def _import_into_ollama(self):
        modelfile = self.setup.folder / "Modelfile"
        for path in self.setup.models.glob("*.gguf"):
            done = self.setup.folder / f"ollama-{path.stem}"
            if done.exists() and done.read_text() == str(self.setup.threads):
                continue
            modelfile.write_text(f"FROM {path}\nPARAMETER num_thread {self.setup.threads}\n")
            command = [self.setup.ollama, "create", path.stem, "-f", modelfile]
            subprocess.run(command, env=self.env, check=True, capture_output=True)
            done.write_text(str(self.setup.threads))

    def _watch(self):
        page_bytes, roles = os.sysconf("SC_PAGE_SIZE"), {}

        def rss(pid):
            with contextlib.suppress(OSError):
                return int(Path(f"/proc/{pid}/statm").read_bytes().split()[1]) * page_bytes
            return 0

        while not self._stop.wait(SAMPLE_S):
            roles = {pid: roles.get(pid) or self._role(pid) for pid in psutil.pids()}
            sizes = {pid: rss(pid) for pid, role in roles.items() if role != "stranger"}
            # The lower of two readings, so that one's fall and another's rise are not both counted.
            engines = {pid: min(sizes[pid], rss(pid)) for pid in sizes if roles[pid] == "engine"}
            self._loaded.update(pid for pid, size in engines.items() if size > LOADED_BYTES)
            self.engine_peak_bytes = max(self.engine_peak_bytes, sum(engines.values()))
            self.total_peak_bytes = max(self.total_peak_bytes, sum(sizes.values()))

    def _role(self, pid):
        """Engines are a server's descendants: for Roost the runner's, spare and guard included."""
        if pid == self.process.pid:
            return "server"
        with contextlib.suppress(psutil.Error):
            parents = psutil.Process(pid).parents()
            if self.process.pid in (parent.pid for parent in parents):
                on_ray = self.system in ("roost", "serve")
                runs = any(parent.name().endswith(":Runner") for parent in parents)
                return "engine" if runs or not on_ray else "server"
        return "stranger"
