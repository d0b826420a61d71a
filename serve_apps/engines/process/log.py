"""An engine's log: bounded, and free of prompts and replies."""

import contextlib
import hashlib
import re
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fit.units import KiB, MiB

MAX_FILE_BYTES = 1 * MiB
MAX_FILES = 200
STARTS_SHOWN = 3
_MAX_LINE_BYTES = 4 * KiB
_TAIL_LINES = 40
# Matches the file and line of a failed llama.cpp assertion, but not its message.
_ASSERTION = r"\b(?:ggml|llama|server|common)[a-z0-9-]{0,20}\.(?:c|cpp|cu):\d{1,5}(?=: )"


class EngineLog:
    """Keeps everything that an engine prints while it loads, and only known phrases afterwards.

    Engines quote requests in their errors, and no list of such messages stays complete. So once an
    engine can take requests, its output is filtered by an allow-list.
    """

    def __init__(self, path: Path, phrases: Iterable[str]) -> None:
        self._path = path
        self._phrases = re.compile("|".join((*phrases, _ASSERTION)))
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._partial = b""
        self._room_bytes = MAX_FILE_BYTES
        self.sealed = False

    @property
    def tail(self) -> str:
        return "\n".join(self._tail)

    def feed(self, chunk: bytes) -> list[str]:
        """Log a chunk of output, and return the complete lines that were kept."""
        *whole, partial = (self._partial + chunk).split(b"\n")
        self._partial = partial[:_MAX_LINE_BYTES]
        lines = [line[:_MAX_LINE_BYTES].decode(errors="replace") for line in whole if line]
        if self.sealed:
            lines = [match[0] for match in map(self._phrases.search, lines) if match]
        if lines:
            self._tail.extend(lines)
            self._write(("\n".join(lines) + "\n").encode()[: self._room_bytes])
        return lines

    def seal(self) -> None:
        """Start filtering. The tail is cleared, as the load's lines explain no later failure."""
        self.feed(b"\n")
        self._tail.clear()
        self.sealed = True

    def _write(self, text: bytes) -> None:
        if text:
            # A full disk must not stop an engine.
            mode = "wb" if self._room_bytes == MAX_FILE_BYTES else "ab"
            with contextlib.suppress(OSError), self._path.open(mode) as file:
                file.write(text)
            self._room_bytes -= len(text)


def log_name(model: str, instance: str) -> str:
    return f"{_prefix(model)}{_sanitised(instance)[-150:]}.log"


def read_logs(folder: Path, model: str, lines: int) -> list[dict[str, Any]]:
    """The last `lines` of each of a model's latest starts, oldest first."""
    prefix, logs = _prefix(model), []
    with contextlib.suppress(FileNotFoundError):  # Old logs are pruned at any time.
        paths = sorted((path.stat().st_mtime, path) for path in folder.glob(f"{prefix}*.log"))
        for modified, path in paths[-STARTS_SHOWN:]:
            text = "\n".join(path.read_text("utf-8", "replace").splitlines()[-lines:])
            instance = path.stem.removeprefix(prefix)
            logs.append({"instance": instance, "modified": modified, "text": text})
    return logs


def _prefix(model: str) -> str:
    """The start of a model's log names. The digest separates names that sanitise alike."""
    digest = hashlib.sha256(model.encode(errors="replace")).hexdigest()[:8]
    return f"engine-{_sanitised(model)[:60]}-{digest}-"


def _sanitised(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def prune_logs(folder: Path) -> None:
    """Delete the oldest engine logs beyond `MAX_FILES`."""
    with contextlib.suppress(OSError):
        logs = list(folder.glob("engine-*.log"))
        if len(logs) > MAX_FILES:
            for path in sorted(logs, key=lambda path: path.stat().st_mtime)[: -MAX_FILES // 2]:
                path.unlink()
