"""The main thread of `roost serve`. It never calls Ray, so a hung Ray cannot block a stop."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NoReturn

from placement.errors import RoostError
from roost.client import Client, NotRunning, Refused
from serve_apps.ray.embedded import EmbeddedRay

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CHECK_S = 1.0
ORDERLY_S = 7.0
"""How long an orderly stop may take before everything is killed."""
PROBE_S, FAILED_PROBES = 5.0, 36
"""Roost exits after this many failed probes in a row. A busy machine can start a runner sooner."""


def say(line: str) -> None:
    with suppress(OSError):  # A full disk, or a terminal that has gone.
        print(time.strftime("%H:%M:%S"), line, file=sys.stderr, flush=True)


class Supervisor:
    def __init__(self, ray: EmbeddedRay | None = None) -> None:
        """Create it after Ray has set its signal handlers. An ignored SIGHUP stays ignored."""
        self.stop = threading.Event()
        self._ray = ray
        self._endings: SimpleQueue[BaseException | None] = SimpleQueue()
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: self._endings.put(None))

    def run(self, work: Callable[[], None]) -> NoReturn:
        """Runs `work` until it ends, a signal comes or Ray dies. `work` must watch `stop`."""
        worker = self._spawn(work)
        error = self._await_ending()
        self.stop.set()
        deadline = time.monotonic() + ORDERLY_S
        while worker.is_alive() and time.monotonic() < deadline:
            if self._ray and self._ray.processes.lost():
                break
            worker.join(0.02)
        if self._ray:
            self._ray.kill()
        elif worker.is_alive():
            error = RoostError("Ray does not answer, so Roost may still run on the cluster")
        elif not error and not self._endings.empty():
            error = self._endings.get()
        _exit(error)

    def probe(self, client: Client) -> None:
        """From now on, stops Roost if the gateway or the controller stays unavailable."""
        self._spawn(lambda: self._probe(client))

    def _spawn(self, work: Callable[[], None]) -> threading.Thread:
        def reporting() -> None:
            try:
                work()
            except BaseException as error:
                self._endings.put(error)
            else:
                self._endings.put(None)

        thread = threading.Thread(target=reporting, daemon=True)
        thread.start()
        return thread

    def _await_ending(self) -> BaseException | None:
        while True:
            with suppress(Empty):
                return self._endings.get(timeout=CHECK_S)
            if self._ray is None:
                continue
            for name in self._ray.processes.check():
                say(f"{name} was frozen, and has been killed.")
            if (fault := self._ray.fault()) and self._endings.empty():
                return RoostError(f"{fault}, so Roost has stopped. Ray's logs: {self._ray.logs}")

    def _probe(self, client: Client) -> None:
        failures = 0
        while not self.stop.wait(PROBE_S):
            trouble = client.trouble()
            # A restart would not fix a driver that cannot report free memory.
            lasting = isinstance(trouble, Refused) and trouble.error["code"] != "does_not_fit"
            failures = failures + 1 if lasting or isinstance(trouble, NotRunning) else 0
            if failures >= FAILED_PROBES:
                raise RoostError(f"it has not recovered, and has stopped. {trouble}")


def _exit(error: BaseException | None) -> NoReturn:
    """Exits without running Ray's exit handlers, which wait a minute for dead processes."""
    with suppress(OSError):
        if isinstance(error, RoostError | OSError):
            print(f"roost: {error}", file=sys.stderr, flush=True)
        elif error:
            traceback.print_exception(error)
        sys.stdout.flush()
    os._exit(error.exit_code if isinstance(error, RoostError) else int(error is not None))
