"""One request's passage through the runner's admission to an engine, and back."""

import asyncio
import time
from collections.abc import Callable

import aiohttp

from serve_apps.calls import ApiError, Broken, Call, Missed
from serve_apps.engines import EngineProcess
from serve_apps.runner.refusals import engine_error

HEADERS = {"Content-Type": "application/json"}
KEEP_ALIVE_S = 2.0
"""Under the 5 s after which the engines close an idle connection."""


class Served:
    """A running engine, and the connections to it."""

    def __init__(self, process: EngineProcess) -> None:
        self.process = process
        self.chunks = 0
        self.last_progress: tuple[int, float | None] = (0, None)
        self.polling = False
        self.session = aiohttp.ClientSession(
            "http://localhost",
            connector=aiohttp.UnixConnector(
                str(process.socket), limit=0, keepalive_timeout=KEEP_ALIVE_S
            ),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        )


class Exchange:
    streamed = False

    def __init__(
        self, served: Served, call: Call, body: bytes, ended: Callable[[float], None]
    ) -> None:
        self.served = served
        self.call = call
        self.body = body
        self.admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.cause: ApiError | None = None
        """Why the runner ended it, which says more than the broken connection does."""
        self._ended: Callable[[float], None] | None = ended
        self._response: aiohttp.ClientResponse | None = None
        self._prefill_s = 0.0

    def decide(self, refusal: Exception | None) -> None:
        if self.admitted.done():
            return
        if refusal is None:
            self.admitted.set_result(None)
        else:
            self.admitted.set_exception(refusal)

    async def start(self) -> None:
        await self.admitted
        began = time.monotonic()
        try:
            self._response = await self.served.session.post(
                self.call.path, data=self.body, headers=HEADERS, allow_redirects=False
            )
            if self._response.status != 200:
                raise await self._refusal(self._response)
        except aiohttp.ClientConnectorError as error:
            raise Missed from error
        except aiohttp.ClientError as error:
            raise self._failure() from error
        self.streamed = self._response.headers.get("Content-Type", "").startswith("text/event-")
        self._prefill_s = time.monotonic() - began

    async def read(self) -> bytes:
        assert self._response is not None
        try:
            chunk = await self._response.content.readany()
        except aiohttp.ClientError as error:
            raise self._failure() from error
        self.served.chunks += 1
        return chunk

    def close(self) -> None:
        if self._response is not None:
            self._response.release()
        if ended := self._ended:
            self._ended = None
            ended(self._prefill_s)

    async def _refusal(self, response: aiohttp.ClientResponse) -> ApiError:
        """A prompt that is too long comes with its length, which sizes a larger instance."""
        error = engine_error(response.status, await response.read())
        if error.code == "context_length_exceeded" and "n_prompt_tokens" not in error.details:
            tokens = await self.served.process.count_tokens(self.call.path, self.body)
            error.details = {**error.details, "n_prompt_tokens": tokens}
        return error

    def _failure(self) -> ApiError:
        return self.cause or Broken(
            "engine_failed", f"{self.call.model}: its engine ended abruptly"
        )
