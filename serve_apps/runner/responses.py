"""Numbers the events of a /v1/responses stream, where the engine does not.

The official client's stream helper fails on an event without its place in the output.
"""

import itertools
import re
from typing import Any

import msgspec

_DATA = re.compile(rb"^data: ?(\{.*)", re.MULTILINE)
_IN_CONTENT = ("response.content_part.", "response.output_text.", "response.reasoning_text.")


class Numbering:
    def __init__(self) -> None:
        self._sequence = itertools.count()
        self._places: dict[str, int] = {}

    def apply(self, events: bytes) -> bytes:
        return events if b'"sequence_number":' in events else _DATA.sub(self._number, events)

    def _number(self, line: re.Match[bytes]) -> bytes:
        try:
            event: dict[str, Any] = msgspec.json.decode(line[1])
        except (msgspec.DecodeError, UnicodeDecodeError):
            return line[0]
        event["sequence_number"] = next(self._sequence)
        if "response" in event:
            event["response"].setdefault("output", [])
        if item := event.get("item_id") or event.get("item", {}).get("id"):
            event.setdefault("output_index", self._places.setdefault(item, len(self._places)))
        if event.get("type", "").startswith(_IN_CONTENT):
            event.setdefault("content_index", 0)
        return b"data: " + msgspec.json.encode(event)
