"""Starts a node's engines, and looks after what they share."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path

from placement.config.catalogue import EngineSettings
from placement.errors import InputError, RoostError
from placement.probes.cgroup import Cgroup
from placement.probes.host import usable_cores
from placement.protocol.failures import Cause, Failure
from serve_apps.engines.adapter import HostContext
from serve_apps.engines.interface import EngineFailed, EngineOrder, EngineProcess, PartOrder
from serve_apps.engines.process.cores import CoreSharing
from serve_apps.engines.process.guarded import GuardedProcess
from serve_apps.engines.process.log import prune_logs
from serve_apps.engines.process.page_cache import read_ahead
from serve_apps.engines.registry import adapters, check_settings, verify_binary

ROOT = Path("/")


class EngineHost:
    """Used from one event loop. `run_dir` is a short, private folder for the sockets."""

    def __init__(
        self, settings: Mapping[str, EngineSettings], run_dir: Path, log_dir: Path
    ) -> None:
        log_dir.mkdir(parents=True, exist_ok=True)
        self._site = HostContext(run_dir, log_dir, usable_cores(ROOT, Cgroup(ROOT)))
        self._adapters = adapters(settings)
        self._sharing = CoreSharing(self._site.cores)

    async def start(self, order: PartOrder) -> EngineProcess:
        """Return once the process exists. Raises `EngineFailed`."""
        process = await self._start(order)
        if isinstance(order, EngineOrder):
            # The engine reads its tokenizer before it asks for any weights.
            read_ahead(order.files)
        process.group.ended.add_done_callback(lambda _: prune_logs(self._site.log_dir))
        return process

    def share_cores(self, busy: Sequence[EngineProcess]) -> None:
        """Share the cores among the engines that have requests in flight."""
        self._sharing.update([e for e in busy if isinstance(e, GuardedProcess) and e.threads])

    def revive_guard(self) -> None:
        self._site.guard.revive()

    async def close(self) -> None:
        """Return once every engine and the guard are gone."""
        self.share_cores(())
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
        return await adapter.lend(order, self._site)
