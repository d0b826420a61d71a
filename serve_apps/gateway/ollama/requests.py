"""Ollama's request types, and their translation to the OpenAI requests that engines take."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from placement.config.quantities import parse_duration
from serve_apps import apis
from serve_apps.apis import Json
from serve_apps.gateway.errors import invalid, refuse

_SAMPLING = frozenset(
    """
    frequency_penalty min_p mirostat mirostat_eta mirostat_tau presence_penalty repeat_last_n
    repeat_penalty seed stop temperature top_k top_p typical_p
    """.split()  # noqa: SIM905
)
"""Options that llama.cpp knows by the same names."""
_PLANNED = {
    "main_gpu": (0, "Roost chooses the GPUs"),
    "num_batch": (512, "set the model's `ubatch` in models.yaml"),
    "num_gpu": (-1, "set the model's `device` or `offload` in models.yaml"),
    "num_thread": (0, "set `threads` under the model's `args` in models.yaml"),
    "use_mmap": (True, "Roost chooses how weights are read"),
}
"""Load-time options, which Roost plans itself: Ollama's default, and what to do instead."""
_BARE_TEMPLATE = re.compile(r"\{\{-? ?\.Prompt ?-?\}\}")
_OPTION_NAME = re.compile(r"\w{1,40}", re.ASCII)
_MOST_NAMED = 32


@dataclass(slots=True)
class Translation:
    api: apis.Api
    request: Json
    ignored: list[str]


class OllamaRequest(Struct, kw_only=True):
    """The fields that all of Ollama's inference requests share. A null means "not given"."""

    input_field: ClassVar[str]
    model: str | None = None
    keep_alive: float | str | None = None
    options: Json | None = None

    @property
    def empty(self) -> bool:
        """Ollama takes a request with no input as an order to load the model, or to unload it."""
        return not getattr(self, self.input_field)

    def translate(self) -> Translation:
        raise NotImplementedError

    @property
    def keep_alive_s(self) -> float | None:
        """`keep_alive` in seconds. A negative duration means forever, as in Ollama."""
        if self.keep_alive is None:
            return None
        text = str(self.keep_alive).strip()
        try:
            seconds = parse_duration(text.removeprefix("-"))
        except ValueError as error:
            invalid("keep_alive", f"`keep_alive`: {error}.")
        return math.inf if seconds and text.startswith("-") else seconds

    @property
    def num_ctx(self) -> int:
        return self._count("num_ctx")

    def _count(self, option: str) -> int:
        """0 if the option is not given or is negative, which leaves the choice to the server."""
        value = (self.options or {}).get(option) or 0
        if type(value) not in (int, float):
            invalid(f"options.{option}", f"`options.{option}` must be a number.")
        return max(int(value), 0)

    def _options(self) -> tuple[Json, list[str]]:
        """The sampling options, and the names of those that have no effect here or in Ollama."""
        sampling, ignored = {}, []
        for name, value in (self.options or {}).items():
            if value is None or name in ("num_ctx", "num_predict"):
                continue
            if name in _SAMPLING:
                sampling[name] = value
            elif name in _PLANNED:
                default, instead = _PLANNED[name]
                if value != default:
                    refuse(f"options.{name}", f"`options.{name}` in a request: {instead}")
            elif _OPTION_NAME.fullmatch(name):
                ignored.append(f"options.{name}")
        return sampling, ignored[:_MOST_NAMED]


class Generation(OllamaRequest, kw_only=True):
    stream: bool | None = None
    format: Literal["", "json"] | Json | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    truncate: bool | None = None
    shift: bool | None = None

    @property
    def streamed(self) -> bool:
        return self.stream is not False

    def _translation(self, api: apis.Api, fields: Json) -> Translation:
        request, ignored = self._options()
        request |= {"model": self.model, "stream": self.streamed, **fields}
        if self.streamed:
            request["stream_options"] = {"include_usage": True}
        if limit := self._count("num_predict"):
            request[api.output_limits[0]] = limit
        if "repeat_penalty" in request:
            request["repetition_penalty"] = request["repeat_penalty"]  # vLLM's name for it.
        if request.get("seed") == -1:
            del request["seed"]
        if self.format:
            schema = {"type": "object"} if self.format == "json" else self.format
            described = {"name": "output", "schema": schema}
            request["response_format"] = {"type": "json_schema", "json_schema": described}
            if not api.templated:  # llama.cpp reads `response_format` only in a chat.
                request["json_schema"] = schema
        if self.logprobs:
            if not api.templated:
                refuse("logprobs", "`logprobs` with `raw` or `suffix`")
            request |= {"logprobs": True, "top_logprobs": self.top_logprobs or 0}
        if self.think is not None and api.templated:
            request["chat_template_kwargs"] = {"enable_thinking": bool(self.think)}
            if isinstance(self.think, str):
                request["reasoning_effort"] = "high" if self.think == "max" else self.think
        ignored += [name for name in ("truncate", "shift") if getattr(self, name)]
        return Translation(api, request, ignored)


