"""A live Roost on two stand-in cards, with the real CUDA llama-server and nvidia-ml-py.

Flags, logs, allocations and their failures are real. Nothing is computed on a card.
"""

from functools import cache
from itertools import pairwise

import pytest

from fit.engines.llama_cpp import CUDA_CONTEXT_BYTES
from fit.units import GiB
from tests.support.dry_gpu import llama
from tests.support.fake_nvml import FakeNvml, card
from tests.support.llama_server_shim import write_program
from tests.support.running import Roost, eventually
from tests.support.standins import write_standin
from tests.support.traffic import apply, files_with_canary

CARD_BYTES = 24 * GiB


class Machine:
    """While the file `gate` exists, a new engine waits before it takes any memory."""

    def __init__(self, folder, server):
        # The stand-in's context is an assumption too, so it is given the size that Roost assumes.
        cards = [card(CARD_BYTES), card(CARD_BYTES)]
        self.nvml = FakeNvml(folder / "nvml", cards, context=CUDA_CONTEXT_BYTES)
        self.gate, self._starts = folder / "gate", folder / "starts"
        self._starts.touch()
        shell = f"""
            [ $# -ge 5 ] || exec {server} "$@"
            echo --pid $$ --gpus "$CUDA_VISIBLE_DEVICES" "$@" >>{self._starts}
            while [ -e {self.gate} ]; do sleep 0.05; done
            exec {server} "$@"
        """
        (folder / "bin").mkdir()
        binary = write_program(folder / "bin/llama-server", shell)
        self._engines = {"llama.cpp": {"binary": str(binary)}}
        catalogue = {"models": {}, "engines": self._engines}
        self.roost = Roost(folder, catalogue, env=self.nvml.environment({}))

    def serve(self, free_gib=(24, 24), /, **models):
        self.leave_free(*free_gib)
        apply(self.roost, {"models": models, "engines": self._engines})
        return self.roost

    def leave_free(self, *free_gib):
        """Other programs take the rest of each card. Returns once the scheduler knows."""
        taken = [CARD_BYTES - int(free * GiB) for free in free_gib]
        for index, size in enumerate(taken):
            self.nvml.set_card(index, foreign=size)
        eventually(lambda: [gpu["foreign"] for gpu in self.gpus()] == taken)

    def gpus(self):
        return self.roost.client.status()["nodes"][0]["gpus"]

    def starts(self):
        """Each engine's options in this test, with its `--pid` and `--gpus`."""
        return [dict(pairwise(line.split(" "))) for line in self._starts.read_text().splitlines()]

    def peaks(self, pid):
        """The most that an engine has held, by UUID."""
        own = [each for each in self.nvml.allocations() if each.pid == int(pid)]
        return {each.gpu: each.held_bytes for each in sorted(own, key=lambda a: a.held_bytes)}

    def refusals(self):
        return [each for each in self.nvml.allocations() if each.refused]

    def decisions(self):
        return " ".join(each["message"] for each in self.roost.client.status()["decisions"])

    def clear(self):
        self.gate.unlink(missing_ok=True)
        apply(self.roost, {"models": {}, "engines": self._engines})
        eventually(lambda: not self.roost.instances())
        for record in (self._starts, self.nvml.folder / "ledger"):
            record.write_text("")


@pytest.fixture(scope="session")
def dry_server():
    return llama.dry_server() or pytest.skip("`python -m tests.support.dry_gpu` builds it")


@pytest.fixture(scope="package")
def standin(tmp_path_factory):
    """A model's settings. Its file is sparse."""
    folder = tmp_path_factory.mktemp("standins")

    @cache
    def path(shape, layers):
        return str(write_standin(shape, folder / f"{shape}-{layers}.gguf", layers=layers))

    def settings(shape, layers=None, **keys):
        return {"source": path(shape, layers), "context": 4096} | keys

    return settings


@pytest.fixture(scope="package")
def running(tmp_path_factory, dry_server):
    machine = Machine(tmp_path_factory.mktemp("dry"), dry_server)
    with machine.roost:
        yield machine
    assert files_with_canary(machine.roost.home) == []


@pytest.fixture
def machine(running):
    yield running
    running.clear()
