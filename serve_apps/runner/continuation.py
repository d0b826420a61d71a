"""Resumes a streamed answer that was set aside to make room in the KV pool.

The text so far is appended to the prompt. An answer that is not streamed simply starts again.
"""

import re
from collections.abc import Awaitable, Callable

import msgspec

from serve_apps.apis import CHAT, COMPLETIONS, Json, at, objects
from serve_apps.calls import Call

_EVENT = re.compile(rb"^data: ?(\{.*)\r?\n\r?\n", re.MULTILINE)
_STATEFUL = (
    *("tools", "grammar", "json_schema", "logprobs", "n_probs", "mirostat"),
    "continue_final_message",
)
"""Fields whose effect on the rest of an answer cannot be rebuilt from its text."""


def can_continue(path: str, request: Json) -> bool:
    if any(request.get(key) for key in _STATEFUL):
        return False
    if at(request, "response_format", "type") not in (None, "text"):
        return False
    if request.get("seed") is not None and request.get("temperature") != 0:
        return False
    if path == COMPLETIONS.path:
        return isinstance(request.get("prompt"), str)
    messages = objects(request.get("messages"))
    return path == CHAT.path and bool(messages) and messages[-1].get("role") != "assistant"


class Continuation:
    """Records the events sent to the client. They are parsed only if the answer is set aside."""

    def __init__(self, call: Call, request: Json) -> None:
        self._call = call
        self._request = request
        self._sent: list[bytes] = []
        self._first: Json | None = None
        """The answer's first event, once it has been resumed."""
        self._prompt_tokens = 0

    def relayed(self, events: bytes) -> bytes:
        if self._first:
            events = edit_events(events, self._as_one_answer)
        self._sent.append(events)
        return events

    @property
    def ending(self) -> bool:
        """The engine has said why the answer ends, so nothing is left to generate."""
        return any(b'"finish_reason":"' in events for events in self._sent[-3:])

    async def body(self, count: Callable[[bytes], Awaitable[int | None]]) -> bytes:
        """The request for the rest of the answer. `count` gives the tokens in a body's prompt."""
        events = [msgspec.json.decode(data) for data in _EVENT.findall(b"".join(self._sent))]
        original = msgspec.json.encode(self._request)
        if not events:
            return original
        self._first, rest = events[0], self._with_answer_so_far(events)
        self._prompt_tokens = await count(original) or 0
        if (limit := self._call.output_tokens) is not None:
            so_far = await count(msgspec.json.encode(rest))
            used = so_far - self._prompt_tokens if so_far else len(events)
            limits = rest.keys() & CHAT.output_limits
            rest |= dict.fromkeys(limits, max(1, limit - used))
        return msgspec.json.encode(rest)

    def _with_answer_so_far(self, events: list[Json]) -> Json:
        def text(*keys: str) -> str:
            return "".join(at(each, *keys) or "" for event in events for each in event["choices"])

        request = self._request
        if self._call.path == COMPLETIONS.path:
            return request | {"prompt": request["prompt"] + text("text")}
        said = {key: text("delta", key) for key in ("content", "reasoning_content")}
        if not any(said.values()):
            return dict(request)
        return request | {
            "messages": [*request["messages"], {"role": "assistant", **said}],
            "continue_final_message": True,
            "add_generation_prompt": False,
        }

    def _as_one_answer(self, event: Json) -> Json:
        assert self._first
        event |= {key: self._first[key] for key in ("id", "created")}
        for choice in event["choices"]:
            choice.get("delta", {}).pop("role", None)
        if total := at(event, "usage", "total_tokens"):
            event["usage"] = usage(self._prompt_tokens, total - self._prompt_tokens)
        return event


def edit_events(events: bytes, edit: Callable[[Json], Json | None]) -> bytes:
    """Replace each JSON event with what `edit` returns for it, or drop it if that is None."""

    def edited(found: re.Match[bytes]) -> bytes:
        event = edit(msgspec.json.decode(found[1]))
        return b"data: %s\n\n" % msgspec.json.encode(event) if event else b""

    return _EVENT.sub(edited, events)


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
