"""Engines' errors, each in its own dialect, under Roost's codes."""

import msgspec

from serve_apps.calls import ApiError


def engine_error(status: int, body: bytes) -> ApiError:
    """The engine's message and figures are kept."""
    try:
        error = msgspec.json.decode(body)["error"]
        message = str(error["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        error, message = {}, f"The engine answered with status {status}."
    details = {k: v for k, v in error.items() if k not in ("message", "type", "code")}
    if (
        error.get("type") == "exceed_context_size_error"
        or error.get("code") == "context_length_exceeded"
        or "maximum context length" in message
    ):
        return ApiError("context_length_exceeded", message, details)
    if status in (404, 501):
        return ApiError("unsupported", message, details)
    return ApiError("invalid_request" if status < 500 else "engine_error", message, details)
