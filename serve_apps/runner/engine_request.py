"""One request to a local engine: waits for admission, posts it and reads the reply."""

import asyncio
import errno
import time
from collections.abc import Callable
from functools import partial

import aiohttp

from serve_apps.calls import ApiError, Call, RetryableError, RouteMissed
from serve_apps.runner.continuation import Continuation
from serve_apps.runner.engine_handle import EngineHandle
from serve_apps.runner.engine_replies import EventStream, ResponsesFixup, engine_error

STREAM_HEADERS = {"Connection": "close"}
"""llama.cpp often drops a connection that is reused straight after a stream."""
PING = b":\n\n"
"""llama.cpp sends this every 30 s even while it is hung, so it does not count as progress."""
DIAGNOSIS_S = 0.25
"""After a connection breaks, how long to wait for the engine's exit, which gives the cause."""
SET_ASIDE_PING_S = 15.0
MOST_OVERFLOWS = 3


class EngineRequest:
    """A `Reply` from a local engine. If it is set aside and resumed, its reader sees a pause."""

    streamed = False
    content_type = ""

    def __init__(
        self,
        handle: EngineHandle,
        call: Call,
        body: bytes,
        context: int,
        *,
        continuation: Continuation | None,
        overflowed: Callable[[], None] | None,
        ended: Callable[["EngineRequest"], None],
    ) -> None:
        """`overflowed` is called if a full KV pool fails the request; None if it cannot resume."""
        self.handle = handle
        self.call = call
        self.body = body
        self.prefill_s = 0.0
        """From admission to the first bytes of its answer; 0 until then."""
        self.decoding = False
        self.prompt_tokens: int | None = None
        self.countable, self.counted = True, False
        self.in_engine = False
        """The engine is working on this request."""
        self.closed = False
        self._admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._continuation = continuation
        self._overflowed = overflowed
        self._ended = ended
        self._overflows = 0
        self._interrupted = False
        """The request was cancelled in the engine, and has not been sent again yet."""
        self._began = 0.0
        self._post_timeout: asyncio.Timeout | None = None
        self._response: aiohttp.ClientResponse | None = None
        self._events = EventStream(call.path)
        self._fixup = (
            ResponsesFixup(call.output_tokens, context) if call.path == "/v1/responses" else None
        )
        self._abort_error: ApiError | None = None

    def end_wait(self, refusal: Exception | None) -> None:
        """End the wait for admission: admit the request, or have `start` raise `refusal`."""
        if self._admitted.done():
            return
        if refusal is None:
            self._admitted.set_result(None)
        else:
            self._admitted.set_exception(refusal)

    def abort(self, cause: ApiError) -> None:
        """Fail the request now. A killed engine that is stuck in its driver keeps sockets open."""
        self._abort_error, self.in_engine = cause, False
        self.end_wait(None)
        if self._post_timeout:
            self._post_timeout.reschedule(0)
        elif self._response and not self._response.content.is_eof():
            self._response.content.set_exception(aiohttp.ClientConnectionError())

    def set_aside(self) -> bool:
        """Cancel the request in the engine until it is admitted again. False if it is ending."""
        if self.closed or self._abort_error or not self._admitted.done():
            return False
        if self._response and not (self._continuation and not self._continuation.ending):
            return False
        self._interrupt()
        return True

    async def start(self) -> None:
        """Return once the request is admitted and the engine has begun to reply."""
        while True:
            if not self._admitted.done():
                await self._await_admission()
            self._admitted.result()
            resumed, self._interrupted = self._interrupted, False
            if resumed and self._continuation and not self._abort_error:
                count = partial(self.handle.process.count_tokens, self.call.path)
                self.body = await self._continuation.body(count)
            if self._abort_error:
                raise self._abort_error
            try:
                if not self._interrupted:
                    await self._post()
            except ApiError as error:
                if not self._can_retry(error):
                    raise
            if not self._interrupted:
                return

    async def _await_admission(self) -> None:
        began = time.monotonic()
        try:
            while not self._admitted.done():
                await self._admitted
        finally:
            self.call.waits.queued_s += time.monotonic() - began

    async def ask_again(self, body: bytes) -> None:
        """Send another request under the same admission, once the last reply has been read."""
        self.body = body
        await self._restart()

    async def read(self) -> bytes:
        chunk = await self._read()
        if self._fixup is None:
            return chunk
        if self.streamed:
            return self._fixup.events(chunk)
        while more := await self._read():
            chunk += more
        return self._fixup.whole(chunk)

    async def _read(self) -> bytes:
        while True:
            if self._interrupted:
                await asyncio.wait([self._admitted], timeout=SET_ASIDE_PING_S)
                if not self._admitted.done():
                    return PING
                await self._restart()
            try:
                chunk = await self._read_reply()
            except ApiError as error:
                if not self._can_retry(error):
                    raise
            else:
                return self._continuation.relayed(chunk) if self._continuation else chunk

    async def _restart(self) -> None:
        """Send again. The client may have part of the answer, so a miss is now a failure."""
        try:
            await self.start()
        except RouteMissed as error:
            raise await self._failure() from error

    async def _post(self) -> None:
        self._began, self.in_engine = time.monotonic(), True
        path = self.call.path
        self._response, self._events = None, EventStream(path)
        headers = {"Content-Type": self.call.content_type}
        if self.call.request.get("stream"):
            headers |= STREAM_HEADERS
        try:
            try:
                applying = self.handle.process.applying(path, self.call.request)
                async with asyncio.timeout(None) as self._post_timeout, applying:
                    response = self._response = await self.handle.session.post(
                        path, data=self.body, headers=headers, allow_redirects=False
                    )
                    if response.status != 200:
                        self.in_engine = False
                        refusal = engine_error(path, response.status, await response.read())
                        raise await self._with_length(refusal)
            finally:
                self._post_timeout = None
        except aiohttp.ClientConnectorError as error:
            self.in_engine = False
            if error.errno == errno.ENOENT:  # A cleaner of /tmp took its socket.
                self.handle.process.kill()
            raise RouteMissed from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise await self._failure() from error
        self.content_type = response.headers.get("Content-Type", "application/octet-stream")
        self.streamed = self.content_type.startswith("text/event-")
        self.in_engine = self.streamed and self._abort_error is None
        if self._interrupted:
            self._disconnect()

    def _interrupt(self) -> None:
        self._interrupted = True
        self._admitted = asyncio.get_running_loop().create_future()
        if self._post_timeout and not self._post_timeout.expired():
            self._post_timeout.reschedule(0)
        self._disconnect()

    def _disconnect(self) -> None:
        response, self._response, self.in_engine = self._response, None, False
        if response:
            response.close()

    def _can_retry(self, error: ApiError) -> bool:
        """Whether to send the request again: `error` came from a set-aside or a full KV pool."""
        if self._interrupted or self._abort_error:
            return not self._abort_error
        pool_full = isinstance(error, RetryableError) and error.code == "engine_error"
        if not (pool_full and self._overflowed and self._overflows < MOST_OVERFLOWS):
            return False
        self._overflows += 1
        self._interrupt()
        self._overflowed()
        return True

    async def _read_reply(self) -> bytes:
        assert self._response is not None
        content, events = self._response.content, self._events
        while events.error is None:
            try:
                chunk = await content.readany()
            except aiohttp.ClientError as error:
                if events.finished:
                    return b""
                raise await self._failure() from error
            if self.handle.files.overwritten():
                raise await self._failure()
            if not chunk:
                self.in_engine = False
                if self.streamed and not events.finished:
                    raise await self._failure()
                return chunk
            if chunk != PING:
                self.handle.produced = True
                if not self.prefill_s:
                    self.prefill_s, self.decoding = time.monotonic() - self._began, True
            if not self.streamed or (chunk := events.feed(chunk)):
                return chunk
        self.in_engine = False
        raise await self._with_length(events.error)

    def close(self) -> None:
        if self._response is not None:
            self._response.release()
        if not self.closed:
            self.closed = True
            self._ended(self)

    async def _with_length(self, error: ApiError) -> ApiError:
        """Add the prompt's length to a context error, so the gateway can ask for enough context."""
        if error.code == "context_length_exceeded" and "n_prompt_tokens" not in error.details:
            tokens = await self.handle.process.count_tokens(self.call.path, self.body)
            error.details = {**error.details, "n_prompt_tokens": tokens}
        return error

    async def _failure(self) -> ApiError:
        self.in_engine = False
        if self._abort_error:
            return self._abort_error
        if self._interrupted:
            return RetryableError("engine_failed", f"{self.call.model}: the request was set aside")
        if self.handle.files.overwritten():
            return RetryableError(
                "engine_failed", f"{self.call.model}: its file was overwritten in use"
            )
        try:
            async with asyncio.timeout(DIAGNOSIS_S):
                failure = await self.handle.process.exited()
            message = f"{failure.message} {failure.advice}".strip()
        except TimeoutError:
            message = "its engine ended the answer early"
        return self._abort_error or RetryableError("engine_failed", f"{self.call.model}: {message}")
