"""The server's requests and replies, in OpenAI's shapes. Unknown request keys are ignored."""

import base64
import codecs
import threading
import time
import uuid
from array import array
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, convert

Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-100, le=100)]


class BadRequest(Exception):
    def __init__(self, message: str, code: str = "invalid_request", **figures: int) -> None:
        super().__init__(message)
        self.error = {"message": message, "type": "invalid_request_error", "code": code, **figures}


class TextPart(Struct):
    text: str


class Message(Struct, omit_defaults=True):
    role: str
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if self.role == "developer":
            self.role = "system"


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(JsonSchema, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationRequest(Struct, kw_only=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    typical_p: Fraction | None = None
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[int, Penalty] | None = None
    response_format: ResponseFormat | None = None
    grammar: str | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None

    def __post_init__(self) -> None:
        """Pass `reasoning_effort` to the chat template, as llama-server does."""
        if effort := self.reasoning_effort:
            told = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
            self.chat_template_kwargs = {**told, **(self.chat_template_kwargs or {})}


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[int | str]


class EmbeddingRequest(Struct):
    input: str | Annotated[list[Any], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None

    def __post_init__(self) -> None:
        """A list that holds token ids is one input."""
        if int in map(type, self.input):
            self.input = [self.input]
        if not isinstance(self.input, str):
            convert(self.input, list[str | list[int | str]])


class TokenizeRequest(Struct):
    content: str | list[int | str]


class Abandoned(Exception):
    """The client has disconnected."""


@dataclass(slots=True)
class GenerationState:
    """One request's progress, written by the model's thread and read by the server's."""

    number: int = 0
    abandoned: threading.Event = field(default_factory=threading.Event)
    running: bool = False
    cached_tokens: int = 0
    read_tokens: int = 0
    written_tokens: int = 0

    def check(self) -> None:
        if self.abandoned.is_set():
            raise Abandoned


class ReplyBuilder:
    """One completion or chat completion, whole or in chunks."""

    def __init__(self, model: str, chat: bool) -> None:
        self._chat = chat
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            "object": "chat.completion.chunk" if chat else "text_completion",
        }
        self._role = {"role": "assistant"}

    def chunk(self, text: str, reason: str | None = None) -> dict[str, Any]:
        delta, self._role = self._role | ({"content": text} if text else {}), {}
        return self._head | _choice({"delta": delta} if self._chat else {"text": text}, reason)

    def usage(self, prompt_tokens: int, job: GenerationState) -> dict[str, Any]:
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": job.written_tokens,
            "total_tokens": prompt_tokens + job.written_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        }
        return self._head | {"choices": [], "usage": usage}

    def whole(
        self, text: str, reason: str, prompt_tokens: int, job: GenerationState
    ) -> dict[str, Any]:
        reply = self.usage(prompt_tokens, job)
        if not self._chat:
            return reply | _choice({"text": text}, reason)
        message = {"role": "assistant", "content": text}
        return reply | {"object": "chat.completion"} | _choice({"message": message}, reason)


def embeddings_reply(
    model: str, vectors: list[list[float]], packed: bool, job: GenerationState
) -> dict[str, Any]:
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(array("f", vector)).decode() if packed else vector,
        }
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": job.read_tokens, "total_tokens": job.read_tokens}
    return {"object": "list", "model": model, "data": data, "usage": usage}


def _choice(content: dict[str, Any], reason: str | None) -> dict[str, Any]:
    return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]}


class TextCutter:
    """Turns tokens' bytes into text, never emitting half a character or part of a stop sequence."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.held = ""
        """Text that may be the start of a stop sequence. The caller emits it if the reply ends."""
        self.stopped = False

    def feed(self, piece: bytes) -> str:
        """The text that can no longer turn out to be the start of a stop sequence."""
        text = self.held + self._decoder.decode(piece)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self.held = True, ""
            return text[: min(found)]
        safe = next(
            at
            for at in range(len(text) + 1)
            if at == len(text) or any(stop.startswith(text[at:]) for stop in self._stops)
        )
        self.held = text[safe:]
        return text[:safe]
