"""The engine's own process, which serves the subset of llama-server's HTTP API that Roost uses.

Requests run in order on one thread. A client that disconnects cancels its request within a batch.
"""

import asyncio
import itertools
import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from serve_apps.engines.llama_cpp_python.model import LoadedModel
from serve_apps.engines.llama_cpp_python.protocol import (
    BadRequest,
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    GenerationRequest,
    GenerationState,
    ReplyBuilder,
    TokenizeRequest,
    embeddings_reply,
)
from serve_apps.engines.llama_cpp_python.settings import Settings

T = TypeVar("T")


class Server:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.model = LoadedModel(settings)
        self._worker = ThreadPoolExecutor(1)
        self._numbers = itertools.count(1)

    async def listen(self) -> None:
        # The gateway bounds a request's size.
        app = web.Application(middlewares=[_errors], client_max_size=0)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/embeddings", self._embed)
        app.router.add_post("/v1/chat/completions/input_tokens", self._count_chat)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_get("/slots", self._slots)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.UnixSite(runner, self._settings.socket).start()

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        chat = await _decode(http, ChatRequest)
        return await self._answer(
            http, chat, await asyncio.to_thread(self.model.tokenize_chat, chat)
        )

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        request = await _decode(http, CompletionRequest)
        prompt = await asyncio.to_thread(self.model.tokenize, request.prompt)
        return await self._answer(http, request, prompt)

    async def _embed(self, http: web.Request) -> web.Response:
        request, job = await _decode(http, EmbeddingRequest), GenerationState(next(self._numbers))
        texts = [request.input] if isinstance(request.input, str) else request.input
        try:
            vectors = await self._submit(job, lambda: self.model.embed(texts))
        finally:
            job.abandoned.set()
        packed = request.encoding_format == "base64"
        return _json(embeddings_reply(self._settings.name, vectors, packed, job))

    async def _count_chat(self, http: web.Request) -> web.Response:
        tokens = await asyncio.to_thread(self.model.tokenize_chat, await _decode(http, ChatRequest))
        return _json({"input_tokens": len(tokens)})

    async def _tokenize(self, http: web.Request) -> web.Response:
        request = await _decode(http, TokenizeRequest)
        return _json({"tokens": await asyncio.to_thread(self.model.tokenize, request.content)})

    async def _slots(self, _: web.Request) -> web.Response:
        job = self.model.job
        slot = {
            "id_task": job.number,
            "is_processing": job.running,
            "n_prompt_tokens_cache": job.cached_tokens,
            "n_prompt_tokens_processed": job.read_tokens,
            "next_token": [{"n_decoded": job.written_tokens}],
        }
        return _json([slot])

    async def _answer(
        self, http: web.Request, request: GenerationRequest, prompt: list[int]
    ) -> web.StreamResponse:
        job, loop = GenerationState(next(self._numbers)), asyncio.get_running_loop()
        reply = ReplyBuilder(self._settings.name, chat=isinstance(request, ChatRequest))
        pieces: asyncio.Queue[str] = asyncio.Queue()
        kept: list[str] = []

        def emit(text: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, text)

        sink = emit if request.stream else kept.append
        done = self._submit(job, lambda: self.model.generate(prompt, request, sink))
        done.add_done_callback(lambda _: pieces.put_nowait(""))
        try:
            text = await pieces.get()
            if not text:
                done.result()  # Raise now, while an error can still set the HTTP status.
            if not request.stream:
                return _json(reply.whole("".join(kept), done.result(), len(prompt), job))
            stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await stream.prepare(http)
            while text:
                await stream.write(_event(reply.chunk(text)))
                text = await pieces.get()
            if error := done.exception():
                await stream.write(_event(_failure(error)))
                return stream
            await stream.write(_event(reply.chunk("", done.result())))
            if request.stream_options and request.stream_options.include_usage:
                await stream.write(_event(reply.usage(len(prompt), job)))
            await stream.write(b"data: [DONE]\n\n")
            return stream
        finally:
            job.abandoned.set()
            done.cancel()

    def _submit(self, job: GenerationState, work: Callable[[], T]) -> asyncio.Future[T]:
        def run() -> T:
            self.model.job, job.running = job, True
            try:
                return work()
            finally:
                job.running = False

        return asyncio.get_running_loop().run_in_executor(self._worker, run)


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except BadRequest as refusal:
        return _json({"error": refusal.error}, status=400)
    except (web.HTTPException, ConnectionError):
        raise
    except Exception as error:
        return _json(_failure(error), status=500)


async def _decode(http: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await http.read(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"The request is not valid: {error}.") from error


def _failure(error: BaseException) -> dict[str, Any]:
    message = f"llama-cpp-python failed: {error!r}"
    return {"error": {"message": message, "type": "server_error", "code": "engine_failed"}}


def _json(value: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


def _event(value: Any) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def main() -> None:
    """The entry point. The only argument is `Settings`, as JSON."""
    loop = asyncio.new_event_loop()
    loop.run_until_complete(Server(Settings(**json.loads(sys.argv[1]))).listen())
    print("llama-cpp-python: model loaded", file=sys.stderr, flush=True)
    loop.run_forever()
