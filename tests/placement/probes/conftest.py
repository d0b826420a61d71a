"""Fake machines and drivers, and real process groups, for the probes to read."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from fit.units import GiB
from tests.support.fake_nvml import FakeNvml


@pytest.fixture
def machine(tmp_path):
    """Writes files into the root of a fake machine with 64 GiB, 60 of them available."""

    def write(files=None):
        for name, text in (files or {}).items():
            path = tmp_path / "root" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        return tmp_path / "root"

    write({"proc/meminfo": f"MemTotal: {64 * GiB >> 10} kB\nMemAvailable: {60 * GiB >> 10} kB"})
    return write


@pytest.fixture
def driver(tmp_path, monkeypatch):
    return lambda *cards, **settings: FakeNvml(tmp_path / "nvml", list(cards), **settings).install(
        monkeypatch
    )


@pytest.fixture
def group():
    """Runs Python code as a group's leader. Returns it, and the first line that it prints."""
    leaders = []

    def start(code="print(flush=True)"):
        command = [sys.executable, "-c", f"{code}\nimport time; time.sleep(600)"]
        leaders.append(subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True))
        return leaders[-1], leaders[-1].stdout.readline()

    yield start
    for leader in leaders:
        with suppress(ProcessLookupError):
            os.killpg(leader.pid, signal.SIGKILL)
        leader.communicate()
