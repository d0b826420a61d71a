"""Refuses text that cannot fit a model's context, before any engine is loaded or called.

An engine needs up to 130 times a text's size in RAM to tokenize it, and only then refuses it.
"""

import asyncio
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec

from fit.engines import BUILT_IN
from fit.planner.sizing import DEFAULT_BAND, context_band
from fit.units import KiB, format_size
from placement.config.catalogue import ModelSpec
from placement.config.catalogue.schema import MEDIA_TASKS
from placement.errors import ModelError
from placement.models.store.inspection import Parts
from placement.models.store.metadata import read_vocabulary, vocabulary_file
from placement.models.store.sources import SourceFile, UnusableError
from serve_apps.apis import APIS, Api, Json
from serve_apps.calls import ApiError, Call, inputs_of
from serve_apps.gateway.requests.fields import asks_for_truncation
from serve_apps.gateway.requests.token_floor import Floor, floor_of

WARM_BYTES_PER_TOKEN = 6
"""Text up to this many bytes per token of context may well fit, so a ready engine judges it."""
SMALL_BYTES = 512
SPARE_BYTES, SPARE_BYTES_PER_TOKEN = 256 * KiB, 16
"""The size limit, fixed plus per token of context, on text whose tokens cannot be predicted."""
LONGEST_TOKEN_BYTES = 256
LONGEST_RUN = 65_536
_RUN = re.compile(rf"(?<!\s)\s{{{LONGEST_RUN}}}|(?<!\S)\S{{{LONGEST_RUN}}}")
"""Megabytes of spaces or dashes can fit a context, and a tokenizer takes them as one word."""
VOCABULARIES_KEPT = 16
_VALUE_BYTES = 8
"""The size that is counted for a number, an array or an object."""
_NAME_BYTES = 32
_MEDIA = frozenset(
    "image image_url input_audio audio_url input_video video_url multimodal_data".split()  # noqa: SIM905
)
_SHOWN = frozenset({"content", "text", "output", "function", "description", "prompt_string"})
"""The keys whose text a chat template is sure to show. It may drop reasoning, names and schemas."""
_CALLS = re.compile(rb'"(?:tool_calls|tool_use|function_call)"')
_DATA = ("input", "arguments")
"""Keys that hold a tool's input. The keys within are the user's, and never mean media."""

_threads = ThreadPoolExecutor(8, "lengths")
"""Separate from the event loop's thread pool, since reading a header may wait for the Hub."""


async def refuse_too_long(call: Call, spec: ModelSpec, loaded_context: int = 0) -> None:
    """Raise `ApiError` if the text cannot fit. `loaded_context` is a ready instance's, or 0."""
    skip_bytes = WARM_BYTES_PER_TOKEN * loaded_context or SMALL_BYTES
    if len(call.body) > skip_bytes and APIS[call.path].task not in MEDIA_TASKS:
        await asyncio.get_running_loop().run_in_executor(_threads, _check, call, spec, skip_bytes)


async def full_context(spec: ModelSpec) -> int:
    loop = asyncio.get_running_loop()
    return (await loop.run_in_executor(_threads, _context_and_vocabulary, spec))[0]


@dataclass(slots=True)
class _PromptText:
    calls_tools: bool = False
    shown: list[str] = field(default_factory=list)
    """The text that is certain to reach the prompt."""
    tokens: int = 0
    """The number of tokens that were sent as ids."""
    other_bytes: int = 0
    """The size of everything else, except images, audio and video."""

    @property
    def shown_bytes(self) -> int:
        return sum(map(_size, self.shown))

    def add_plain(self, value: object) -> None:
        """Add an untemplated prompt: a string, or a list of strings and token ids."""
        for item in value if type(value) is list else [value]:
            if type(item) is str:
                self.shown.append(item)
            elif type(item) is int:
                self.tokens += 1
            else:
                self.add_structured(item, shown=True)

    def add_structured(self, value: Any, shown: bool, data: bool = False) -> None:
        if type(value) is str:
            # Templates trim messages, and drop the reasoning that an earlier answer began with.
            kept = value.rpartition("</think>")[2].strip() if shown else ""
            self.shown.append(kept)
            self.other_bytes += _size(value) - _size(kept)
            return
        self.other_bytes += _VALUE_BYTES
        if type(value) is list:
            for item in value:
                self.add_structured(item, shown, data)
        elif type(value) is dict:
            shown = shown and not self._may_be_dropped(value)
            for key, child in value.items():
                if data or not _is_media(value, key):
                    self.other_bytes += len(key) if data or len(key) > _NAME_BYTES else 0
                    self.add_structured(child, shown and key in _SHOWN, data or key in _DATA)

    def _may_be_dropped(self, part: Json) -> bool:
        """Some templates drop what the model said while it called a tool."""
        answer = self.calls_tools and part.get("role") == "assistant"
        return answer or bool(part.get("defer_loading")) or part.get("type") == "reasoning"


