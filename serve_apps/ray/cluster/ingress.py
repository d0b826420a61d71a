"""The ingress of the Serve application: Roost through Serve's proxy, and through a handle.

It passes every request to the head's gateway, so routes, keys and limits exist in one place.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from placement.errors import RequestFailed
from serve_apps.addresses import is_loopback, local_url
from serve_apps.calls import ApiError
from serve_apps.gateway.errors import STATUSES, envelope, error_event
from serve_apps.gateway.requests.bodies import MAX_BODY_BYTES
from serve_apps.ray.fleet import this_node
from serve_apps.settings import RunSettings

Json = dict[str, Any]
EVENTS = "text/event-stream"
HEALTH_TIMEOUT_S = 5.0
START_POLL_S = 0.2
HOP_HEADERS = frozenset(
    {b"connection", b"keep-alive", b"transfer-encoding", b"expect", b"upgrade", b"date", b"server"}
)
"""Headers that are not forwarded: they describe one connection, or the proxy adds them."""


class Ingress:
    async def __init__(self, run: RunSettings, _reconciler: object) -> None:  # type: ignore[misc]
        """Waits until Roost can load models, so that Serve does not report RUNNING too early."""
        settings = (await asyncio.to_thread(this_node)).settings(run.settings)
        self._url = local_url(settings.host, settings.port)
        self._headers = {
            "Authorization": f"Bearer {run.handle_key}",
            "Content-Type": "application/json",
        }
        self._keyed = run.keyed
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
        )
        while await self._trouble():  # noqa: ASYNC110
            await asyncio.sleep(START_POLL_S)

    async def check_health(self) -> None:
        if trouble := await self._trouble():
            raise RuntimeError(trouble)

    async def __call__(self, request: Request) -> Response:
        scope = request.scope
        path = scope["raw_path"].decode("latin-1").removeprefix(scope["root_path"].rstrip("/"))
        if not path:  # The dashboard's links are relative to its folder.
            return RedirectResponse(f"{scope['root_path']}/")
        # Roost without keys listens only on loopback, but the proxy may listen on the network.
        if not self._keyed and not (request.client and is_loopback(request.client.host)):
            message = "Without its keys, Roost answers only on the machine itself."
            return _error_response(ApiError("forbidden", message), path)
        if not path.startswith("/"):
            return _error_response(ApiError("not_found", "There is no such route."), path)
        query = scope["query_string"].decode("latin-1")
        url = URL(f"{self._url}{path}?{query}".removesuffix("?"), encoded=True)
        return _Forwarded(self._session, url, request)

    async def chat(self, request: Json) -> Json | AsyncIterator[Json]:
        """The reply of /v1/chat/completions. Raises `RequestFailed`.

        With `"stream": true`, call it through `handle.options(stream=True)` for the chunks.
        """
        return await self._answer("/v1/chat/completions", request)

    async def completions(self, request: Json) -> Json | AsyncIterator[Json]:
        return await self._answer("/v1/completions", request)

    async def embeddings(self, request: Json) -> Json | AsyncIterator[Json]:
        return await self._answer("/v1/embeddings", request)

    async def _answer(self, path: str, request: Json) -> Json | AsyncIterator[Json]:
        if isinstance(request, dict) and request.get("stream"):
            return self._chunks(path, request)
        async with self._post(path, request) as reply:
            return _checked(await reply.read())

    async def _chunks(self, path: str, request: Json) -> AsyncIterator[Json]:
        async with self._post(path, request) as reply:
            if reply.content_type != EVENTS:
                yield _checked(await reply.read())
                return
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    yield _checked(line.removeprefix(b"data: "))

    @asynccontextmanager
    async def _post(self, path: str, request: Json) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            body = msgspec.json.encode(request)
        except (TypeError, ValueError) as error:
            raise _failed(ApiError("invalid_request", f"It is not JSON: {error}"), path) from None
        try:
            async with self._session.post(
                self._url + path,
                data=body,
                headers=self._headers,
                read_bufsize=MAX_BODY_BYTES,  # It is also the longest line that can be read.
            ) as reply:
                yield reply
        except aiohttp.ClientError:
            raise _failed(_no_gateway(), path) from None

    async def _trouble(self) -> str | None:
        try:
            async with asyncio.timeout(HEALTH_TIMEOUT_S):
                async with self._session.get(f"{self._url}/health") as reply:
                    _checked(await reply.read())
        except RequestFailed as error:
            return str(error)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return _no_gateway().message
        return None


class _Forwarded(Response):
    """Relays one request to the gateway and back. Serve cancels it if the client leaves."""

    def __init__(self, session: aiohttp.ClientSession, url: URL, request: Request) -> None:
        super().__init__()
        self._session = session
        self._url = url
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self._request
        has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
        headers = [
            (name.decode(), value.decode(errors="replace"))
            for name, value in request.headers.raw
            if name not in HOP_HEADERS
        ]
        try:
            reply = await self._session.request(
                request.method,
                self._url,
                headers=headers,
                data=request.stream() if has_body else None,
                allow_redirects=False,
            )
        except aiohttp.ClientError:
            await _error_response(_no_gateway(), self._url.path)(scope, receive, send)
            return
        async with reply:
            kept = [(k.lower(), v) for k, v in reply.raw_headers if k.lower() not in HOP_HEADERS]
            await send({"type": "http.response.start", "status": reply.status, "headers": kept})
            last = b""
            try:
                async for chunk in reply.content.iter_any():
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except aiohttp.ClientError:
                if reply.content_type != EVENTS:
                    raise
                last = error_event(_no_gateway(), self._url.path)
            await send({"type": "http.response.body", "body": last})


def _no_gateway() -> ApiError:
    return ApiError("node_lost", "The gateway on the head does not answer.")


def _failed(error: ApiError, path: str) -> RequestFailed:
    return RequestFailed(envelope(error, path)["error"])


def _checked(content: bytes) -> Json:
    reply: Json = msgspec.json.decode(content)
    if reply.get("error"):
        raise RequestFailed(reply["error"])
    return reply


def _error_response(error: ApiError, path: str) -> Response:
    body = msgspec.json.encode(envelope(error, path))
    return Response(body, STATUSES[error.code], media_type="application/json")
