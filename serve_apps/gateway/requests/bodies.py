"""Reading and decoding request bodies, within limits on their size, depth and total memory."""

import asyncio
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web

from fit.units import KiB, MiB, format_duration, format_size
from placement.config.catalogue import Catalogue
from serve_apps.apis import APIS, Json
from serve_apps.calls import ApiError, form_boundary

MAX_BODY_BYTES = 32 * MiB
SMALL_BODY_BYTES = 64 * KiB
COPIES = 3
"""A body is in memory three times: as received, decoded, and encoded for its engine."""
VALUE_BYTES = 64
"""A decoded JSON value's overhead. Values are counted by `,`, `[` and `{`, even within strings."""
KEY_MARGIN = 0.25
"""One key's requests must leave this fraction of their own size free for other keys."""
MAX_DEPTH = 128
"""Engines walk a request recursively, so a deeper one could crash them."""
MAX_CONTAINERS = 1_000_000
"""A decoded array or object takes thirty times its bytes. Brackets within strings count too."""
MAX_PARTS = 256
_PART_PREFIX_BYTES = 4096
"""How much of each part of a form is examined: enough for its headers and a short value."""
_NAME = re.compile(rb'^content-disposition:.*?; *name="?(model|stream)"?(?:;|\r?$)', re.I | re.M)
_TOO_DEEP = f"The body is nested deeper than the limit of {MAX_DEPTH} levels."


class Bodies:
    """Reads a server's request bodies, and keeps their total memory within `max_queue_memory`."""

    def __init__(self, catalogue: Callable[[], Catalogue], max_bytes: int = MAX_BODY_BYTES) -> None:
        self._held_bytes = 0
        self._by_key: Counter[str] = Counter()
        self._catalogue = catalogue
        self._max_bytes = max_bytes

    @asynccontextmanager
    async def read(self, request: web.BaseRequest, key: str) -> AsyncIterator[bytes]:
        """Yield the body, and count its memory against the named `key` until the block ends."""
        policy, content = self._catalogue().policy, request.content
        chunks: list[bytes] = []
        size = own = 0
        try:
            self._require_room(key, 0, COPIES * (request.content_length or 0))
            while not content.at_eof():
                chunks.append(content.read_nowait() or await _more(request, policy.stall_timeout))
                if (size := size + len(chunks[-1])) > self._max_bytes:
                    raise body_too_large(self._max_bytes)
                more = COPIES * len(chunks[-1]) + VALUE_BYTES * sum(map(chunks[-1].count, b",[{"))
                self._require_room(key, own, more)
                self._held_bytes, own = self._held_bytes + more, own + more
                self._by_key[key] += more
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._held_bytes -= own
            self._by_key[key] -= own

    def _require_room(self, key: str, own: int, more: int) -> None:
        """Raise `queue_full` unless a request that holds `own` bytes may take `more`.

        It must leave as much free as it takes, so that large requests never shut out small ones.
        One that is too large for that rule is still accepted while the others hold little.
        """
        limit, others = self._catalogue().policy.max_queue_memory, self._held_bytes - own
        margin = max(own + more, KEY_MARGIN * (self._by_key[key] + more) if key else 0)
        if self._held_bytes + more + margin > limit and others > limit // 16:
            message = f"Requests here already hold most of {format_size(limit)} of memory."
            raise ApiError("queue_full", message, retry_after_s=1.0)


def body_too_large(limit_bytes: int) -> ApiError:
    size = format_size(limit_bytes)
    return ApiError("request_too_large", f"The body is over the limit of {size}.")


async def _more(request: web.BaseRequest, timeout_s: float) -> bytes:
    try:
        async with asyncio.timeout(timeout_s):
            return await request.content.readany()
    except TimeoutError:
        message = f"No more of the body came for {format_duration(timeout_s)}."
        raise ApiError("invalid_request", message) from None


async def small_body(request: web.Request) -> Json:
    """Decode a body of at most 64 KiB. These requests may wait long, outside `max_queue_memory`."""
    try:
        return decode_object(await request.clone(client_max_size=SMALL_BODY_BYTES).read())
    except web.HTTPRequestEntityTooLarge:
        message = f"The body is over this route's limit of {format_size(SMALL_BODY_BYTES)}."
        raise ApiError("request_too_large", message) from None


def decode_request(path: str, body: bytes) -> Json:
    return decode_form(body) if APIS[path].form and body.startswith(b"--") else decode_object(body)


def decode_form(body: bytes) -> Json:
    """Read `model` and `stream` from a multipart form, without copying the uploaded file."""
    delimiter = b"\r\n--" + form_boundary(body).encode()
    fields: Json = {}
    start = len(delimiter) - 2
    for _ in range(MAX_PARTS + 1):
        if body.startswith(b"--", start):
            return fields | {"stream": fields.get("stream", "").lower() == "true"}
        if (end := body.find(delimiter, start)) < 0:
            message = "The form is cut short: its last boundary is missing."
            raise ApiError("invalid_request", message)
        head, _, value = body[start : min(end, start + _PART_PREFIX_BYTES)].partition(b"\r\n\r\n")
        if name := _NAME.search(head):
            fields[name[1].decode().lower()] = value.decode(errors="replace")
        start = end + len(delimiter)
    raise ApiError("request_too_large", f"The form has more than the limit of {MAX_PARTS} parts.")


def decode_object(body: bytes) -> Json:
    if len(body) > MAX_CONTAINERS and body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
        message = f"The body has more than the limit of {MAX_CONTAINERS:,} arrays and objects."
        raise ApiError("request_too_large", message)
    try:
        decoded = msgspec.json.decode(body.removeprefix(BOM_UTF8))
    except UnicodeDecodeError:
        raise ApiError("invalid_request", "The body is not UTF-8 text.") from None
    except msgspec.DecodeError as error:
        raise ApiError("invalid_request", f"The body is not JSON in UTF-8: {error}") from None
    except RecursionError:
        raise ApiError("invalid_request", _TOO_DEEP) from None
    if not isinstance(decoded, dict):
        raise ApiError("invalid_request", "The body must be a JSON object.")
    if _may_be_deep(body) and _too_deep(decoded):
        raise ApiError("invalid_request", _TOO_DEEP)
    return decoded


def _may_be_deep(body: bytes) -> bool:
    """A quick check before `_too_deep`: `find` is many times faster than counting or walking."""
    found = 0
    for bracket in b"[{":
        at = -1
        while found <= MAX_DEPTH and (at := body.find(bracket, at + 1)) >= 0:
            found += 1
    return found > MAX_DEPTH


def _too_deep(decoded: Json) -> bool:
    level: list[Any] = [decoded]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for value in level
            for child in (value.values() if type(value) is dict else value)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True
