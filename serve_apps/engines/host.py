"""Starts a node's engines, and looks after what they share."""

import asyncio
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
from serve_apps.engines.cores import Shares, Turns
from serve_apps.engines.interface import EngineFailed, EngineOrder, EngineProcess, PartOrder
from serve_apps.engines.llama_server.adapter import LlamaServerAdapter
from serve_apps.engines.llama_server.spare import SPARE_BYTES
from serve_apps.engines.log import prune_logs
from serve_apps.engines.page_cache import PageCache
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
        self._llama, self._spare = llama, llama.spare
        self.spare_bytes = SPARE_BYTES if llama.embedded else 0
        """The most RAM that the spare launcher holds; 0 if there can be none."""
        self._shares = Shares(self._site.cores)
        self._turns = Turns(self._site.cores)
        self._loading = 0
        self._busy: Sequence[EngineProcess] = ()
        self._page_cache = PageCache()

    async def start(self, order: PartOrder) -> EngineProcess:
        """Return once the process exists. Raises `EngineFailed`."""
        self._count_loading(+1)
        try:
            process = await self._start(order)
        except BaseException:
            self._count_loading(-1)
            raise
        if isinstance(order, EngineOrder):
            # The engine reads its tokenizer before it asks for any weights.
            self.prefetch(order.files)
        process.settled.add_done_callback(lambda _: self._settle(process))
        process.group.ended.add_done_callback(lambda _: prune_logs(self._site.log_dir))
        return process

    def keep_spare(self, wanted: bool) -> None:
        """Keep a launcher waiting for the next start, or end it at once."""
        self._spare.keep(self._site if wanted and self.spare_bytes else None)

    def share_cores(self, busy: Sequence[EngineProcess]) -> None:
        """Divide the cores among the engines that have requests in flight. A load takes one."""
        self._busy = tuple(busy)
        quiet = not busy and not self._loading
        self._spare.hold_off(not quiet)
        self._page_cache.set_quiet(quiet)
        computing = [each for each in busy if isinstance(each, GuardedProcess) and each.max_threads]
        self._shares.update([each for each in computing if not each.fixed_threads], self._loading)
        self._turns.update([each for each in computing if each.fixed_threads])

    def prefetch(self, files: ModelFiles) -> None:
        """Begin reading a model into the page cache, and return at once."""
        self._page_cache.read_ahead(_paths(files))

    async def close(self) -> None:
        """Return once every engine, the spare and the guard are gone."""
        self.keep_spare(False)
        self.share_cores(())
        self._page_cache.close()
        await self._site.close()

    async def _start(self, order: PartOrder) -> GuardedProcess:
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
        if isinstance(order, EngineOrder):
            return await adapter.start(order, self._site)
        return await self._llama.lend(order, self._site)

    def _settle(self, process: GuardedProcess) -> None:
        self._count_loading(-1)
        order = process.order
        launch = order.placement.launch
        maps_weights = launch.engine is not Engine.VLLM and not (launch.gpu_layers or launch.repack)
        if maps_weights and isinstance(order, EngineOrder) and not process.group.ended.done():
            self._page_cache.gather(_paths(order.files))

    def _count_loading(self, change: int) -> None:
        self._loading += change
        self.share_cores(self._busy)


def _paths(files: ModelFiles) -> list[Path]:
    return [path for path in (*files.weights, files.projector, files.draft) if path]
