"""Other people's programs, unchanged, against a real Roost. They need not reach any other host."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import psutil
import pytest

from tests.support.running import eventually


@pytest.fixture
def program(tmp_path):
    """Finds a program on PATH, to be run with a new home and none of the user's settings."""

    def find(name):
        return Program(shutil.which(name) or pytest.skip(f"{name} is not on PATH"), tmp_path)

    return find


class Program:
    def __init__(self, path, folder):
        self.path = path
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir(exist_ok=True)
        self.project.mkdir(exist_ok=True)
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "LANG": "C.UTF-8"}

    def run(self, *arguments, check=True, **env):
        """What it prints on standard output, or with `check=False` on both."""
        ran = subprocess.run(
            [self.path, *map(str, arguments)],
            env=self.env | env,
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert not (check and ran.returncode), ran.stdout + ran.stderr
        return ran.stdout if check else ran.stdout + ran.stderr

    @contextmanager
    def serving(self, url, *arguments, **env):
        """Runs it until the block ends. The block begins once `url` answers."""
        log = self.home / "log"
        with log.open("w") as output:
            command = [self.path, *map(str, arguments)]
            process = psutil.Popen(
                command, env=self.env | env, cwd=self.project, stdout=output, stderr=output
            )

        def answers():
            assert process.poll() is None, log.read_text()
            with suppress(OSError), urlopen(url):
                return True

        try:
            eventually(answers, 200)
            yield
        finally:
            family = [process, *process.children(recursive=True)]
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=10)[1]:
                survivor.kill()
