"""The requests that the server takes. Unknown keys are ignored, as in llama.cpp's server."""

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
        """Reasoning is the template's business, as in llama.cpp's server."""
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
