"""Fills in what llama.cpp leaves out of a /v1/responses answer.

It calls an answer complete though a limit cut it off. And it does not number its events, on which
the official client's stream helper fails.
"""

import itertools
import re
from typing import Any

import msgspec

_DATA = re.compile(rb"^(?:event: ?.*\n)?data: ?(\{.*)", re.MULTILINE)
_IN_CONTENT = ("response.content_part.", "response.output_text.", "response.reasoning_text.")


class ResponsesFixup:
    def __init__(self, output_limit: int | None, context: int) -> None:
        self._output_limit = output_limit or context
        self._context = context
        self._sequence = itertools.count()
        self._places: dict[str, int] = {}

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
            event.setdefault("output_index", self._places.setdefault(item, len(self._places)))
        if event["type"].startswith(_IN_CONTENT):
            event.setdefault("content_index", 0)
        return b"event: %s\ndata: %s" % (event["type"].encode(), msgspec.json.encode(event))

    def _mark_cut(self, response: dict[str, Any]) -> bool:
        usage = response.get("usage") or {}
        cut = response.get("status") == "completed" and (
            usage.get("output_tokens", 0) >= self._output_limit
            or usage.get("total_tokens", 0) >= self._context
        )
        if cut:
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        return bool(cut)


def _decoded(content: bytes) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(content, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
