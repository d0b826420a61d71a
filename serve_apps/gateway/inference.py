"""The handler of the inference routes: checks a request, dispatches it and relays the answer."""

import time
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote

import msgspec
from aiohttp import web

from placement.config.catalogue import Catalogue
from placement.config.catalogue.schema import MEDIA_TASKS
from placement.scheduler.commands import Route
from serve_apps.apis import APIS, COUNT_TOKENS, MESSAGES, Json
from serve_apps.calls import ApiError, Call, Waits
from serve_apps.engines.request_checks import VARIANT
from serve_apps.gateway.access import REQUEST_INFO
from serve_apps.gateway.batches import answer_in_batches, is_batched
from serve_apps.gateway.dialects.anthropic import plain_blocks
from serve_apps.gateway.dialects.openai import plain_tools
from serve_apps.gateway.dialects.reply_edits import ReplyEdit, edits_for, rename_model
from serve_apps.gateway.dispatch import Dispatcher, EngineAnswer
from serve_apps.gateway.errors import error_event, internal_error, invalid
from serve_apps.gateway.profiles import ProfileUse
from serve_apps.gateway.requests.bodies import Bodies, decode_request
from serve_apps.gateway.requests.fields import add_defaults, check_fields, drop_nulls
from serve_apps.gateway.requests.lengths import refuse_too_long
from serve_apps.gateway.streams import PING, Stream


@dataclass(slots=True)
class RequestOutcome:
    """How one request for a known model went, for metrics and traces."""

    model: str
    path: str
    arrived_at: float
    """On the monotonic clock."""
    request: Json
    code: str = "client_left"
    """`ok`, or the error's code."""
    cold: bool = False
    first_byte_s: float | None = None
    events: int = 0
    head: bytes = b""
    tail: bytes = b""
    """The reply's first and last bytes hold its token counts. They are never to be stored."""
    key: str = ""
    """The name of the API key that the client sent."""
    waits: Waits = field(default_factory=Waits)
    first_token_at: float | None = None
    """When a stream brought its first event. Pings before that are not events."""


@dataclass(slots=True)
class CheckedRequest:
    """A request that is ready to dispatch, with the headers and edits for its reply."""

    call: Call
    headers: dict[str, str] = field(default_factory=dict)
    edits: list[ReplyEdit] = field(default_factory=list)
    profile: ProfileUse | None = None
    min_context: int = 0
    stream_type: str = "text/event-stream"
    route: Route | None = None
    """The instance that answered, once one has."""

    @property
    def streamed(self) -> bool:
        return self.profile.streamed if self.profile else self.call.request.get("stream") is True

    def ignore(self, names: list[str]) -> None:
        """Tell the client of fields that have no effect."""
        if names:
            earlier = filter(None, [self.headers.get("x-roost-ignored")])
            self.headers["x-roost-ignored"] = ", ".join(dict.fromkeys([*earlier, *names]))

    def edited(self, reply: bytes) -> bytes:
        for edit in self.edits:
            reply = edit(reply)
        return reply


class Inference:
    def __init__(self, catalogue: Callable[[], Catalogue], dispatcher: Dispatcher) -> None:
        self.observers: list[Callable[[RequestOutcome], None]] = []
        self._catalogue = catalogue
        self._dispatcher = dispatcher
        self.bodies = Bodies(catalogue)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        arrived_at = time.monotonic()
        async with self.bodies.read(request, request[REQUEST_INFO].key) as body:
            catalogue, asked = self._catalogue(), decode_request(request.path, body)
            with log_refused_model(request, catalogue, asked.get("model")):
                checked = check_request(request.path, body, asked, catalogue)
            return await self.run(request, checked, catalogue, arrived_at)

    async def run(
        self, request: web.Request, checked: CheckedRequest, catalogue: Catalogue, arrived_at: float
    ) -> web.StreamResponse:
        """Dispatch `checked` and answer `request`. Ollama's routes enter here after translation."""
        call, info = checked.call, request[REQUEST_INFO]
        outcome = RequestOutcome(call.model, call.path, arrived_at, call.request, key=info.key)
        info.recorded = True
        write_timeout_s = catalogue.policy.stall_timeout / 2
        stream = Stream(request, checked.stream_type, checked.headers, write_timeout_s)
        if checked.streamed:
            stream.keep_alive(lambda: checked.edited(PING))
        try:
            return await self._respond(checked, stream, outcome, catalogue)
        except Exception as error:
            outcome.code = error.code if isinstance(error, ApiError) else "internal_error"
            if not stream.begun:
                raise
            failure = error if isinstance(error, ApiError) else internal_error(error)
            return await stream.end(error_event(failure, request.path))
        finally:
            stream.stop_pings()
            for observe in self.observers:
                observe(outcome)

    async def _respond(
        self, checked: CheckedRequest, stream: Stream, outcome: RequestOutcome, catalogue: Catalogue
    ) -> web.StreamResponse:
        call, policy, dispatcher = checked.call, catalogue.policy, self._dispatcher
        evict = may_evict(stream.request)

        async def begin(call: Call) -> EngineAnswer:
            call.key, call.waits = outcome.key, outcome.waits
            answer = await dispatcher.answer(call, evict, policy.queue_timeout, checked.min_context)
            outcome.cold |= answer.cold
            outcome.first_byte_s, outcome.head = time.monotonic() - outcome.arrived_at, answer.head
            checked.route = answer.route
            checked.headers["x-roost-placement"] = placement_header(answer.route)
            return answer

        async def whole(call: Call) -> bytes:
            answer = await begin(call)
            dispatcher.finish(answer.route, answer.reply)
            return answer.head

        spec, content_type = catalogue.models[call.model], "application/json"
        await refuse_too_long(call, spec, dispatcher.context_of(call.model))
        if is_batched(call):
            outcome.head = await answer_in_batches(call, spec, whole)
        else:
            answer = await begin(call)
            if APIS[call.path].task in MEDIA_TASKS:
                content_type = answer.reply.content_type
            try:
                if answer.reply.streamed:
                    return await _relay(stream, checked, answer, outcome)
            finally:
                dispatcher.finish(answer.route, answer.reply)
        body = outcome.tail = outcome.head
        body = checked.edited(checked.profile.accept(body) if checked.profile else body)
        outcome.code = "ok"
        if stream.begun:
            return await stream.end(body)
        content_type = checked.stream_type if checked.profile and checked.streamed else content_type
        return web.Response(body=body, headers={"Content-Type": content_type, **checked.headers})


