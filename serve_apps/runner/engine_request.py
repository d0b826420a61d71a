"""One request's passage through the runner's admission to an engine, and back."""

import asyncio
import errno
import time
from collections.abc import Callable
from functools import partial

import aiohttp

from serve_apps.calls import ApiError, Broken, Call, Missed
from serve_apps.runner.continuation import Continuation
from serve_apps.runner.engine_handle import EngineHandle
from serve_apps.runner.engine_replies import EventStream, ResponsesFixup, engine_error

STREAM_HEADERS = {"Connection": "close"}
"""llama.cpp often drops a connection that is reused straight after a stream."""
PING = b":\n\n"
"""llama.cpp sends this every 30 s, even while its core hangs."""
DIAGNOSIS_S = 0.25
"""How long a broken connection waits for its engine's exit, which has the cause."""
SET_ASIDE_PING_S = 15.0
MOST_OVERFLOWS = 3


class EngineRequest:
    """A resumable one may be set aside and admitted again. Its reader sees only a pause."""

    streamed = False
    content_type = ""

    def __init__(
        self,
        served: EngineHandle,
        call: Call,
        body: bytes,
        context: int,
        *,
        continuation: Continuation | None,
        overflowed: Callable[[], None] | None,
        ended: Callable[["EngineRequest"], None],
    ) -> None:
        """`overflowed` is for a resumable one, and is called if a full pool has failed it."""
        self.served = served
        self.call = call
        self.body = body
        self.prefill_s = 0.0
        """From admission to the first bytes of its answer; 0 until then."""
        self.decoding = False
        self.prompt_tokens: int | None = None
        self.countable, self.counted = True, False
        self.at_work = False
        """The engine has it, and has not finished it."""
        self.closed = False
        self._admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._continuation = continuation
        self._overflowed = overflowed
        self._ended = ended
        self._overflows = 0
        self._interrupted = False
        """The engine's request was given up, and another has yet to be made."""
        self._began = 0.0
        self._asking: asyncio.Timeout | None = None
        self._response: aiohttp.ClientResponse | None = None
        self._events = EventStream(call.path)
        self._mending = (
            ResponsesFixup(call.output_tokens, context) if call.path == "/v1/responses" else None
        )
        self._cause: ApiError | None = None

    def decide(self, refusal: Exception | None) -> None:
        if self._admitted.done():
            return
        if refusal is None:
            self._admitted.set_result(None)
        else:
            self._admitted.set_exception(refusal)

    def abort(self, cause: ApiError) -> None:
        """End it at once: an engine that is stuck in its driver keeps its sockets when killed."""
        self._cause, self.at_work = cause, False
        self.decide(None)
        if self._asking:
            self._asking.reschedule(0)
        elif self._response and not self._response.content.is_eof():
            self._response.content.set_exception(aiohttp.ClientConnectionError())

    def set_aside(self) -> bool:
        """Cancel it in the engine until it is admitted again. False if it is ending anyway."""
        if self.closed or self._cause or not self._admitted.done():
            return False
        if self._response and not (self._continuation and not self._continuation.ending):
            return False
        self._interrupt()
        return True

    async def start(self) -> None:
        """Return once it is admitted and the engine has begun to reply."""
        while True:
            if not self._admitted.done():
                await self._await_admission()
            self._admitted.result()
            resumed, self._interrupted = self._interrupted, False
            if resumed and self._continuation and not self._cause:
                count = partial(self.served.process.count_tokens, self.call.path)
                self.body = await self._continuation.body(count)
            if self._cause:
                raise self._cause
            try:
                if not self._interrupted:
                    await self._post()
            except ApiError as error:
                if not self._survives(error):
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
        """Make a further request in the same place, once the last reply has been read."""
        self.body = body
        await self._restart()

    async def read(self) -> bytes:
        chunk = await self._read()
        if self._mending is None:
            return chunk
        if self.streamed:
            return self._mending.events(chunk)
        while more := await self._read():
            chunk += more
        return self._mending.whole(chunk)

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
                if not self._survives(error):
                    raise
            else:
                return self._continuation.relayed(chunk) if self._continuation else chunk

    async def _restart(self) -> None:
        """Some of the answer may have been sent, so it can no longer go elsewhere."""
        try:
            await self.start()
        except Missed as error:
            raise await self._failure() from error

    async def _post(self) -> None:
        self._began, self.at_work = time.monotonic(), True
        self._response, self._events = None, EventStream(self.call.path)
        headers = {"Content-Type": self.call.content_type}
        if self.call.request.get("stream"):
            headers |= STREAM_HEADERS
        try:
            try:
                applying = self.served.process.applying(self.call.path, self.call.request)
                async with asyncio.timeout(None) as self._asking, applying:
                    response = self._response = await self.served.session.post(
                        self.call.path, data=self.body, headers=headers, allow_redirects=False
                    )
                    if response.status != 200:
                        raise await self._refusal(response)
            finally:
                self._asking = None
        except aiohttp.ClientConnectorError as error:
            self.at_work = False
            if error.errno == errno.ENOENT:  # A cleaner of /tmp took its socket.
                self.served.process.kill()
            raise Missed from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise await self._failure() from error
        self.content_type = response.headers.get("Content-Type", "application/octet-stream")
        self.streamed = self.content_type.startswith("text/event-")
        self.at_work = self.streamed and self._cause is None
        if self._interrupted:
            self._hang_up()

    def _interrupt(self) -> None:
        self._interrupted = True
        self._admitted = asyncio.get_running_loop().create_future()
        if self._asking and not self._asking.expired():
            self._asking.reschedule(0)
        self._hang_up()

    def _hang_up(self) -> None:
        response, self._response, self.at_work = self._response, None, False
        if response:
            response.close()

    def _survives(self, error: ApiError) -> bool:
        """Whether it goes on after this, which came of its being set aside or of a full pool."""
        if self._interrupted or self._cause:
            return not self._cause
        pool_full = isinstance(error, Broken) and error.code == "engine_error"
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
            if self.served.files.overwritten():
                raise await self._failure()
            if not chunk:
                self.at_work = False
                if self.streamed and not events.finished:
                    raise await self._failure()
                return chunk
            if chunk != PING:
                self.served.produced = True
                if not self.prefill_s:
                    self.prefill_s, self.decoding = time.monotonic() - self._began, True
            if not self.streamed or (chunk := events.feed(chunk)):
                return chunk
        self.at_work = False
        raise await self._with_length(events.error)

    def close(self) -> None:
        if self._response is not None:
            self._response.release()
        if not self.closed:
            self.closed = True
            self._ended(self)

    async def _refusal(self, response: aiohttp.ClientResponse) -> ApiError:
        self.at_work = False
        error = engine_error(self.call.path, response.status, await response.read())
        return await self._with_length(error)

    async def _with_length(self, error: ApiError) -> ApiError:
        """A prompt that is too long comes with its length, which sizes a larger instance."""
        if error.code == "context_length_exceeded" and "n_prompt_tokens" not in error.details:
            tokens = await self.served.process.count_tokens(self.call.path, self.body)
            error.details = {**error.details, "n_prompt_tokens": tokens}
        return error

    async def _failure(self) -> ApiError:
        self.at_work = False
        if self._cause:
            return self._cause
        if self._interrupted:
            return Broken("engine_failed", f"{self.call.model}: the request was set aside")
        if self.served.files.overwritten():
            return Broken("engine_failed", f"{self.call.model}: its file was overwritten in use")
        try:
            async with asyncio.timeout(DIAGNOSIS_S):
                failure = await self.served.process.exited()
            message = f"{failure.message} {failure.advice}".strip()
        except TimeoutError:
            message = "its engine ended the answer early"
        return self._cause or Broken("engine_failed", f"{self.call.model}: {message}")
