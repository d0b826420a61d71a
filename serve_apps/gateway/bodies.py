"""Request bodies, read within fixed limits."""

from codecs import BOM_UTF8
from typing import Any

import msgspec

from serve_apps.calls import ApiError

MAX_DEPTH = 128
"""Engines walk a request recursively, so a deeper one could end them."""
MAX_CONTAINERS = 1_000_000
"""Decoded, each takes thirty times its bytes. Brackets in text count too."""
_TOO_DEEP = f"The body is nested deeper than the limit of {MAX_DEPTH} levels."


def decode_object(body: bytes) -> dict[str, Any]:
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
    """Searching skips through text many times faster than counting or walking does."""
    found = 0
    for bracket in b"[{":
        at = -1
        while found <= MAX_DEPTH and (at := body.find(bracket, at + 1)) >= 0:
            found += 1
    return found > MAX_DEPTH


def _too_deep(decoded: dict[str, Any]) -> bool:
    level: list[Any] = [decoded]
    for _ in range(MAX_DEPTH):
        level = [
            member
            for value in level
            for member in (value.values() if type(value) is dict else value)
            if type(member) is dict or type(member) is list
        ]
        if not level:
            return False
    return True
