"""Starting a Roost that lasts no longer than the Python program that asked for it."""

import atexit
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

import yaml

from placement.config.catalogue import Catalogue
from placement.config.yaml_file import load_record
from placement.errors import RoostError
from roost.api.live import Cluster
from roost.api.snapshots import Config

STOP_TIMEOUT_S = 30.0
LOG_TAIL_CHARACTERS = 2000


class _Quoting(yaml.SafeDumper):
    """PyYAML would leave `09` bare, and Roost would read it back as a number."""


_Quoting.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"')
)


class OwnCluster(Cluster):
    """Stopped by `stop()`, at the end of a `with` block, or when Python ends."""

    def __init__(self, config: Config, ram: str | int | None) -> None:
        catalogue = load_record(config, Catalogue)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{port}")
        self._folder = tempfile.TemporaryDirectory(prefix="roost-")
        file, log = Path(self._folder.name, "models.yaml"), Path(self._folder.name, "serve.log")
        # The order of a schema's keys is part of its profile.
        content = catalogue.model_dump(mode="json", exclude_defaults=True)
        file.write_text(yaml.dump(content, Dumper=_Quoting, sort_keys=False))
        command = [sys.executable, "-m", "roost.api.exit_with_parent", str(file), f"--port={port}"]
        with log.open("wb") as output:
            # In a session of its own, so that interrupting a cell does not stop it.
            self._process = subprocess.Popen(
                [*command, *([] if ram is None else [f"--ram={ram}"])],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        atexit.register(self.stop)
        try:
            while not self.healthy():
                if self._process.poll() is not None:
                    tail = log.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:]
                    raise RoostError(f"Roost did not start:\n{tail}")
                time.sleep(0.05)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._process.terminate()
        self._process.wait(STOP_TIMEOUT_S)
        if self._process.stdin:
            self._process.stdin.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def start(config: Config, *, ram: str | int | None = None) -> OwnCluster:
    """Run `roost serve` on a free loopback port. Returns once it takes requests."""
    return OwnCluster(config, ram)
