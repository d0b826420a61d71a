"""An inference request as the gateway hands it to a runner, and its reply and errors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from placement.scheduler.commands import Route
from serve_apps.apis import APIS, Api, Json


@dataclass(slots=True)
class Waits:
    """How long a request waited before an engine worked on it, summed over all its attempts."""

    queued_s: float = 0.0
    """Waiting for memory for its model, or for a slot."""
    loading_s: float = 0.0
    """Waiting for its model to start or wake."""


@dataclass(slots=True)
class Call:
    path: str
    model: str
    """The model's name in the catalogue, never an alias."""
    body: bytes
    request: Json
    """`body`, decoded."""
    key: str = ""
    """The name of the API key that the client sent."""
    waits: Waits = field(default_factory=Waits)

    @classmethod
    def of(cls, path: str, model: str, request: Json) -> "Call":
        return cls(path, model, msgspec.json.encode(request), request)

    @property
    def content_type(self) -> str:
        if self.body.startswith(b"--"):
            return f'multipart/form-data; boundary="{form_boundary(self.body)}"'
        return "application/json"

    @property
    def output_tokens(self) -> int | None:
        """The most tokens that the request may generate; None if only the context limits it."""
        keys = APIS[self.path].output_limits
        limits = [limit for key in keys if (limit := self.request.get(key)) is not None]
        if not keys:
            return 0
        if not limits or not all(isinstance(each, int | float) and each >= 0 for each in limits):
            return None
        prompts = len(inputs_of(APIS[self.path], self.request)) or 1
        return int(max(limits)) * prompts * choices_asked(self.request)


def choices_asked(request: Json) -> int:
    count = request.get("n_cmpl", request.get("n"))
    return count if isinstance(count, int) and count > 1 else 1


def inputs_of(api: Api, request: Json) -> list[Any]:
    """A request's separate inputs, such as texts to embed. A list of token ids is one input."""
    if (given := request.get(api.many) if api.many else None) is None:
        return []
    several = type(given) is list and int not in map(type, given)
    return given if several else [given]


class ApiError(Exception):
    """An error for the client. `code` is part of the HTTP API; `details` are added to the body."""

    def __init__(
        self,
        code: str,
        message: str,
        details: Mapping[str, Any] | None = None,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.details = details or {}
        self.retry_after_s = retry_after_s


def form_boundary(body: bytes) -> str:
    """Read from the body, so that the Content-Type header need not be passed between nodes."""
    if found := re.match(rb"--([\w'()+,./:=? -]{1,200})\r\n", body):
        return found[1].decode()
    raise ApiError("invalid_request", "The body is neither a form nor JSON.")


class RouteMissed(Exception):
    """The instance did not admit the request, so it is safe to send it along another route."""


class RetryableError(ApiError):
    """The engine failed during the request. It may be retried until the client has had a byte."""


class Reply(Protocol):
    """An engine's answer, as it arrives. Closing it cancels the work and frees its slot."""

    @property
    def streamed(self) -> bool: ...

    @property
    def content_type(self) -> str: ...

    async def read(self) -> bytes:
        """Wait for the next bytes. Returns b"" at a clean end, and otherwise raises `ApiError`.

        A stream comes in whole events, and its end is clean only after its closing event.
        """

    def close(self) -> None: ...


async def read_head(reply: Reply) -> bytes:
    """The first bytes of a stream, or the whole of any other reply."""
    chunks = [await reply.read()]
    while chunks[-1] and not reply.streamed:
        chunks.append(await reply.read())
    return b"".join(chunks)


class Runners(Protocol):
    async def open(self, route: Route, call: Call) -> Reply:
        """Send `call` to the route's instance, on any node. Raises `RouteMissed` or `ApiError`."""
