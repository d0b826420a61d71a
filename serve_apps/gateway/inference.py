"""The inference routes: read a request, and relay its answer as bytes."""

import time
from codecs import BOM_UTF8
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from placement.catalogue import Catalogue
from placement.scheduler.commands import Route
from serve_apps.calls import OUTPUT_LIMIT_KEYS, ApiError, Call
from serve_apps.gateway.bodies import decode_object
from serve_apps.gateway.dispatch import Answer, Dispatcher
from serve_apps.gateway.errors import error_event
from serve_apps.gateway.profiles import ProfileUse
from serve_apps.gateway.relay import relay

EVENTS = "text/event-stream"
JSON = "application/json"
INPUT_KEYS = {
    "/v1/chat/completions": "messages",
    "/v1/completions": "prompt",
    "/v1/responses": "input",
    "/v1/messages": "messages",
    "/v1/embeddings": "input",
    "/v1/rerank": "query",
}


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
        body = await request.read()
        asked = decode_object(body)
        use = ProfileUse.named(catalogue, asked.get("model")) if catalogue.profiles else None
        call = use.call(request.path, asked) if use else _call(request.path, body, asked, catalogue)
        may_evict = request.headers.get("x-roost-evict", "").lower() != "never"
        outcome = Outcome(call.model, call.path, arrived_at, call.request)
        policy = catalogue.policy
        try:
            answer = await self._dispatcher.answer(call, may_evict, policy.queue_timeout)
            outcome.cold, outcome.first_byte_s = answer.cold, time.monotonic() - arrived_at
            outcome.head = answer.head
            try:
                if answer.reply.streamed:
                    return await _stream(request, answer, outcome, policy.stall_timeout / 2)
                outcome.tail = answer.head
                response = _whole(answer, use)
                outcome.code = "ok"
                return response
            finally:
                self._dispatcher.finish(answer.route, answer.reply)
        except Exception as error:
            outcome.code = error.code if isinstance(error, ApiError) else "internal_error"
            raise
        finally:
            for observe in self.observers:
                observe(outcome)


def resolve(catalogue: Catalogue, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ApiError("invalid_request", "`model` must name a model.", {"param": "model"})
    if (model := catalogue.resolve(name)) is None:
        near = catalogue.near(name)
        if catalogue.resolve_profile(name):
            message = f"{name} is a profile. Name the model that it uses."
            raise ApiError("invalid_request", message, {"param": "model"})
        hint = f"Near matches: {', '.join(near)}." if near else "/v1/models lists the models."
        message = f"There is no model named {name[:200]!r}. {hint}"
        raise ApiError("model_not_found", message, {"param": "model", "near_matches": near})
    return model


def _call(path: str, body: bytes, request: dict[str, Any], catalogue: Catalogue) -> Call:
    """A request that lacks its input is refused here, where it costs no load and no eviction."""
    model = resolve(catalogue, request.get("model"))
    if request.get(key := INPUT_KEYS[path]) in (None, []):
        raise ApiError("invalid_request", f"{path} needs `{key}`.", {"param": key})
    call = Call(path, model, body.removeprefix(BOM_UTF8), request)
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


def _whole(answer: Answer, use: ProfileUse | None) -> web.Response:
    if use is None:
        return web.Response(body=answer.head, headers=_headers(answer, JSON))
    headers = _headers(answer, EVENTS if use.streamed else JSON)
    headers["x-roost-profile"] = f"{quote(use.name)}@{use.digest}"
    return web.Response(body=use.accept(answer.head), headers=headers)


async def _stream(
    request: web.Request, answer: Answer, outcome: Outcome, write_timeout_s: float
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_headers(answer, EVENTS))
    response.headers["Cache-Control"] = "no-cache"
    previous, sent = b"", answer.head

    async def read() -> bytes:
        nonlocal previous, sent
        outcome.tail, previous = previous + sent, sent
        outcome.events += sent.count(b"\n\n")
        if not (sent := await answer.reply.read()):
            outcome.code = "ok"
        return sent

    def last_words(error: ApiError) -> bytes:
        outcome.code = error.code
        return error_event(error, request.path)

    await relay(request, response, answer.head, read, last_words, write_timeout_s)
    return response
