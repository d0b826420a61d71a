"""What the host needs in order to find, check and start one kind of engine."""

import asyncio
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from fit.snapshot import Capabilities
from placement.config.catalogue import EngineSettings, ModelSpec
from placement.protocol.failures import Cause, Failure
from serve_apps.engines.interface import EngineFailed, EngineOrder, PartOrder
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.process.guard import Guard
from serve_apps.engines.process.guarded import GuardedProcess
from serve_apps.engines.process.log import log_name


def launcher_command(module: str, *, site_packages: bool = False) -> list[str]:
    """Runs `module.main()` in a Python that reads no settings and imports as little as it can."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return [sys.executable, "-I" if site_packages else "-IS", "-c", code]


class HostContext:
    """Where one host's engines run: their folders, their guard and the cores that they share."""

    def __init__(self, run_dir: Path, log_dir: Path, cores: int) -> None:
        self.run_dir = run_dir.absolute()
        self.log_dir = log_dir
        self.cores = cores
        self.guard = Guard()
        self._groups: set[ProcessGroup] = set()
        self._numbers = itertools.count(1)

    def new_socket(self) -> Path:
        """A short path that no other instance of this host has had or will have."""
        path = self.run_dir / f"e{next(self._numbers)}.sock"
        path.unlink(missing_ok=True)
        return path

    def log_path(self, order: PartOrder) -> Path:
        return self.log_dir / log_name(order.placement.model, order.instance)

    async def spawn(self, command: Sequence[str], env: Mapping[str, str]) -> ProcessGroup:
        """Raises `EngineFailed`."""
        try:
            group = ProcessGroup(self.guard)
            self._groups.add(group)
            group.ended.add_done_callback(lambda _: self._groups.discard(group))
            await group.spawn(command, env, self.run_dir)
        except (OSError, ValueError) as error:
            raise EngineFailed(
                Failure(
                    cause=Cause.CRASHED,
                    message=f"No engine process could be started: {error}.",
                    advice="Check this machine's limits on memory, processes and open files.",
                )
            ) from error
        return group

    async def close(self) -> None:
        for group in self._groups:
            group.kill()
        if self._groups:
            await asyncio.wait([group.ended for group in self._groups])
        await asyncio.to_thread(self.guard.close)


class Adapter(ABC):
    """One kind of engine, as the user set it up. Making one does no work."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings

    @classmethod
    def configured(cls, name: str, engines: Mapping[str, EngineSettings]) -> Self:
        """From the `engines` section that Roost was started with, which `apply` cannot change."""
        return cls(engines.get(name, EngineSettings()))

    @abstractmethod
    def abilities(self) -> Capabilities | None:
        """None if it is not installed. May block. A named binary has passed its checksum."""

    @abstractmethod
    def check(self, spec: ModelSpec) -> None:
        """Raise `InputError`, beginning with the key, for settings that it refuses."""

    @abstractmethod
    async def start(self, order: EngineOrder, site: HostContext) -> GuardedProcess:
        """Return once the process exists. The order has passed `check`. Raises `EngineFailed`."""

    async def lend(self, order: PartOrder, site: HostContext) -> GuardedProcess:
        """Like `start`, for a later part of a split instance that reads no model files."""
        raise NotImplementedError(f"{order.placement.launch.engine} has no such parts")