@contextmanager
def log_refused_model(request: web.Request, catalogue: Catalogue, name: object) -> Iterator[None]:
    """Put the model in a refusal's log line. An unknown name is client text, and is left out."""
    try:
        yield
    except ApiError:
        if isinstance(name, str):
            request[REQUEST_INFO].model = catalogue.resolve(name) or catalogue.resolve_profile(name)
        raise


def may_evict(request: web.BaseRequest) -> bool:
    return request.headers.get("x-roost-evict", "").lower() != "never"


def resolve(catalogue: Catalogue, name: object) -> str:
    if not isinstance(name, str) or not name:
        invalid("model", "`model` must name a model.")
    if (model := catalogue.resolve(name)) is None:
        near = catalogue.near(name)
        if catalogue.resolve_profile(name):
            invalid("model", f"{name} is a profile. Name the model that it uses.")
        hint = f"Near matches: {', '.join(near)}." if near else "/v1/models lists the models."
        message = f"There is no model named {name[:200]!r}. {hint}"
        raise ApiError("model_not_found", message, {"param": "model", "near_matches": near})
    return model


def check_request(path: str, body: bytes, request: Json, catalogue: Catalogue) -> CheckedRequest:
    """Validate and rewrite `request`, the decoded `body`. A refusal here costs no load."""
    api = APIS[path]
    changed = b"null" in body and drop_nulls(request)
    if use := ProfileUse.named(catalogue, request.get("model")):
        headers = {"x-roost-profile": f"{quote(use.name)}@{use.digest}"}
        return CheckedRequest(use.call(path, request), headers, profile=use)
    model = resolve(catalogue, request.get("model"))
    spec = catalogue.models[model]
    ignored = check_fields(api, request, spec)
    tools = plain_tools(api, request)
    if api is MESSAGES or api is COUNT_TOKENS:
        changed |= plain_blocks(request)
    if spec.system or spec.stop:
        changed |= add_defaults(api, request, spec)
    call = Call(api.path, model, body.removeprefix(BOM_UTF8), request)
    if spec.max_tokens and call.output_tokens is None:
        for key in api.output_limits:
            request.pop(key, None)
        request[api.output_limits[0]], changed = spec.max_tokens, True
    changed |= request.pop(VARIANT, None) is not None
    variant = catalogue.resolve_listed(request["model"]) if spec.variants else model
    checked = CheckedRequest(call, edits=edits_for(api, request))
    if variant and variant != model:
        request[VARIANT], changed = variant, True
        checked.edits.append(rename_model(model, variant))
    if changed or tools.changed:
        call.body = msgspec.json.encode(request)
    if tools.origins:
        checked.edits.append(tools.restore_names)
    checked.ignore(ignored + tools.left_out)
    return checked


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


async def _relay(
    stream: Stream, checked: CheckedRequest, answer: EngineAnswer, outcome: RequestOutcome
) -> web.StreamResponse:
    previous, sent = b"", answer.head

    async def read() -> bytes:
        """The next bytes for the client. An edit may leave nothing of an event, so this loops."""
        nonlocal previous, sent
        while True:
            if outcome.first_token_at is None and b"data:" in sent:
                outcome.first_token_at = time.monotonic()
            outcome.tail, previous = previous + sent, sent
            outcome.events += sent.count(b"\n\n")
            if not (sent := await answer.reply.read()):
                outcome.code = "ok"
                return sent
            if edited := checked.edited(sent):
                return edited

    def on_error(error: ApiError) -> bytes:
        outcome.code = error.code
        return error_event(error, stream.request.path)

    return await stream.send(checked.edited(answer.head), read, on_error)
