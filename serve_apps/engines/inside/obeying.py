"""The engine's end of the runner's commands; `serve_apps.engines.commands` is the other.

They are lines on stdin, which is a socket. Each but `threads` is answered with a byte when done.
"""

import json
import os
import sys
from abc import ABC, abstractmethod

from serve_apps.engines.inside.pages import FilePages


class Obedient(ABC):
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
    for line in sys.stdin.buffer:
        command, _, argument = line.strip().partition(b" ")
        if command == b"threads":
            engine.use_threads(*map(int, argument.split()))
            continue
        if command == b"load":
            engine.load(json.loads(argument))
        elif command == b"park":
            engine.settle()
            files.release()
        # Waking needs only the proof of life: pages come back as the first request touches them.
        os.write(0, b".")
