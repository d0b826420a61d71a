"""A launcher that has already imported llama.cpp and waits for a model."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from fit.units import MiB
from serve_apps.engines.adapter import Site
from serve_apps.engines.group import ProcessGroup
from serve_apps.engines.inside.obeying import SPARE_HEAP_BYTES
from serve_apps.engines.interface import EngineFailed

SPARE_BYTES = 16 * MiB + SPARE_HEAP_BYTES
_QUIET_S = 0.05
"""A loaded engine's first request is about to arrive, so a pause is not yet idleness."""


class Spare:
    """Starts one only while no engine is loading or answering. One that dies is not replaced
    until the next is taken, so a broken installation causes no loop."""

    def __init__(self, launch: Callable[[Site], Awaitable[ProcessGroup]]) -> None:
        self._launch = launch
        self._site: Site | None = None
        self._held_off = False
        self._timer: asyncio.TimerHandle | None = None
        self._starting: asyncio.Task[None] | None = None
        self._group: ProcessGroup | None = None

    def keep(self, site: Site | None) -> None:
        """Keep one at `site`; with None, end the one that there is."""
        self._site = site
        if site is None and (group := self.take()):
            group.kill()
        self._review()

    def hold_off(self, held_off: bool) -> None:
        self._held_off = held_off
        self._review()

    def take(self) -> ProcessGroup | None:
        if self._starting:
            self._starting.cancel()
        group, self._group, self._starting = self._group, None, None
        return group if group and not group.ended.done() else None

    def _review(self) -> None:
        due = self._site is not None and not self._held_off and self._starting is None
        if due and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_QUIET_S, self._begin)
        elif self._timer and not due:
            self._timer.cancel()
            self._timer = None

    def _begin(self) -> None:
        assert self._site
        self._timer = None
        self._starting = asyncio.create_task(self._start(self._site))

    async def _start(self, site: Site) -> None:
        with contextlib.suppress(EngineFailed):
            self._group = await self._launch(site)
