"""Ends every engine's process group when the process that started them dies, however it dies."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Iterable
from pathlib import Path

# The guard is a shell, which needs almost no memory. It reads clean-up commands from a pipe that
# only the runner writes to, and runs the last one when the pipe closes. It has its own session, so
# pausing an engine's group does not pause it.
_SCRIPT = """
trap '' HUP INT TERM
while read -r line; do last=$line; done
eval "$last"
"""


class Guard:
    """Controls the guard shell, which starts on first use and again if killed. Thread-safe."""

    def __init__(self) -> None:
        self._groups: dict[int, tuple[Path, ...]] = {}
        """The watched process groups, each with the temporary files to delete after killing it."""
        self._shell: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def watch(self, group: int, temp_files: Iterable[Path] = ()) -> None:
        with self._lock:
            self._groups[group] = tuple(temp_files)
            self._send()

    def forget(self, group: int) -> None:
        with self._lock:
            self._groups.pop(group, None)
            if self._shell:
                self._send()

    def revive(self) -> None:
        """Continue a shell that something has stopped, or replace one that was killed."""
        with self._lock:
            if self._shell and self._shell.poll() is None:
                self._shell.send_signal(signal.SIGCONT)
            elif self._groups:
                self._send()

    def close(self) -> None:
        """End the shell, and with it any group that is still watched. Blocks briefly."""
        with self._lock:
            shell, self._shell = self._shell, None
        if shell:
            shell.send_signal(signal.SIGCONT)
            shell.communicate()

    def _send(self) -> None:
        if self._shell is None or self._shell.poll() is not None:
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "roost-guard"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={},
                start_new_session=True,
            )
        assert self._shell.stdin
        commands = [f"kill -s KILL -- -{group} {group}" for group in self._groups]
        if paths := [str(path) for temp_files in self._groups.values() for path in temp_files]:
            commands.append(shlex.join(["/bin/rm", "-rf", "--", *paths]))
        with contextlib.suppress(BrokenPipeError):
            self._shell.stdin.write(os.fsencode(f"{'; '.join(commands)}\n"))
