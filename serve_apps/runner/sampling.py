"""Samples taken off the event loop, so that a driver that hangs stops no deadline."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from placement.probes import Prober, Sample

PATIENCE_S = 5.0


class Sampler:
    """Has a thread of its own, since downloads can fill a shared pool. One call at a time."""

    def __init__(self, prober: Prober) -> None:
        self.latest = prober.sample({})
        self._prober = prober
        self._thread = ThreadPoolExecutor(1, "sampler")
        self._overdue: asyncio.Future[Sample] | None = None

    async def sample(self, groups: Mapping[str, int]) -> Sample:
        """While the probes do not answer, all free memory is unknown."""
        if self._overdue is None or self._overdue.done():
            loop = asyncio.get_running_loop()
            pending = loop.run_in_executor(self._thread, self._prober.sample, groups)
            await asyncio.wait([pending], timeout=PATIENCE_S)
            if pending.done():
                self.latest = pending.result()
                return self.latest
            self._overdue = pending
        return replace(
            self.latest,
            ram=replace(self.latest.ram, free_bytes=None),
            gpus=tuple(replace(gpu, free_bytes=None) for gpu in self.latest.gpus),
            seen={},
            held={},
            gpu_error="the driver does not answer",
        )
