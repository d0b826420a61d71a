"""A Ray cluster of several nodes on loopback addresses, which makes no outside call."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import openai
import psutil
import yaml

from roost.client import Client
from serve_apps.ray.embedded import EMBEDDED_ENVIRONMENT, QUIET_ENVIRONMENT
from tests.support.loopback import own_network
from tests.support.running import MARK, alive, eventually, free_port

BIN = Path(sys.executable).parent
API_KEY, ADMIN_KEY = "key-of-the-clients", "key-of-the-operator"
START_S = 180


class Gateway:
    def __init__(self, url, api_key=API_KEY, admin_key=ADMIN_KEY):
        self.url = url
        self.client = Client(url, admin_key)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key=api_key, max_retries=0, timeout=90
        )

    def chat(self, model, messages="Say hello.", **options):
        """The reply, and the fields of its placement."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        raw = self.openai.chat.completions.with_raw_response.create(
            model=model, messages=messages, **{"max_tokens": 4, "temperature": 0, **options}
        )
        fields = raw.headers["x-roost-placement"].split("; ")
        return raw.parse(), dict(field.split("=") for field in fields)

    def nodes(self):
        return sorted(node["name"] for node in self.client.status()["nodes"])

    def instances(self, model=None, state=None):
        return [
            instance
            for instance in self.client.status()["instances"]
            if model in (None, instance["model"]) and state in (None, instance["state"])
        ]


class Node(Gateway):
    """`prefix` goes before `ray start`; `labels` are Roost's, without `roost/`."""

    def __init__(self, cluster, name, ip, *, env=None, prefix=(), options=(), **labels):
        self.name, self.ip, self.port = name, ip, free_port()
        super().__init__(f"http://127.0.0.1:{self.port}")
        self.log = cluster.folder / f"{name}.log"
        self.state = cluster.folder / f"{name}-state"
        folders = {"ROOST_HOME": str(cluster.folder / name), "ROOST_STATE": str(self.state)}
        self.env = cluster.env | folders | (env or {})
        labels = {"name": name, "port": self.port, **labels}
        self._command = [
            *prefix,
            *(BIN / "ray", "start", "--block", f"--node-ip-address={ip}", "--num-cpus=1"),
            *("--object-store-memory=80000000", "--dashboard-agent-listen-port=0"),
            *("--min-worker-port=0", "--max-worker-port=0", "--include-log-monitor=false"),
            "--labels=" + ",".join(f"roost/{key}={value}" for key, value in labels.items()),
            *options,
        ]
        self._known = set()

    def start(self):
        self.env[MARK] = uuid.uuid4().hex
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self._command, env=self.env, cwd="/", stdout=log, stderr=log, process_group=0
            )
        return self

    def started(self):
        def told():
            return "Ray runtime started" in self.log.read_text()

        eventually(lambda: told() or self.process.poll() is not None, START_S)
        assert told(), self.log.read_text()

    def processes(self):
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self.env[MARK]:
                    self._known.update([process, *process.children(recursive=True)])
        return [process for process in self._known if alive(process)]

    def titled(self, fragment):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] if fragment in "".join(process.cmdline()[:1]) else []
        return found

    def signal(self, number):
        """To every process of the node, as when its machine stops."""
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def kill(self):
        self.signal(signal.SIGSTOP)  # So that nothing can say goodbye.
        self.signal(signal.SIGKILL)
        self.process.wait()


class Cluster:
    """Use as a context manager. By default its head has no room for models."""

    def __init__(self, folder, *, env=None, head_options=(), head_ram=0):
        self.folder = folder
        self.config = folder / "models.yaml"
        self.nodes = {}
        self._temp = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # Short, for its sockets.
        self.logs = Path(self._temp, "ray/session_latest/logs")
        # Without this file, the head asks the cloud metadata services where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        trimmed = {k: v for k, v in EMBEDDED_ENVIRONMENT.items() if "WINDOWS" not in k}
        self.env = {
            **os.environ,
            **QUIET_ENVIRONMENT,
            **trimmed,
            "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
            "HOME": str(folder),
            "PYTHONUNBUFFERED": "1",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "RAY_raylet_start_wait_time_s": str(START_S),
            "RAY_TMPDIR": self._temp,
            "ROOST_API_KEY": API_KEY,
            "ROOST_ADMIN_KEY": ADMIN_KEY,
            **(env or {}),
        }
        # Ray swaps 127.0.0.1 for the machine's LAN address, but leaves its neighbours alone.
        port = free_port()
        self.address = f"127.0.0.2:{port}"
        options = ["--head", f"--port={port}", f"--ray-client-server-port={free_port()}"]
        self.head = self.nodes["head"] = Node(
            self,
            "head",
            "127.0.0.2",
            options=[*options, "--include-dashboard=false", *head_options],
            ram=head_ram,
        )

    def __enter__(self):
        self._network = contextlib.ExitStack()
        # `ray start` asks the kernel for its route to a public address, though it sends nothing.
        with contextlib.suppress(PermissionError):
            self._network.enter_context(own_network())
        try:
            self.head.start().started()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in self.nodes.values():
            node.kill()
            node.openai.close()
        self._network.close()
        shutil.copytree(self.logs, self.folder / "logs", dirs_exist_ok=True)
        shutil.rmtree(self._temp, ignore_errors=True)

    def add(self, name, options=(), **settings):
        ip, options = f"127.0.0.{2 + len(self.nodes)}", [f"--address={self.address}", *options]
        sockets = Path(self._temp, "ray/session_latest/sockets")
        before = {*sockets.glob("raylet*")}
        node = self.nodes[name] = Node(self, name, ip, options=options, **settings).start()
        # Nodes that start together may choose the same names for their sockets.
        eventually(lambda: {*sockets.glob("raylet*")} - before or node.process.poll(), START_S)
        return node

    def write(self, catalogue):
        self.config.write_text(yaml.safe_dump(json.loads(json.dumps(catalogue, default=str))))

    def run(self, program, *arguments, env=None):
        """A command of this environment, as typed on the head."""
        return subprocess.run(
            [BIN / program, *map(str, arguments)],
            env=self.head.env | {"ROOST_URL": self.head.url, **(env or {})},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=START_S + 30,
        )

    def serve(self, catalogue, *arguments):
        self.write(catalogue)
        for node in self.nodes.values():
            node.started()
        joining = ("--address", self.address, "--port", 0, "--detach")
        started = self.run("roost", "serve", self.config, *joining, *arguments)
        assert started.returncode == 0, started.stderr
        self.settle()
        return started

    def settle(self):
        eventually(lambda: self.head.nodes() == sorted(self.nodes), START_S)
