"""The inference routes: read a request, and relay its answer as bytes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from placement.catalogue import Catalogue
from placement.scheduler.commands import Route
from serve_apps.calls import OUTPUT_LIMIT_KEYS, ApiError, Call
from serve_apps.gateway.dispatch import Answer, Dispatcher
from serve_apps.gateway.errors import error_event

EVENT_ENDS = (b"\n\n", b"\r\n\r\n")


@dataclass(slots=True)
class Outcome:
    """How one request for a known model went, for metrics and traces."""

    model: str
    path: str
    arrived_at: float
    """On the monotonic clock."""
    request: dict[str, Any]
    code: str = "client_left"
    """`ok`, or the error's code."""
    cold: bool = False
    first_byte_s: float | None = None
    events: int = 0
    head: bytes = b""
    tail: bytes = b""
    """The reply's first and last bytes hold its token counts. They are never to be stored."""


class Inference:
    def __init__(self, catalogue: Callable[[], Catalogue], dispatcher: Dispatcher) -> None:
        self.observers: list[Callable[[Outcome], None]] = []
        self._catalogue = catalogue
        self._dispatcher = dispatcher

    async def handle(self, request: web.Request) -> web.StreamResponse:
        arrived_at, catalogue = time.monotonic(), self._catalogue()
        call = _call(request.path, await request.read(), catalogue)
        may_evict = request.headers.get("x-roost-evict", "").lower() != "never"
        outcome = Outcome(call.model, call.path, arrived_at, call.request)
        policy = catalogue.policy
        try:
            answer = await self._dispatcher.answer(call, may_evict, policy.queue_timeout)
            outcome.cold, outcome.first_byte_s = answer.cold, time.monotonic() - arrived_at
            outcome.head = answer.head
            try:
                if answer.reply.streamed:
                    return await _relay(request, answer, outcome, policy.stall_timeout / 2)
                outcome.code, outcome.tail = "ok", answer.head
                return web.Response(body=answer.head, headers=_headers(answer, "application/json"))
            finally:
                self._dispatcher.finish(answer.route, answer.reply)
        except ApiError as error:
            outcome.code = error.code
            raise
        finally:
            for observe in self.observers:
                observe(outcome)


def decode_object(body: bytes) -> dict[str, Any]:
    try:
        decoded = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError("invalid_request", f"The body is not JSON: {error}") from None
    except RecursionError:
        raise ApiError("invalid_request", "The body is nested too deeply.") from None
    if not isinstance(decoded, dict):
        raise ApiError("invalid_request", "The body must be a JSON object.")
    return decoded


def resolve(catalogue: Catalogue, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ApiError("invalid_request", "`model` must name a model.", {"param": "model"})
    if (model := catalogue.resolve(name)) is None:
        near = catalogue.near(name)
        hint = f"Near matches: {', '.join(near)}." if near else "/v1/models lists the models."
        message = f"There is no model named {name[:200]!r}. {hint}"
        raise ApiError("model_not_found", message, {"param": "model", "near_matches": near})
    return model


def _call(path: str, body: bytes, catalogue: Catalogue) -> Call:
    request = decode_object(body)
    call = Call(path, resolve(catalogue, request.get("model")), body, request)
    if (limit := catalogue.models[call.model].max_tokens) and call.output_tokens is None:
        request[OUTPUT_LIMIT_KEYS[path][0]] = limit
        call.body = msgspec.json.encode(request)
    return call


def placement_header(route: Route) -> str:
    placement = route.placement
    devices = (f"{p.node}/{gpu}" for p in placement.parts for gpu in p.gpus or ("cpu",))
    fields = {
        "model": placement.model,
        "instance": route.instance,
        "node": route.node,
        "engine": placement.launch.engine,
        "devices": ",".join(devices),
        "context": placement.launch.context,
        "offloaded": str(placement.offloaded).lower(),
    }
    return "; ".join(f"{key}={quote(str(value), safe='/,:')}" for key, value in fields.items())


def _headers(answer: Answer, content_type: str) -> dict[str, str]:
    return {"Content-Type": content_type, "x-roost-placement": placement_header(answer.route)}


async def _relay(
    request: web.Request, answer: Answer, outcome: Outcome, write_timeout_s: float
) -> web.StreamResponse:
    """Pass on whole events only, so that an error event can always follow cleanly."""
    response = web.StreamResponse(headers=_headers(answer, "text/event-stream"))
    response.headers["Cache-Control"] = "no-cache"
    chunk, held, previous = answer.head, b"", b""
    try:
        await response.prepare(request)
        try:
            while chunk:
                chunk, held = held + chunk, b""
                if not chunk.endswith(EVENT_ENDS):
                    cut = max(
                        chunk.rfind(end) + len(end) if end in chunk else 0 for end in EVENT_ENDS
                    )
                    chunk, held = chunk[:cut], chunk[cut:]
                async with asyncio.timeout(write_timeout_s):
                    await response.write(chunk)
                outcome.tail, previous = previous + chunk, chunk
                outcome.events += chunk.count(b"\n\n")
                chunk = await answer.reply.read()
            outcome.code = "ok"
        except ApiError as error:
            outcome.code, held = error.code, error_event(error, request.path)
        async with asyncio.timeout(write_timeout_s):
            await response.write_eof(held)
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return response
