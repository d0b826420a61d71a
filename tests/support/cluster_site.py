"""The shipped cluster.yaml and a copy of this checkout, for `ray up` on three made-up machines."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import yaml

from tests.support.cluster import BIN, Gateway
from tests.support.cluster_hosts import hosts
from tests.support.running import eventually

ROOT = Path(__file__).parents[2]
ADDRESSES = {"head": "192.0.2.10", "one": "192.0.2.11", "two": "192.0.2.12"}


class Site:
    """Enter it for the machines, and then call `start`."""

    def __init__(self, folder, models, release=ROOT):
        self.folder, self.checkout = folder, folder / "checkout"
        self.file = self.checkout / "cluster.yaml"
        config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
        self._shipped = list(config["file_mounts"].values())
        self.check_out(release)
        config["auth"] = {"ssh_user": "root", "ssh_private_key": str(folder / "key")}
        config["setup_commands"].remove("sh ~/roost-source/node build")  # It takes ten minutes.
        self.file.write_text(yaml.safe_dump(config))
        self.write(models)

    def __enter__(self):
        self._undo = contextlib.ExitStack()
        self.hosts = self._undo.enter_context(hosts(self.folder, ADDRESSES))
        return self

    def __exit__(self, *_):
        self._undo.close()

    def check_out(self, release):
        """Replaces what `ray up` ships with the files of another checkout."""
        (self.checkout / "scripts").mkdir(parents=True, exist_ok=True)
        for path in self._shipped:
            shutil.rmtree(self.checkout / path, ignore_errors=True)
            copy = shutil.copytree if (release / path).is_dir() else shutil.copy
            copy(release / path, self.checkout / path)
        # The hosts borrow this environment's libraries, whatever their versions.
        (self.checkout / "constraints.txt").write_text("")

    def write(self, models):
        (self.checkout / "models.yaml").write_text(yaml.safe_dump({"models": models}))

    def start(self):
        self.ray("get-auth-token", "--generate")
        self.up()
        self.keys = re.findall(r"=(\S+)", (self.hosts["head"].home / "roost-keys").read_text())
        self.gateways = {n: Gateway(f"http://{ip}:8000", *self.keys) for n, ip in ADDRESSES.items()}
        self.settle()

    def settle(self, timeout_s=300):
        def whole():
            healthy = all(gateway.client.healthy() for gateway in self.gateways.values())
            return healthy and self.gateways["head"].nodes() == sorted(ADDRESSES)

        eventually(whole, timeout_s)

    def on_head(self, command):
        done = self.hosts["head"].run(command)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def up(self):
        return self.ray("up", "--yes", "--no-config-cache", self.file)

    def ray(self, *arguments):
        env = {"HOME": str(self.folder), "RAY_TMPDIR": str(self.folder)}
        done = subprocess.run(
            [BIN / "ray", *map(str, arguments)],
            cwd=self.checkout,
            env=env | {"PATH": os.environ["PATH"], "RAY_USAGE_STATS_ENABLED": "0"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        with (self.folder / "ray.log").open("a") as log:
            log.write(done.stdout)
        assert done.returncode == 0, done.stdout[-5000:]
        return done.stdout
