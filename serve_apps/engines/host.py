"""Starts a node's engines, and shares the CPU cores among those that are busy."""

import asyncio
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from placement.config.catalogue import EngineSettings
from placement.errors import InputError, RoostError
from placement.probes.host import Cgroup, usable_cores
from placement.protocol.failures import Cause
from serve_apps.engines.adapter import Adapter, HostContext
from serve_apps.engines.interface import EngineFailed, EngineOrder, EngineProcess, PartOrder
from serve_apps.engines.process.guarded import GuardedProcess
from serve_apps.engines.process.log import prune_logs
from serve_apps.engines.process.page_cache import read_ahead
from serve_apps.engines.registry import adapters, check_settings, verify_binary

_SLICE_S = 0.15
_FIRST_SLICE_S = 0.3
"""A newly busy engine's CPU slice: enough for a short prompt, without freezing other streams."""


class CoreSharing:
    """Runs busy CPU engines in rotation when together they have more threads than there are cores.

    llama.cpp's threads meet at hundreds of barriers for each token. When one thread has no core the
    others wait for it, so too many threads are many times slower than too few. An engine's thread
    count is fixed at its start, so the engines are paused and resumed with signals instead.
    """

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._queue: list[GuardedProcess] = []
        self._paused: set[GuardedProcess] = set()
        self._rotating: set[GuardedProcess] = set()
        self._timer: asyncio.TimerHandle | None = None

    def update(self, busy: Sequence[GuardedProcess]) -> None:
        if busy or self._queue:
            # A newcomer goes first: someone is waiting for its first token.
            newcomers = [process for process in busy if process not in self._queue]
            self._queue = newcomers + [process for process in self._queue if process in busy]
            if newcomers and self._timer:
                self._timer.cancel()
                self._timer = None
            self._apply(_FIRST_SLICE_S if newcomers else _SLICE_S)

    def _apply(self, slice_s: float) -> None:
        paused, threads = set(), 0
        for place, process in enumerate(self._queue):
            threads += process.threads
            if place and threads > self._cores:
                paused.add(process)
        rotating = set(self._queue) if paused else set()
        for process in rotating | self._rotating:
            process.shares_cores = process in rotating
        self._rotating = rotating
        for process in paused - self._paused:
            process.group.send_signal(signal.SIGSTOP)
        for process in self._paused - paused:
            process.group.send_signal(signal.SIGCONT)
        self._paused = paused
        if paused and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(slice_s, self._rotate)

    def _rotate(self) -> None:
        self._timer = None
        self._queue.sort(key=lambda process: process not in self._paused)
        self._apply(_SLICE_S)


class EngineHost:
    """Owns all engine processes of one node. Use it from one event loop.

    `run_dir` holds the unix sockets, so it must be private and have a short path.
    """

    def __init__(
        self, settings: Mapping[str, EngineSettings], run_dir: Path, log_dir: Path
    ) -> None:
        log_dir.mkdir(parents=True, exist_ok=True)
        root = Path("/")
        self._context = HostContext(run_dir, log_dir, usable_cores(root, Cgroup(root)))
        self._adapters = adapters(settings)
        self._sharing = CoreSharing(self._context.cores)

    async def start(self, order: PartOrder) -> EngineProcess:
        """Spawn an engine without waiting for it to load. Raises `EngineFailed`."""
        adapter = await self._checked_adapter(order)
        if isinstance(order, EngineOrder):
            process = await adapter.start(order, self._context)
            # Fill the page cache while the engine is still busy reading its tokenizer.
            read_ahead(order.files)
        else:
            process = await adapter.start_worker(order, self._context)
        process.group.ended.add_done_callback(lambda _: prune_logs(self._context.log_dir))
        return process

    def share_cores(self, busy: Sequence[EngineProcess]) -> None:
        """Share the cores among the engines that have requests in flight."""
        self._sharing.update([e for e in busy if isinstance(e, GuardedProcess) and e.threads])

    def revive_guard(self) -> None:
        self._context.guard.revive()

    async def close(self) -> None:
        """Kill every engine and the guard, and wait until they are gone."""
        self.share_cores(())
        await self._context.close()

    async def _checked_adapter(self, order: PartOrder) -> Adapter:
        engine = order.placement.launch.engine
        adapter = self._adapters[engine]
        try:
            check_settings(order.spec, engine)
        except InputError as error:
            raise EngineFailed.because(Cause.BAD_ARGUMENT, str(error)) from error
        if adapter.settings.sha256:
            try:
                await asyncio.to_thread(verify_binary, adapter.settings)
            except RoostError as error:
                advice = f"Restore the binary, or correct `engines.{engine}.sha256`."
                raise EngineFailed.because(Cause.BAD_FILE, str(error), advice) from error
        return adapter
