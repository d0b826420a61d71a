"""Finds frozen, dead and orphaned Ray processes through the OS, since calling them could hang."""

import os
import signal
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import psutil

FROZEN_CHECKS = 10
"""In checks and not seconds, so that a suspension of this process too does not count."""
CHECKS_PER_SCAN = 3
GONE = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def state_of(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        if process.is_running():
            return process.status()
    return psutil.STATUS_DEAD


class FrozenProcessKiller:
    """Kills a process that stays suspended. One that is only short of CPU is not affected."""

    def __init__(self) -> None:
        self._checks: Counter[psutil.Process] = Counter()

    def check(self, processes: Iterable[psutil.Process]) -> list[str]:
        """Call about once a second. Returns the names of those that it killed."""
        stopped = (p for p in processes if state_of(p) == psutil.STATUS_STOPPED)
        self._checks = Counter({process: self._checks[process] + 1 for process in stopped})
        killed = []
        for process, checks in self._checks.items():
            with suppress(psutil.NoSuchProcess):
                if checks >= FROZEN_CHECKS:
                    killed.append(process.name())
                    process.kill()
        return killed


class RayProcesses:
    """The descendants of this process, which has just started the embedded Ray."""

    def __init__(self, mark: str) -> None:
        """`mark` appears in the command line of this Ray's workers while they are starting."""
        self._mark = mark
        self._root = psutil.Process()
        named = {child.name(): child for child in self._root.children()}
        self._vital = {name: named[name] for name in ("gcs_server", "raylet")}
        self._frozen = FrozenProcessKiller()
        self._checks = 0
        self._known: set[psutil.Process] = set()
        self._watched: list[psutil.Process] = []
        self._scan()

    def lost(self) -> str | None:
        """The name of a process that has died and that Ray cannot replace, if there is one."""
        return next((name for name, p in self._vital.items() if state_of(p) in GONE), None)

    def check(self) -> list[str]:
        """Kills frozen and orphaned processes. Returns the names of the frozen ones."""
        self._checks += 1
        if self._checks % CHECKS_PER_SCAN == 0 and not self.lost():
            _kill(self._scan())
        return self._frozen.check(self._watched)

    def kill(self) -> None:
        everything = self._known | {*self._root.children()}
        for process in list(everything):
            with suppress(psutil.NoSuchProcess):
                everything.update(process.children(recursive=True))
        # A raylet that has died leaves the workers that it was starting with no known parent.
        for process in psutil.process_iter(["cmdline"]):
            if any(self._mark in word for word in process.info["cmdline"] or ()):
                everything.add(process)
        # The GCS goes first, or it would report the raylet's death to the user as a fault.
        _kill([self._vital["gcs_server"], *everything])
        psutil.wait_procs(self._vital.values(), timeout=1)

    def _scan(self) -> set[psutil.Process]:
        """Returns the orphans. Engines are not checked for freezing: the runner does that."""
        before, self._known = self._known, set(self._root.children(recursive=True))
        parents, self._watched = (self._root.pid, self._vital["raylet"].pid), []
        for process in self._known:
            with suppress(psutil.NoSuchProcess):
                if process.ppid() in parents:
                    self._watched.append(process)
        return before - self._known


def _kill(processes: Iterable[psutil.Process]) -> None:
    """Kills each with its process group. A guard is spared: it kills its engines, then exits."""
    for process in processes:
        with suppress(psutil.Error, OSError):
            if process.cmdline()[-1:] == ["roost-guard"]:
                process.resume()
                continue
            if process.is_running() and os.getpgid(process.pid) == process.pid:
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
