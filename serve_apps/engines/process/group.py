"""Runs a command in its own process group, registered with the guard, from an event loop."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from serve_apps.engines.process.guard import Guard

# The shell waits for a line on stdin before it runs the command. That line is sent once the guard
# knows the group, so the engine is never orphaned, whenever the runner dies.
_GATE = 'read -r _ && exec "$@"'
_READ_BYTES = 65536


class ProcessGroup:
    """A command in its own session. When the command exits, all that it started is killed.

    The command's stdin is one end of a socket pair, and `control` is the other.
    """

    pid: int

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[int] = self._loop.create_future()
        """The leader's return code, once the whole group is gone and its output has been read."""
        self.control, self._stdin = socket.socketpair()
        self.control.setblocking(False)
        self._output, self._stdout = os.pipe()
        os.set_blocking(self._output, False)
        self._on_output: Callable[[bytes], None] | None = None
        self._early_output = b""
        self._killed = False
        self._owned = False
        """True until the leader is reaped. After that, its pid may belong to another process."""
        self._lock = threading.Lock()

    async def spawn(self, command: Sequence[str], env: Mapping[str, str], cwd: Path) -> None:
        """Return once the process exists. Raises what `Popen` does."""
        spawned: asyncio.Future[Exception | None] = self._loop.create_future()
        self._loop.add_reader(self._output, self._read)
        threading.Thread(
            target=self._run, args=(command, env, cwd, spawned), name="engine", daemon=True
        ).start()
        try:
            if error := await asyncio.shield(spawned):
                raise error
        except asyncio.CancelledError:
            self.kill()
            raise

    def listen(self, on_output: Callable[[bytes], None]) -> None:
        """Send the group's stdout and stderr to a callback, starting with the output so far."""
        self._on_output = on_output
        on_output(self._early_output)

    def read_output(self) -> None:
        """Deliver pending output to the callback now, without waiting for the event loop."""
        while not self.ended.done() and self._read() == _READ_BYTES:
            pass

    def register_temp_files(self, paths: Iterable[Path]) -> None:
        """Have the guard delete these paths if the runner dies while the group is alive."""
        with self._lock:
            if self._owned:
                self._guard.watch(self.pid, paths)

    def kill(self) -> None:
        self._killed = True
        self.send_signal(signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        with self._lock:
            if self._owned:
                os.killpg(self.pid, number)

    def _read(self) -> int:
        try:
            chunk = os.read(self._output, _READ_BYTES)
        except BlockingIOError:
            return 0
        if not chunk:
            self._loop.remove_reader(self._output)
        elif self._on_output:
            self._on_output(chunk)
        else:
            self._early_output = (self._early_output + chunk)[-_READ_BYTES:]
        return len(chunk)

    def _run(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: Path,
        spawned: asyncio.Future[Exception | None],
    ) -> None:
        """Spawn the group and wait for its end. Runs in a thread, as a fork can stall the loop."""
        try:
            with self._stdin, os.fdopen(self._stdout, "wb") as stdout:
                leader = subprocess.Popen(
                    ["/bin/sh", "-c", _GATE, "roost-engine", *command],
                    stdin=self._stdin.fileno(),
                    stdout=stdout,
                    stderr=stdout,
                    cwd=cwd,
                    env=env,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            self._notify(self._finish, 1)
            self._notify(spawned.set_result, error)
            return
        self.pid = leader.pid
        try:
            self._open_gate()
        except OSError as error:
            self.kill()
            self._notify(spawned.set_result, error)
        else:
            self._notify(spawned.set_result, None)
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        with self._lock:
            os.killpg(self.pid, signal.SIGKILL)
            self._owned = False
        returncode = leader.wait()
        _wait_until_empty(self.pid)
        self._guard.forget(self.pid)
        self._notify(self._finish, returncode)

    def _open_gate(self) -> None:
        with self._lock:
            self._owned = True
            if self._killed:
                os.killpg(self.pid, signal.SIGKILL)
        self._guard.watch(self.pid)
        # Make the OOM killer pick the engine before the runner. Some sandboxes forbid this.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self.pid}/oom_score_adj").write_text("1000")
        self.control.send(b"\n")

    def _notify(self, callback: Callable[..., object], argument: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed: nobody is left to tell.
            self._loop.call_soon_threadsafe(callback, argument)

    def _finish(self, returncode: int) -> None:
        self.read_output()
        self._loop.remove_reader(self._output)
        self._loop.remove_reader(self.control)
        os.close(self._output)
        self.control.close()
        self.ended.set_result(returncode)


def _wait_until_empty(group: int) -> None:
    """Wait for killed workers, which are not our children and may take long to free a GPU."""
    pause_s = 0.001
    while _has_members(group):
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.1)


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    # Where nothing reaps orphans, as in many containers, they stay as zombies that hold nothing.
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(pid) == group:
                member = psutil.Process(pid)
                if member.status() != psutil.STATUS_ZOMBIE or member.num_threads() > 1:
                    return True
    return False
