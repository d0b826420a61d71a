"""Ends every engine's process group when the process that started them dies, however it dies."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Iterable
from pathlib import Path

# A shell costs next to no memory. Each line replaces its last orders, and only the runner holds
# the pipe's other end. It is in no engine's group, so freezing one does not freeze it.
_SCRIPT = """
trap '' HUP INT TERM
while read -r line; do last=$line; done
eval "$last"
"""


class Guard:
    """Thread-safe. Its shell starts with the first group, and again if something has killed it."""

    def __init__(self) -> None:
        self._groups: dict[int, tuple[Path, ...]] = {}
        """Each with the files that it would leave behind."""
        self._shell: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def watch(self, group: int, leftovers: Iterable[Path] = ()) -> None:
        with self._lock:
            self._groups[group] = tuple(leftovers)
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
        orders = [f"kill -s KILL -- -{group} {group}" for group in self._groups]
        if paths := [str(path) for leftovers in self._groups.values() for path in leftovers]:
            orders.append(shlex.join(["/bin/rm", "-rf", "--", *paths]))
        with contextlib.suppress(BrokenPipeError):
            self._shell.stdin.write(os.fsencode(f"{'; '.join(orders)}\n"))
