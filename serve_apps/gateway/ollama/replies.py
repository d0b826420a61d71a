"""Translates an engine's replies to Ollama's format: one JSON object, or one on each line."""

import re
import time
from datetime import UTC, datetime
from typing import Any

import msgspec

from serve_apps.apis import Json, at, objects
from serve_apps.gateway.ollama.requests import Chat, Embed, Generation, OllamaRequest

_LINE = re.compile(rb"^(?:data: ?(.*)|:.*)", re.MULTILINE)
"""An event's data, or a ping."""
_NS_PER_S, _NS_PER_MS = 10**9, 10**6


def timestamp(at_s: float | None = None) -> str:
    return datetime.fromtimestamp(at_s or time.time(), UTC).isoformat().replace("+00:00", "Z")


def empty_reply(asked: OllamaRequest, reason: str) -> Json:
    """The reply to a request with no input. `reason` is `load` or `unload`."""
    if isinstance(asked, Generation):
        return _line(asked) | {"done": True, "done_reason": reason}
    return {"model": asked.model, "embeddings": []} if type(asked) is Embed else {"embedding": []}


def _line(asked: Generation, text: str = "", **more: Any) -> Json:
    line: Json = {"model": asked.model, "created_at": timestamp(), "done": False}
    more = {key: value for key, value in more.items() if value}
    if type(asked) is Chat:
        return line | {"message": {"role": "assistant", "content": text, **more}}
    return line | {"response": text, **more}


class GenerationTranslator:
    """Translates one answer to a chat, a completion or llama.cpp's /infill."""

    def __init__(self, asked: Generation, arrived_at: float) -> None:
        self._asked = asked
        self._arrived_at = arrived_at
        self._first_event_at: float | None = None
        self._calls: dict[int, dict[str, str]] = {}
        """Engines stream a call in fragments, and Ollama's clients expect it whole."""
        self._reason = "stop"
        self._usage: Json = {}
        self._timings: Json = {}
        self._done = False

    def __call__(self, reply: bytes) -> bytes:
        if reply.startswith(b"{"):
            lines = [self._last(*self._take(msgspec.json.decode(reply)))]
        else:
            lines = [line for data in _LINE.findall(reply) for line in self._lines(data.strip())]
        return b"".join(msgspec.json.encode(line) + b"\n" for line in lines)

    def _lines(self, data: bytes) -> list[Json]:
        """A ping becomes a line with no text, because clients fail on one that is not JSON."""
        if self._done:
            return []
        if not data:
            return [_line(self._asked)]
        self._first_event_at = self._first_event_at or time.monotonic()
        event = {"stop": True} if data == b"[DONE]" else msgspec.json.decode(data)
        text, thinking, logprobs = self._take(event)
        if event.get("stop") is not True:
            said = text or thinking or logprobs
            return [_line(self._asked, text, thinking=thinking) | logprobs] if said else []
        # As in Ollama, calls come before the last line, which many clients read only for counts.
        calls, unfinished = self._tool_calls()
        lines = [_line(self._asked, unfinished, tool_calls=calls)] if calls or unfinished else []
        return [*lines, self._last(text, thinking, logprobs)]

    def _take(self, event: Json) -> tuple[str, str, Json]:
        """Keep an event's usage and tool calls for the end. Returns text, thinking and logprobs."""
        self._usage = event.get("usage") or self._usage
        self._timings = event.get("timings") or self._timings
        choice = next(iter(objects(event.get("choices"))), event)
        if choice.get("finish_reason") == "length" or choice.get("stop_type") == "limit":
            self._reason = "length"
        said = choice.get("delta") or choice.get("message") or choice
        for position, fragment in enumerate(objects(said.get("tool_calls"))):
            call = self._calls.setdefault(fragment.get("index", position), {})
            call["id"] = fragment.get("id") or call.get("id", "")
            for key in ("name", "arguments"):
                call[key] = call.get(key, "") + (at(fragment, "function", key) or "")
        tokens = objects(at(choice, "logprobs", "content"))
        for token in () if self._asked.top_logprobs else tokens:
            token.pop("top_logprobs", None)
        return (
            said.get("content") or said.get("text") or "",
            said.get("reasoning_content") or said.get("reasoning") or "",
            {"logprobs": tokens} if tokens else {},
        )

    def _tool_calls(self) -> tuple[list[Json], str]:
        """Take the collected tool calls, and as text the arguments of any that was cut short."""
        calls: list[Json] = []
        unfinished, pending, self._calls = "", self._calls, {}
        for call in pending.values():
            try:
                arguments = msgspec.json.decode(call["arguments"], type=Json)
            except msgspec.DecodeError:
                if call["arguments"] or self._reason == "length":
                    unfinished += call["arguments"]
                    continue
                arguments = {}
            function = {"index": len(calls), "name": call["name"], "arguments": arguments}
            calls.append({"id": call["id"], "function": function})
        return calls, unfinished

    def _last(self, text: str, thinking: str, logprobs: Json) -> Json:
        self._done = True
        calls, unfinished = self._tool_calls()
        line = _line(self._asked, text + unfinished, thinking=thinking, tool_calls=calls)
        return line | logprobs | {"done": True, "done_reason": self._reason, **self._metrics()}

    def _metrics(self) -> dict[str, int]:
        """Only llama.cpp reports timings. Otherwise the first event marks the end of prefill."""
        timings, total_ns = self._timings, _ns_since(self._arrived_at)
        if "predicted_ms" in timings:
            read_ns = round(timings["prompt_ms"] * _NS_PER_MS)
            write_ns = round(timings["predicted_ms"] * _NS_PER_MS)
        else:
            write_ns = min(total_ns, _ns_since(self._first_event_at or self._arrived_at))
            read_ns = total_ns - write_ns
        read_tokens = timings.get("prompt_n", 0) + timings.get("cache_n", 0)
        return {
            "total_duration": total_ns,
            "load_duration": max(0, total_ns - read_ns - write_ns),
            "prompt_eval_count": self._usage.get("prompt_tokens", read_tokens),
            "prompt_eval_duration": read_ns,
            "eval_count": self._usage.get("completion_tokens", timings.get("predicted_n", 0)),
            "eval_duration": write_ns,
        }


class _Embedding(msgspec.Struct):
    embedding: msgspec.Raw


class _EmbeddingList(msgspec.Struct):
    data: list[_Embedding]
    usage: Json | None = None


def translate_embeddings(asked: OllamaRequest, arrived_at: float, reply: bytes) -> bytes:
    decoded = msgspec.json.decode(reply, type=_EmbeddingList)
    vectors = [each.embedding for each in decoded.data]
    if type(asked) is not Embed:
        return msgspec.json.encode({"embedding": vectors[0]})
    tokens = at(decoded.usage, "prompt_tokens") or 0
    metrics = {"total_duration": _ns_since(arrived_at), "prompt_eval_count": tokens}
    return msgspec.json.encode({"model": asked.model, "embeddings": vectors, **metrics})


def _ns_since(began_at: float) -> int:
    return round((time.monotonic() - began_at) * _NS_PER_S)
