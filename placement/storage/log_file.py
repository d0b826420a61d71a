"""A log of bounded size, written off the event loop."""

import contextlib
import logging
from logging.handlers import QueueListener, RotatingFileHandler
from pathlib import Path
from queue import Queue

from fit.units import MiB

FILE_BYTES = 4 * MiB
OLDER_FILES = 3
BACKLOG_LINES = 10_000


class LogFile:
    """Never blocks or raises: if the disk is full or slow, lines are dropped."""

    def __init__(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._file = RotatingFileHandler(
            path, maxBytes=FILE_BYTES, backupCount=OLDER_FILES, encoding="utf-8", delay=True
        )
        self._file.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
        self._backlog: Queue[logging.LogRecord] = Queue()
        self._writer = QueueListener(self._backlog, self._file)
        self._writer.start()

    def write(self, message: str) -> None:
        """Adds one line, whatever characters `message` holds."""
        if self._backlog.qsize() < BACKLOG_LINES:
            self._backlog.put(logging.makeLogRecord({"msg": printable(message)}))

    def close(self) -> None:
        self._writer.stop()
        with contextlib.suppress(OSError):
            self._file.close()


def printable(text: str) -> str:
    """Escapes control characters, so that printing the text cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