class _Function(Struct):
    name: str
    arguments: Json | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class Chat(Generation, kw_only=True):
    input_field = "messages"
    messages: list[_Message] | None = None
    tools: list[Json] | None = None

    def translate(self) -> Translation:
        fields = {"messages": _messages(self.messages or [])}
        if self.tools:
            fields["tools"] = [
                tool | {"type": tool.get("type") or "function"} for tool in self.tools
            ]
        return self._translation(apis.CHAT, fields)


class Generate(Generation, kw_only=True):
    input_field = "prompt"
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    context: list[int] | None = None
    raw: bool | None = None
    images: list[str] | None = None

    def translate(self) -> Translation:
        if self.context:
            refuse("context", "`context`; send the conversation to /api/chat")
        if self.template and not _BARE_TEMPLATE.fullmatch(self.template):
            refuse("template", "`template`; fill it in yourself, and send `raw: true`")
        if not (self.raw or self.template or self.suffix):
            system = [_Message("system", self.system)] if self.system else []
            messages = _messages([*system, _Message("user", self.prompt, images=self.images)])
            return self._translation(apis.CHAT, {"messages": messages})
        if self.images:
            refuse("images", "`images` with `raw` or `suffix`")
        if self.raw and self.system:
            invalid("system", "A `raw` prompt takes no `system`.")
        if self.raw or self.template:
            return self._translation(apis.COMPLETIONS, {"prompt": self.prompt})
        around = {"input_prefix": self.prompt, "input_suffix": self.suffix}
        return self._translation(apis.INFILL, around)


class Embed(OllamaRequest, kw_only=True):
    input_field = "input"
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: int | None = None

    def translate(self) -> Translation:
        request: Json = {"model": self.model, "input": self.input}
        if self.truncate is not False:
            request["truncate"] = True
        if self.dimensions:
            request["dimensions"] = self.dimensions
        return Translation(apis.EMBEDDINGS, request, self._options()[1])


class Embeddings(OllamaRequest, kw_only=True):
    """The older route, which takes one text and never cuts it."""

    input_field = "prompt"
    prompt: str | None = None

    def translate(self) -> Translation:
        request = {"model": self.model, "input": self.prompt}
        return Translation(apis.EMBEDDINGS, request, self._options()[1])


def _messages(given: list[_Message]) -> list[Json]:
    """Ollama's clients pair a tool's result with its call by name or order. Engines need ids."""
    messages, calls_made = [], 0
    unanswered: dict[str, str] = {}
    for each in given:
        message: Json = {"role": each.role.lower(), "content": _content(each)}
        if each.thinking:
            message["reasoning_content"] = each.thinking
        if each.tool_calls:
            unanswered, message["tool_calls"] = {}, []
            for call in each.tool_calls:
                calls_made += 1
                # Mistral's templates take only ids of nine letters and digits.
                id, name = call.id or f"call{calls_made:05}", call.function.name
                arguments = msgspec.json.encode(call.function.arguments or {}).decode()
                function = {"name": name, "arguments": arguments}
                message["tool_calls"].append({"id": id, "type": "function", "function": function})
                unanswered[id] = name
        if message["role"] == "tool":
            named = (id for id, name in unanswered.items() if each.tool_name in (None, "", name))
            id = message["tool_call_id"] = each.tool_call_id or next(named, "call00000")
            if tool := unanswered.pop(id, each.tool_name):
                message["name"] = tool
        messages.append(message)
    return messages


def _content(message: _Message) -> str | list[Json]:
    """Engines tell an image's format from its bytes, whatever type the URL gives."""
    if not message.images:
        return message.content or ""
    urls = ({"url": f"data:image/png;base64,{image}"} for image in message.images)
    images: list[Json] = [{"type": "image_url", "image_url": url} for url in urls]
    return [*images, {"type": "text", "text": message.content or ""}]
