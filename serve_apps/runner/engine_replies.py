"""Interprets what engines send back: event streams, errors and /v1/responses answers."""

import itertools
import re

import msgspec

from serve_apps.apis import Json
from serve_apps.calls import ApiError, RetryableError

_ENDS = (b"\n\n", b"\r\n\r\n")
# Generated text cannot match these two: it is inside JSON strings, which hold no line break.
_ERROR = re.compile(
    rb'^(?:event: ?(?:error|response\.failed)\r?\ndata:|data:(?= ?\{ ?"error")|error:)(.*)',
    re.MULTILINE,
)
_LAST = re.compile(
    rb"^(?:data: ?\[DONE\]|event: ?(?:message_stop|response\.(?:completed|incomplete))"
    rb'|data: ?\{"index":\d+,"content":.*"stop":true'
    rb'|data: ?\{.*"type": ?"(?:(?:transcript\.text|speech\.audio)\.done|image_\w+\.completed)")',
    re.MULTILINE,
)
_TOO_LONG = re.compile(r"maximum context length|is too large to process|context_length_exceeded")
_UNSUPPORTED = re.compile(r"(?:is|are) not supported|does not support|[Uu]nsupported ")
_MALFORMED = re.compile(
    r"\[json\.exception\.|Jinja Exception|Failed to (parse (messages|tools)|load image)"
)
"""llama.cpp answers 500 to these, though the request is at fault."""
_PAST_BATCH = re.compile(r"input \((\d+) tokens\) is too large to process.*size: (\d+)")
"""An input to embed must fit one batch. llama.cpp's advice to raise that size is replaced."""
_POOL_FULL = "Context size has been exceeded"
_DATA = re.compile(rb"^(?:event: ?.*\n)?data: ?(\{.*)", re.MULTILINE)
_IN_CONTENT = ("response.content_part.", "response.output_text.", "response.reasoning_text.")


class EventStream:
    """Cuts server-sent events at their boundaries, and notices an error or the closing event."""

    def __init__(self, path: str) -> None:
        self.error: ApiError | None = None
        """The engine's own error event. Nothing from it onwards is passed on."""
        self._path = path
        self._held = self._latest = b""

    @property
    def finished(self) -> bool:
        """The event that ends a complete answer has been passed on."""
        return self._latest.endswith(b"\ndata: [DONE]\n\n") or bool(_LAST.search(self._latest))

    def feed(self, chunk: bytes) -> bytes:
        """Return only whole events, so that an error event can always follow cleanly."""
        chunk, self._held = self._held + chunk, b""
        if not chunk.endswith(_ENDS):
            cut = max(chunk.rfind(end) + len(end) if end in chunk else 0 for end in _ENDS)
            chunk, self._held = chunk[:cut], chunk[cut:]
        if b"error" in chunk and (found := _ERROR.search(chunk)):
            self.error = engine_error(self._path, None, found[1])
            chunk = chunk[: found.start()]
        if b"data:" in chunk:
            self._latest = chunk
        return chunk


def engine_error(path: str, status: int | None, body: bytes) -> ApiError:
    """Give an engine's error one of Roost's codes. `status` is None for an error event."""
    error = _innermost(body)
    if status is None:
        status = code if isinstance(code := error.get("code"), int) else 500
    message = str(error.get("message") or f"The engine answered with status {status}.")
    details = {k: v for k, v in error.items() if k not in ("message", "type", "code")}
    if found := _PAST_BATCH.search(message):
        tokens, limit = map(int, found.groups())
        message = f"An input has {tokens:,} tokens, and the maximum context length is {limit:,}."
        details |= {"n_prompt_tokens": tokens, "n_ctx": limit}
    if (
        error.get("type") == "exceed_context_size_error"
        or error.get("code") == "context_length_exceeded"
        or _TOO_LONG.search(message)
    ):
        return ApiError("context_length_exceeded", message, details)
    if status == 404:
        return ApiError("unsupported", f"The engine does not answer {path}: {message}", details)
    if status == 501 or _UNSUPPORTED.search(message):
        return ApiError("unsupported", message, details)
    if status < 500 or _MALFORMED.search(message):
        return ApiError("invalid_request", message, details)
    return (RetryableError if _POOL_FULL in message else ApiError)("engine_error", message, details)


def _innermost(body: bytes) -> Json:
    try:
        error = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return {}
    for key in ("response", "error"):
        if isinstance(error, dict) and key in error:
            error = error[key]
    return error if isinstance(error, dict) else {"message": error}


class ResponsesFixup:
    """Fills in what llama.cpp leaves out of a /v1/responses answer.

    llama.cpp calls an answer complete though a limit cut it off. It also does not number its
    events, which makes the official client's stream helper fail.
    """

    def __init__(self, output_limit: int | None, context: int) -> None:
        self._output_limit = output_limit or context
        self._context = context
        self._sequence = itertools.count()
        self._indexes: dict[str, int] = {}

    def whole(self, body: bytes) -> bytes:
        response = _decoded(body)
        return msgspec.json.encode(response) if response and self._mark_cut(response) else body

    def events(self, events: bytes) -> bytes:
        return events if b'"sequence_number":' in events else _DATA.sub(self._event, events)

    def _event(self, lines: re.Match[bytes]) -> bytes:
        event = _decoded(lines[1])
        if not event or "type" not in event:
            return lines[0]
        event["sequence_number"] = next(self._sequence)
        if "response" in event:
            event["response"].setdefault("output", [])
            if self._mark_cut(event["response"]):
                event["type"] = "response.incomplete"
        if item := event.get("item_id") or event.get("item", {}).get("id"):
            event.setdefault("output_index", self._indexes.setdefault(item, len(self._indexes)))
        if event["type"].startswith(_IN_CONTENT):
            event.setdefault("content_index", 0)
        return b"event: %s\ndata: %s" % (event["type"].encode(), msgspec.json.encode(event))

    def _mark_cut(self, response: Json) -> bool:
        usage = response.get("usage") or {}
        cut = response.get("status") == "completed" and (
            usage.get("output_tokens", 0) >= self._output_limit
            or usage.get("total_tokens", 0) >= self._context
        )
        if cut:
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        return bool(cut)


def _decoded(content: bytes) -> Json | None:
    try:
        return msgspec.json.decode(content, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
