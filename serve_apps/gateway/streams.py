"""Relays a stream to a client or another node, and pings a client while it waits."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from aiohttp import web

from serve_apps.calls import ApiError
from serve_apps.gateway.errors import internal_error

PING_EVERY_S = 25.0
"""Proxies commonly give up on a reply that is silent for 30 or 60 s. The first ping commits the
reply to status 200, so it is sent as late as possible."""
PING = b":\n\n"
"""A comment, which every reader of server-sent events skips."""
HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
"""`X-Accel-Buffering` stops nginx from buffering events."""


@dataclass
class Stream:
    """A client's streamed response, which may begin with pings before the engine has answered."""

    request: web.BaseRequest
    content_type: str
    headers: Mapping[str, str]
    """The caller may add to these until the first byte is sent."""
    write_timeout_s: float
    begun: bool = False
    """The status has been sent, so an error can now only be the last event."""
    _pinging: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def keep_alive(self, ping: Callable[[], bytes]) -> None:
        """Send pings until the stream ends or `stop_pings` is called."""

        def start() -> None:
            self._pinging = asyncio.create_task(self._ping_forever(ping))

        self._pinging = asyncio.get_running_loop().call_later(PING_EVERY_S, start)

    def stop_pings(self) -> None:
        if self._pinging:
            self._pinging.cancel()

    async def send(
        self,
        head: bytes,
        read: Callable[[], Awaitable[bytes]],
        on_error: Callable[[ApiError], bytes],
    ) -> web.StreamResponse:
        """Send `head` and then all that `read` gives, as `relay` does."""

        async def read_on() -> bytes:
            chunk = b""
            try:
                return (chunk := await read())
            finally:
                if not chunk:  # No ping may follow the end.
                    self.stop_pings()

        response = self._response
        await relay(self.request, response, head, read_on, on_error, self.write_timeout_s)
        return response

    async def end(self, last: bytes) -> web.StreamResponse:
        """End a stream that has had only pings."""
        self.stop_pings()
        with suppress(ConnectionError):
            await self._response.write_eof(last)
        return self._response

    @cached_property
    def _response(self) -> web.StreamResponse:
        self.begun = True
        headers = {"Content-Type": self.content_type, **HEADERS, **self.headers}
        return web.StreamResponse(headers=headers)

    async def _ping_forever(self, ping: Callable[[], bytes]) -> None:
        with suppress(ConnectionError):
            await self._response.prepare(self.request)
            while True:
                await self._response.write(ping())
                await asyncio.sleep(PING_EVERY_S)


async def relay(
    request: web.BaseRequest,
    response: web.StreamResponse,
    head: bytes,
    read: Callable[[], Awaitable[bytes]],
    on_error: Callable[[ApiError], bytes],
    write_timeout_s: float,
) -> None:
    """Write `head`, which may be empty, and then each chunk from `read` until that is empty.

    A chunk is read only once the last is written, so a slow client slows its engine and fills no
    memory. If `read` raises, the stream ends with what `on_error` returns.
    """
    chunk, last = head, b""
    try:
        await response.prepare(request)
        while True:
            async with asyncio.timeout(write_timeout_s):
                await response.write(chunk)
            try:
                if not (chunk := await read()):
                    break
            except Exception as error:
                last = on_error(error if isinstance(error, ApiError) else internal_error(error))
                break
        async with asyncio.timeout(write_timeout_s):
            await response.write_eof(last)
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
