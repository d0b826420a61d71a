"""The aiohttp server. It wraps each endpoint with the access check, limits and error replies."""

import logging
from collections.abc import Callable, Iterable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from serve_apps.calls import ApiError
from serve_apps.gateway import access
from serve_apps.gateway.access import Endpoint, Handler, Keys, Origins, Permission, RequestInfo
from serve_apps.gateway.errors import error_response, internal_error
from serve_apps.gateway.requests.bodies import MAX_BODY_BYTES, body_too_large

MAX_HEADERS = 128
MAX_HEADER_BYTES = 8190
BACKLOG = 2048

Refused = Callable[[RequestInfo, str, str], None]
"""Called with the path and the error code when an inference request is refused."""

# aiohttp's log messages quote malformed requests, which may hold a prompt, so they are dropped.
silent = logging.Logger("silent", logging.CRITICAL + 1)


async def listen(
    routes: Iterable[Endpoint],
    keys: Keys,
    host: str,
    port: int,
    origins: Origins = tuple,
    refused: Refused | None = None,
) -> web.AppRunner:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    access.add_cors(app, keys, origins)
    for method, path, need, handler in (*routes, ("*", "/{path:.*}", Permission.USE, _no_route)):
        inference = method == "POST" and not path.startswith("/roost/")
        guarded = _guarded(handler, keys, need, origins, refused if inference else None)
        app.router.add_route(method, path, guarded)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=None,
        logger=silent,
        shutdown_timeout=0.2,
        max_headers=MAX_HEADERS,
        max_field_size=MAX_HEADER_BYTES,
    )
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=BACKLOG).start()
    return runner


def _guarded(
    handler: Handler, keys: Keys, need: Permission, origins: Origins, refused: Refused | None
) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        info = request[access.REQUEST_INFO] = RequestInfo()
        try:
            info.key = keys.check(request, need, origins())
            if (request.content_length or 0) > MAX_BODY_BYTES:
                raise body_too_large(MAX_BODY_BYTES)
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            failure = body_too_large(MAX_BODY_BYTES)
        except ApiError as error:
            failure = error
        except (web.RequestPayloadError, HttpProcessingError):
            message = "The body cannot be read: check its Content-Encoding and its chunks."
            failure = ApiError("invalid_request", message)
        except Exception as error:
            failure = internal_error(error)
        if refused and not info.recorded:
            refused(info, request.path, failure.code)
        return error_response(failure, request.path)

    return handle


async def _no_route(request: web.Request) -> web.StreamResponse:
    raise ApiError("not_found", f"There is no route {request.method} {request.path[:200]}.")
