"""The base class of engine adapters, and the per-node context in which they start processes."""

import asyncio
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from fit.snapshot import Capabilities
from placement.config.catalogue import EngineSettings, ModelSpec
from placement.protocol.failures import Cause
from serve_apps.engines.interface import EngineFailed, EngineOrder, PartOrder
from serve_apps.engines.process.group import ProcessGroup
from serve_apps.engines.process.guard import Guard
from serve_apps.engines.process.guarded import GuardedProcess
from serve_apps.engines.process.log import log_name


def launcher_command(module: str, *, site_packages: bool = False) -> list[str]:
    """A command that runs `module.main()` in an isolated Python, with few imports."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return [sys.executable, "-I" if site_packages else "-IS", "-c", code]


class HostContext:
    """What the engines of one node share: their folders, the guard and the core count."""

    def __init__(self, run_dir: Path, log_dir: Path, cores: int) -> None:
        self.run_dir = run_dir.absolute()
        self.log_dir = log_dir
        self.cores = cores
        self.guard = Guard()
        self._groups: set[ProcessGroup] = set()
        self._numbers = itertools.count(1)

    def new_socket(self) -> Path:
        """A socket path that is never reused, so a stale route cannot reach another model."""
        path = self.run_dir / f"e{next(self._numbers)}.sock"
        path.unlink(missing_ok=True)
        return path

    def log_path(self, order: PartOrder) -> Path:
        return self.log_dir / log_name(order.placement.model, order.instance)

    async def spawn(self, command: Sequence[str], env: Mapping[str, str]) -> ProcessGroup:
        """Start a command in a new guarded process group. Raises `EngineFailed`."""
        try:
            group = ProcessGroup(self.guard)
            self._groups.add(group)
            group.ended.add_done_callback(lambda _: self._groups.discard(group))
            await group.spawn(command, env, self.run_dir)
        except (OSError, ValueError) as error:
            message = f"No engine process could be started: {error}."
            advice = "Check this machine's limits on memory, processes and open files."
            raise EngineFailed.because(Cause.CRASHED, message, advice) from error
        return group

    async def close(self) -> None:
        for group in self._groups:
            group.kill()
        if self._groups:
            await asyncio.wait([group.ended for group in self._groups])
        await asyncio.to_thread(self.guard.close)


class Adapter(ABC):
    """Finds, checks and starts one kind of engine. The constructor does no I/O."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings

    @classmethod
    def configured(cls, name: str, engines: Mapping[str, EngineSettings]) -> Self:
        """Build the adapter from the `engines` section, which is fixed until Roost restarts."""
        return cls(engines.get(name, EngineSettings()))

    @abstractmethod
    def capabilities(self) -> Capabilities | None:
        """What the installed build can do, or None if the engine is not installed.

        May block. The caller has already verified the checksum of a configured `binary`.
        """

    def check(self, spec: ModelSpec) -> None:  # noqa: B027
        """Raise `InputError`, starting with the key's name, for a setting the engine refuses."""

    @abstractmethod
    async def start(self, order: EngineOrder, host: HostContext) -> GuardedProcess:
        """Spawn the engine without waiting for it to load. Raises `EngineFailed`."""

    async def start_worker(self, order: PartOrder, host: HostContext) -> GuardedProcess:
        """Spawn a worker that offers this node's devices to a model split across nodes."""
        raise NotImplementedError(f"{order.placement.launch.engine} has no such parts")
