"""Error codes, their HTTP statuses, and the error bodies of the three APIs."""

import logging
import math
import traceback
from typing import NoReturn

import msgspec
from aiohttp import web

from serve_apps.apis import Json
from serve_apps.calls import ApiError

STATUSES = {
    "invalid_request": 400,
    "unsupported": 400,
    "context_length_exceeded": 400,
    "input_too_long": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "not_found": 404,
    "model_not_found": 404,
    "pinned": 409,
    "profile_changed": 412,
    "request_too_large": 413,
    "output_truncated": 422,
    "output_invalid": 422,
    "queue_full": 429,
    "internal_error": 500,
    "load_failed": 500,
    "engine_error": 500,
    "engine_failed": 502,
    "node_lost": 502,
    "does_not_fit": 503,
    "queue_timeout": 503,
    "drain_timeout": 503,
    "controller_unavailable": 503,
    "engine_stalled": 504,
}
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
OLLAMA_PREFIX = "/api/"

logger = logging.getLogger(__name__)


def refuse(param: str, what: str = "") -> NoReturn:
    what = what or f"`{param}`"
    raise ApiError("unsupported", f"Roost does not support {what}.", {"param": param})


def invalid(param: str, message: str) -> NoReturn:
    raise ApiError("invalid_request", message, {"param": param})


def internal_error(error: Exception) -> ApiError:
    """Log an unexpected exception's traceback, but not its text, which may quote the request."""
    name, place = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request raised %s at\n%s", name, place)
    return ApiError("internal_error", f"Roost failed with {name}; its log has the place.")


def envelope(error: ApiError, path: str) -> Json:
    if path.startswith(OLLAMA_PREFIX):
        return {"error": error.message, "code": error.code, **error.details}
    status = STATUSES[error.code]
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    body = {"message": error.message, "type": kind, "param": None, "code": error.code}
    anthropic = {"type": "error"} if path.startswith("/v1/messages") else {}
    return {**anthropic, "error": {**body, **error.details}}


def error_response(error: ApiError, path: str) -> web.Response:
    response = json_response(envelope(error, path), STATUSES[error.code])
    if error.retry_after_s is not None:
        response.headers["Retry-After"] = str(math.ceil(error.retry_after_s))
    if error.code == "load_failed" or (error.code == "does_not_fit" and not error.retry_after_s):
        response.headers["x-should-retry"] = "false"
    return response


def error_event(error: ApiError, path: str) -> bytes:
    """The last event of a stream that broke. The official clients raise on it."""
    event = envelope(error, path)
    if path.startswith(OLLAMA_PREFIX):
        return msgspec.json.encode(event) + b"\n"
    if path == "/v1/responses":
        event |= {"type": "error", "code": error.code, "message": error.message, "param": None}
    name = b"event: error\n" if "type" in event else b""
    return name + b"data: " + msgspec.json.encode(event) + b"\n\n"


def json_response(content: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")
