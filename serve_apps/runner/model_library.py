"""Reads and fetches the catalogue's models on this node, and reports them to the scheduler."""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

from fit.engines import preferred_engines
from fit.launch import Engine
from fit.plan import Placement
from placement.config.catalogue import Catalogue, ModelSpec
from placement.errors import ModelError, RoostError
from placement.models.records import ConfigReader, Inspection, ModelFiles
from placement.models.store.fetching import fetch
from placement.models.store.inspection import inspect
from placement.models.store.metadata import read_card
from placement.protocol.orders import Start
from placement.protocol.questions import ReadModels
from placement.scheduler.events import ModelInspected
from placement.scheduler.inspection import SURVEYED_MODELS
from placement.scheduler.model import revision_of
from serve_apps.engines.interface import EngineOrder, PartOrder, Wiring
from serve_apps.engines.registry import check_settings, config_reader, verify_binary
from serve_apps.runner.engine_handle import FileWatch
from serve_apps.runner.split_network import needs_files

FETCHES = 4
PREVIEW_READERS = 2
"""Previews read headers in the event loop's thread pool, and must leave threads for starts."""


class ModelLibrary:
    def __init__(
        self,
        node: str,
        catalogue: Catalogue,
        engines: Collection[Engine],
        send: Callable[[ModelInspected], None],
    ) -> None:
        self.catalogue = catalogue
        self.engines = engines
        self._node = node
        self._send = send
        self._reported: dict[str, ModelInspected] = {}
        self._reading: set[tuple[str, Engine | None]] = set()
        self._fetchers = ThreadPoolExecutor(FETCHES, "fetch")
        """Downloads have their own threads, so that they never delay an engine's start."""

    async def survey(self) -> None:
        """Read the models ahead of time, so that no first request waits for a header."""
        for name, spec in islice(self.catalogue.models.items(), SURVEYED_MODELS):
            reported = self._reported.get(name)
            if reported and reported.revision == revision_of(spec):
                self._send(reported)
            else:
                await self.inspect(name)

    async def resurvey(self, engines: Collection[Engine]) -> None:
        """Read the models again after the node's engines changed, as more may now be runnable."""
        self.engines = engines
        for name in list(self._reported):
            await self.inspect(name)

    async def inspect(self, name: str, fetch_for: Engine | None = None) -> None:
        spec = self.catalogue.models.get(name)
        if spec is None or (name, fetch_for) in self._reading:
            return
        self._reading.add((name, fetch_for))
        try:
            loop, threads = asyncio.get_running_loop(), self._fetchers if fetch_for else None
            found = await loop.run_in_executor(threads, self._read, name, spec, fetch_for)
            self._report(name, spec, found)
        finally:
            self._reading.remove((name, fetch_for))

    async def objection(self, order: Start) -> str | None:
        """Why a start order no longer matches this node's files, if so. Checked before evicting."""
        name = order.placement.model
        spec = self.catalogue.models.get(name)
        if spec is None or revision_of(spec) != order.revision:
            return "the catalogue changed"
        if not needs_files(self._node, order.placement):
            return None
        found = await asyncio.to_thread(self._read, name, spec, None)
        if isinstance(found, str):
            self._report(name, spec, found)
            return found
        # For a split, the order's fingerprint describes only the first node's copy.
        first = order.placement.parts[0].node == self._node
        changed = first and found.fingerprint != order.fingerprint
        if changed or order.placement.launch.engine not in found.on_disk:
            self._report(name, spec, found)
            return "its files changed"
        return None

    async def files(self, placement: Placement) -> ModelFiles:
        spec = self._spec(placement.model)
        return await asyncio.to_thread(fetch, spec, placement.launch.engine, self._read_config)

    async def order(
        self, instance: str, placement: Placement, wiring: Wiring | None
    ) -> tuple[PartOrder, FileWatch]:
        spec = self._spec(placement.model)
        if not needs_files(self._node, placement):
            part = PartOrder(instance=instance, spec=spec, placement=placement, wiring=wiring)
            return part, FileWatch(None)
        files = await self.files(placement)
        order = EngineOrder(
            instance=instance, spec=spec, placement=placement, wiring=wiring, files=files
        )
        watch = await asyncio.to_thread(FileWatch, order)
        try:
            if spec.sha256:  # Verify again, in case the file changed before it was watched.
                await self.files(placement)
        except BaseException:
            watch.close()
            raise
        return order, watch

    def _spec(self, name: str) -> ModelSpec:
        if (spec := self.catalogue.models.get(name)) is None:
            raise ModelError(f"{name} is no longer in the catalogue")
        return spec

    @property
    def _read_config(self) -> ConfigReader:
        return config_reader(self.catalogue.engines)

    def _report(self, name: str, spec: ModelSpec, result: Inspection | str) -> None:
        reported = ModelInspected(
            node=self._node, model=name, revision=revision_of(spec), result=result
        )
        self._reported[name] = reported
        self._send(reported)

    def _read(self, name: str, spec: ModelSpec, fetch_for: Engine | None) -> Inspection | str:
        try:
            if fetch_for:
                fetch(spec, fetch_for, self._read_config)
            inspection = inspect(spec, self._read_config)
        except RoostError as error:
            return f"{name}: {error}"
        except Exception as error:  # One model's files must not stop the node's orders.
            return f"{name}: its files cannot be read: {type(error).__name__}: {error}"
        unusable = dict(inspection.unusable)
        for engine in inspection.shapes:
            try:
                check_settings(spec, engine)
                if (settings := self.catalogue.engines.get(engine)) and settings.sha256:
                    verify_binary(settings)
            except RoostError as error:
                unusable[engine] = str(error)
        shapes = {e: shape for e, shape in inspection.shapes.items() if e not in unusable}
        wanted = preferred_engines(spec.rules.engine, gpu=False)
        if any(engine in shapes and engine in self.engines for engine in wanted):
            return replace(inspection, shapes=shapes, unusable=unusable, card=read_card(spec))
        missing = f"it is not installed on {self._node}; `roost doctor` says how to get it"
        reasons = (f"{engine}: {unusable.get(engine, missing).rstrip('.')}." for engine in wanted)
        return f"No engine can run {name}. {' '.join(reasons)}"


async def preview(
    node: str, engines: Collection[Engine], asked: ReadModels
) -> dict[str, Inspection | str]:
    """Read the models of a catalogue that is not yet applied, without telling the scheduler."""
    found: list[ModelInspected] = []
    library, names = ModelLibrary(node, asked.catalogue, engines, found.append), iter(asked.names)

    async def read() -> None:
        for name in names:
            await library.inspect(name)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(asked.within_s):
            await asyncio.gather(*(read() for _ in range(PREVIEW_READERS)))
    return {each.model: each.result for each in found}
