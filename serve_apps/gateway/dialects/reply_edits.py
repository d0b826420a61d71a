"""Edits that make llama.cpp's replies match the OpenAI and Anthropic references.

Each takes a whole reply or whole events, and leaves another engine's unchanged.
"""

import re
from collections.abc import Callable

import msgspec

from serve_apps.apis import COMPLETIONS, MESSAGES, Api, Json, at

ReplyEdit = Callable[[bytes], bytes]
_OBJECT = re.compile(rb"^(data: ?)?(\{.*)", re.MULTILINE)


def edits_for(api: Api, request: Json) -> list[ReplyEdit]:
    if api is MESSAGES and request.get("stop_sequences"):
        return [_name_stop_sequence]
    if api is COMPLETIONS and "logprobs" in request:
        return [_LogprobLists()]
    return []


def rename_model(model: str, variant: str) -> ReplyEdit:
    """Name the LoRA variant in a reply. llama.cpp names the base model, with commas as `_`."""
    names = (model.replace(",", "_"), variant)
    said, meant = (b'"model":' + msgspec.json.encode(name) for name in names)
    return lambda reply: reply.replace(said, meant)


def _name_stop_sequence(reply: bytes) -> bytes:
    said = b'"stop_reason":"%s","stop_sequence":"'
    return reply.replace(said % b"end_turn", said % b"stop_sequence")


class _LogprobLists:
    """llama.cpp gives a completion's `logprobs` in the shape that a chat's have."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}

    def __call__(self, reply: bytes) -> bytes:
        return _OBJECT.sub(self._edited, reply) if b'"logprobs":{"content"' in reply else reply

    def _edited(self, line: re.Match[bytes]) -> bytes:
        reply = msgspec.json.decode(line[2])
        for choice in reply.get("choices", ()):
            if tokens := at(choice, "logprobs", "content"):
                choice["logprobs"] |= {
                    "tokens": [each["token"] for each in tokens],
                    "token_logprobs": [each["logprob"] for each in tokens],
                    "top_logprobs": [
                        {top["token"]: top["logprob"] for top in each["top_logprobs"]}
                        for each in tokens
                    ],
                    "text_offset": [
                        self._offset(choice["index"], each["token"]) for each in tokens
                    ],
                }
        return (line[1] or b"") + msgspec.json.encode(reply)

    def _offset(self, choice: int, token: str) -> int:
        offset = self._offsets.get(choice, 0)
        self._offsets[choice] = offset + len(token)
        return offset
