"""One vLLM at a time may start, sleep or wake on a GPU.

It measures itself by the whole device's free memory, so it would bill a neighbour's change to
itself, or fail an assertion over it.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager


class Turns:
    def __init__(self) -> None:
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def on(self, gpus: Iterable[str]) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            for gpu in sorted(gpus):  # In one order, so that two never wait for each other.
                await held.enter_async_context(self._locks[gpu])
            yield