def _is_media(parent: Json, key: str) -> bool:
    return key in _MEDIA or (key == "data" and parent.get("type") == "base64")


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _texts(api: Api, call: Call) -> tuple[_PromptText, list[_PromptText]]:
    """Split a request into the text that all its prompts share, and the text of each."""
    request, each = call.request, []
    common = _PromptText(calls_tools=api.templated and bool(_CALLS.search(call.body)))
    for key, value in request.items():
        if key in api.prompt and api.templated:
            common.add_structured(value, shown=key != "tools" or _offers_tools(request))
        elif key in api.prompt:
            common.add_plain(value)
        elif key != api.many:
            common.other_bytes += len(key) + len(msgspec.json.encode(value))
    for value in inputs_of(api, request):
        each.append(_PromptText())
        each[-1].add_plain(value)
    return common, each or [_PromptText()]


def _offers_tools(request: Json) -> bool:
    """Whether all tools reach the prompt. Another `tool_choice` may show one tool or none."""
    return request.get("tool_choice", "auto") in ("auto", "required", {"type": "auto"})


def _check(call: Call, spec: ModelSpec, skip_bytes: int) -> None:
    api = APIS[call.path]
    common, each = _texts(api, call)
    other_bytes = common.other_bytes + sum(text.other_bytes for text in each)
    shared_bytes = common.shown_bytes
    sizes = [shared_bytes + text.shown_bytes + common.tokens + text.tokens for text in each]
    if max(sizes) <= skip_bytes and other_bytes <= SPARE_BYTES:
        return
    context, file = _context_and_vocabulary(spec)
    spare_bytes = SPARE_BYTES + SPARE_BYTES_PER_TOKEN * context
    cut = asks_for_truncation(call.request) or call.request.get("truncation") == "auto"
    free_bytes = context if api.must_fit and not cut else spare_bytes
    for index, (text, size) in enumerate(zip(each, sizes, strict=True)):
        if size <= free_bytes:
            continue
        floor, byte_level = _floor(file)
        tokens = common.tokens + text.tokens
        tokens += floor("".join(common.shown + text.shown), context) if floor else 0
        if (tokens := max(tokens, size // LONGEST_TOKEN_BYTES if not floor else 0)) > context:
            which = f"Input {index} of `{api.many}`" if len(each) > 1 else "The prompt"
            message = (
                f"{which} is too long: it has at least {tokens:,} tokens, and the maximum context "
                f"length of {call.model} is {context:,}."
            )
            details = {"n_prompt_tokens": tokens, "n_ctx": context}
            raise ApiError("context_length_exceeded", message, details)
        if floor and not byte_level and size > spare_bytes:
            raise _too_large("An input", call.model, spare_bytes)
        if size > spare_bytes and any(map(_RUN.search, common.shown + text.shown)):
            what = f"A text with an unbroken run of {LONGEST_RUN:,} characters"
            raise _too_large(what, call.model, spare_bytes)
    if other_bytes > spare_bytes:
        what = "The request, without its media and its messages' text,"
        raise _too_large(what, call.model, spare_bytes)


def _too_large(what: str, model: str, limit: int) -> ApiError:
    return ApiError("request_too_large", f"{what} is over {model}'s limit of {format_size(limit)}.")


def _context_and_vocabulary(spec: ModelSpec) -> tuple[int, SourceFile | None]:
    """The largest context that the model is ever given, and the file that lists its tokens.

    If this node cannot read the model, the node that runs it checks again.
    """
    contexts, file = [], None
    with contextlib.suppress(ModelError):
        parts = Parts(spec)
        file = vocabulary_file(parts.main)
        for engine in () if spec.memory else BUILT_IN:
            with contextlib.suppress(UnusableError):
                contexts.append(context_band(parts.shape(engine), spec.rules)[1])
    unread = spec.context.max or max(DEFAULT_BAND[1], spec.context.min or 0)
    return max(contexts, default=unread), file


def _floor(file: SourceFile | None) -> tuple[Floor | None, bool]:
    """The token counter, and whether it is byte-level: only then do tokens bound a text's size."""
    try:
        return _read_floor(file) if file else (None, False)
    except (ModelError, OSError):
        return None, False


@lru_cache(maxsize=VOCABULARIES_KEPT)
def _read_floor(file: SourceFile) -> tuple[Floor, bool]:
    vocabulary = read_vocabulary(file)
    return floor_of(vocabulary), vocabulary.kind == "bytes"
