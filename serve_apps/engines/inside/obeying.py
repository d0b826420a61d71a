"""The engine's end of the runner's commands; `serve_apps.engines.commands` is the other.

They are lines on stdin, which is a socket. `load`, `park`, `unmap` and `wake` are answered with a
byte when done.
"""

import json
import os
import sys
from abc import ABC, abstractmethod

from serve_apps.engines.inside.gate import Gate
from serve_apps.engines.inside.pages import FilePages, grow_heap, trim_heap

SPARE_HEAP_BYTES = 32 << 20
"""About what a small tokenizer takes."""
DONE, DONE_AND_PAUSABLE = b".", b"p"


class Obedient(ABC):
    gate: Gate | None = None
    """Set by `load` if the engine can be paused."""

    @abstractmethod
    def load(self, settings: object) -> None:
        """Return when requests can be answered."""

    @abstractmethod
    def use_threads(self, batch: int, single: int) -> None:
        """The threads for steps of several tokens, and of one, from the next step on."""

    @abstractmethod
    def settle(self) -> None:
        """Wait out any work for a client that has left, and free what holds nothing of value."""


def obey(engine: Obedient) -> None:
    """Return when the runner has gone."""
    files = FilePages()
    files.release()
    grow_heap(SPARE_HEAP_BYTES, until_readable=0)
    for line in sys.stdin.buffer:
        command, _, argument = line.strip().partition(b" ")
        if gate := engine.gate:
            if command in (b"pause", b"unmap"):
                gate.close()
            elif command != b"threads":
                gate.open()
        match command:
            case b"threads":
                engine.use_threads(*map(int, argument.split()))
            case b"load":
                engine.load(json.loads(argument))
                trim_heap()
            case b"park":
                engine.settle()
                files.release()
            case b"unmap" if gate:
                gate.await_rest()
                files.release()
        # Waking needs only the proof of life: pages come back as the first request touches them.
        if command not in (b"threads", b"pause", b"resume"):
            os.write(0, DONE_AND_PAUSABLE if engine.gate else DONE)
