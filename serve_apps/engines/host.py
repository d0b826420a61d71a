"""Starts a node's engines, and looks after what they share."""

import asyncio
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from fit.launch import Engine
from placement.catalogue import EngineSettings
from placement.errors import InputError, RoostError
from placement.failures import Cause, Failure
from placement.probes.cgroup import Cgroup
from placement.probes.host import usable_cores
from placement.store.records import ModelFiles
from serve_apps.engines.adapter import Site
from serve_apps.engines.cores import divide
from serve_apps.engines.interface import EngineFailed, EngineOrder, EngineProcess
from serve_apps.engines.llama_server.adapter import LlamaServerAdapter
from serve_apps.engines.llama_server.spare import SPARE_BYTES
from serve_apps.engines.log import prune_logs
from serve_apps.engines.prefetch import read_ahead
from serve_apps.engines.process import GuardedProcess
from serve_apps.engines.registry import adapters, check_settings, verify_binary

ROOT = Path("/")


class EngineHost:
    """Used from one event loop. `run_dir` is a short, private folder for the sockets."""

    def __init__(
        self, settings: Mapping[Engine, EngineSettings], run_dir: Path, log_dir: Path
    ) -> None:
        log_dir.mkdir(parents=True, exist_ok=True)
        self._site = Site(run_dir, log_dir, usable_cores(ROOT, Cgroup(ROOT)))
        self._adapters = adapters(settings)
        llama = self._adapters[Engine.LLAMA_CPP]
        assert isinstance(llama, LlamaServerAdapter)
        self._spare = llama.spare
        self.spare_bytes = SPARE_BYTES if llama.embedded else 0
        """The most RAM that the spare launcher holds; 0 if there can be none."""
        self._loading = 0
        self._busy: Sequence[EngineProcess] = ()
        self._reading: set[Path] = set()

    async def start(self, order: EngineOrder) -> EngineProcess:
        """Return once the process exists. Raises `EngineFailed`."""
        self._count_loading(+1)
        try:
            process = await self._start(order)
        except BaseException:
            self._count_loading(-1)
            raise
        process.settled.add_done_callback(lambda _: self._count_loading(-1))
        process.group.ended.add_done_callback(lambda _: prune_logs(self._site.log_dir))
        return process

    def keep_spare(self, wanted: bool) -> None:
        """Keep a launcher waiting for the next start, or end it at once."""
        self._spare.keep(self._site if wanted and self.spare_bytes else None)

    def share_cores(self, busy: Sequence[EngineProcess]) -> None:
        """Divide the cores among the engines that have requests in flight. A load takes one."""
        self._busy = tuple(busy)
        self._spare.hold_off(bool(busy or self._loading))
        computing = [each for each in busy if isinstance(each, GuardedProcess) and each.max_threads]
        shares = divide(self._site.cores - self._loading, [each.max_threads for each in computing])
        for process, share in zip(computing, shares, strict=True):
            process.use_threads(share)

    def prefetch(self, files: ModelFiles) -> None:
        """Begin reading a model into the page cache, and return at once."""
        if files.path in self._reading:
            return
        self._reading.add(files.path)

        def read() -> None:
            read_ahead([path for path in (*files.weights, files.projector, files.draft) if path])
            self._reading.discard(files.path)

        threading.Thread(target=read, name="prefetch", daemon=True).start()

    async def close(self) -> None:
        """Return once every engine, the spare and the guard are gone."""
        self.keep_spare(False)
        await self._site.close()

    async def _start(self, order: EngineOrder) -> GuardedProcess:
        engine = order.placement.launch.engine
        adapter = self._adapters[engine]
        try:
            check_settings(order.spec, engine)
        except InputError as error:
            raise EngineFailed(Failure(cause=Cause.BAD_ARGUMENT, message=str(error))) from error
        if adapter.settings.sha256:
            try:
                await asyncio.to_thread(verify_binary, adapter.settings)
            except RoostError as error:
                advice = f"Restore the binary, or correct `engines.{engine}.sha256`."
                raise EngineFailed(
                    Failure(cause=Cause.BAD_FILE, message=str(error), advice=advice)
                ) from error
        return await adapter.start(order, self._site)

    def _count_loading(self, change: int) -> None:
        self._loading += change
        self.share_cores(self._busy)
