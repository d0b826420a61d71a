"""A real `roost serve` process, for end-to-end tests and benchmarks."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid

import openai
import psutil
import yaml

from roost.client import Client
from serve_apps import addresses

MARK = "ROOST_TEST_RUN"


def free_port():
    return addresses.free_port(addresses.LOOPBACK)


def eventually(condition, timeout_s=30.0):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {timeout_s} s"
        time.sleep(0.05)
    return value


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Roost:
    """Use as a context manager. `catalogue` is the content of models.yaml, as a dict."""

    def __init__(self, folder, catalogue, *arguments, env=None, program=None):
        self.folder = folder
        self.home = folder / "home"
        self.state = folder / "state"
        self.config = folder / "models.yaml"
        self.log = folder / "serve.log"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.program = program or [sys.executable, "-m", "roost"]
        self.arguments = arguments
        self.env = {
            **os.environ,
            "ROOST_HOME": str(self.home),
            "ROOST_STATE": str(self.state),
            "ROOST_URL": self.url,
            MARK: uuid.uuid4().hex,
            **(env or {}),
        }
        key = self.env.get("ROOST_API_KEY")
        self.client = Client(self.url, self.env.get("ROOST_ADMIN_KEY") or key)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0)
        self.process = None
        self._known = set()
        folder.mkdir(parents=True, exist_ok=True)
        self.write(catalogue)

    def start(self):
        command = [*self.program, "serve", self.config, "--port", str(self.port), *self.arguments]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=self.env, cwd=self.folder, stdout=log, stderr=log, process_group=0
            )

    def __enter__(self):
        self.start()
        try:
            eventually(lambda: self.process.poll() is not None or self.client.healthy(), 120)
            assert self.client.healthy(), self.log.read_text()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.processes()
        self.process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.openai.close()

    def write(self, catalogue):
        self.config.write_text(yaml.safe_dump(catalogue, sort_keys=False))

    def command(self, *arguments):
        command = [*self.program, *map(str, arguments)]
        return subprocess.run(
            command, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=120
        )

    def chat(self, model, content="Say hello.", **options):
        messages = [{"role": "user", "content": content}]
        options = {"max_tokens": 8, "temperature": 0, **options}
        return self.openai.chat.completions.create(model=model, messages=messages, **options)

    def instances(self, model=None, state=None):
        return [
            instance
            for instance in self.client.status()["instances"]
            if model in (None, instance["model"]) and state in (None, instance["state"])
        ]

    def processes(self):
        """All that it has started and that still live, orphans included."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid == self.process.pid or process.environ().get(MARK) == self.env[MARK]:
                    self._known.update([process, *process.children(recursive=True)])
        return [process for process in list(self._known) if alive(process)]

    def titled(self, fragment):
        """The one Ray worker whose title holds `fragment`: "Controller." or "Runner"."""
        found = [p for p in self.processes() if fragment in "".join(p.cmdline()[:1])]
        (process,) = [p for p in found if "ServeController" not in p.cmdline()[0]]
        return process
