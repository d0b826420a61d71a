"""The HTTP routes that are relayed to an engine, and the request fields that Roost acts on.

A field that is not named here is passed on. What only one engine lacks is refused by that engine's
adapter. A test checks that every field of the OpenAI and Anthropic references has been considered.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from placement.config.catalogue.schema import Task

Json = dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Api:
    path: str
    """The path that is called on the engine."""
    task: Task | None = "generate"
    """The task that the model must have; None if any model will do."""
    needs: tuple[str, ...]
    """A request must have at least one of these fields."""
    prompt: tuple[str, ...] = ()
    """The fields whose text goes into every prompt."""
    many: str = ""
    """The field that may list several inputs, each of which has a context to itself."""
    max_inputs: int = 2048
    form: bool = False
    """The request uploads a file, and so may come as `multipart/form-data`."""
    templated: bool = False
    """The engine builds the prompt with the model's chat template."""
    must_fit: bool = True
    """False if text that is longer than the context is counted or cut instead of refused."""
    output_limits: tuple[str, ...] = ()
    """The fields that bound the output; none if nothing is generated."""
    ignored: tuple[str, ...] = ()
    """Fields that clients send by default and no engine uses. `x-roost-ignored` names them."""
    refused: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """Fields that no engine supports, each with the non-empty values that are still accepted."""


CHAT = Api(
    path="/v1/chat/completions",
    needs=("messages",),
    prompt=("messages", "tools"),
    templated=True,
    output_limits=("max_tokens", "max_completion_tokens", "n_predict"),
    ignored=("verbosity",),
    refused={
        "audio": (),
        "function_call": ("none", "auto"),
        "functions": (),
        "modalities": (["text"],),
        "moderation": (),
        "web_search_options": (),
    },
)
COMPLETIONS = Api(
    path="/v1/completions",
    needs=("prompt",),
    prompt=("suffix",),
    many="prompt",
    output_limits=("max_tokens", "n_predict"),
    refused={"best_of": (1,)},
)
RESPONSES = Api(
    path="/v1/responses",
    needs=("input",),
    prompt=("instructions", "input", "tools"),
    templated=True,
    output_limits=("max_output_tokens",),
    ignored=(
        "context_management",
        "image",
        "text.verbosity",
        "reasoning.mode",
        "reasoning.context",
    ),
    refused={
        "background": (),
        "background_options": (),
        "conversation": (),
        "moderation": (),
        "previous_response_id": (),
        "prompt": (),
        "prompt_cache_options.prewarm": (),
    },
)
MESSAGES = Api(
    path="/v1/messages",
    needs=("messages",),
    prompt=("system", "messages", "tools"),
    templated=True,
    output_limits=("max_tokens",),
    ignored=("context_management", "fallbacks", "output_config.task_budget"),
    refused={
        "compaction": (),
        "container": (),
        "mcp_servers": (),
        "resumption": ({"type": "disabled"},),
        "thread": (),
    },
)
EMBEDDINGS = Api(path="/v1/embeddings", task="embed", needs=("input",), many="input")
RERANK = Api(
    path="/v1/rerank",
    task="rerank",
    needs=("query",),
    prompt=("query",),
    many="documents",
    max_inputs=10_000,
    refused={"max_chunks_per_doc": (1,), "rank_fields": (["text"],)},
)
COUNT_TOKENS = replace(MESSAGES, path="/v1/messages/count_tokens", must_fit=False, output_limits=())
TOKENIZE = Api(
    path="/tokenize",
    task=None,
    needs=("content", "prompt"),
    prompt=("content", "prompt"),
    must_fit=False,
)
COMPLETION = Api(
    path="/completion",
    needs=("prompt",),
    many="prompt",
    output_limits=("n_predict", "max_tokens"),
)
INFILL = Api(
    path="/infill",
    needs=("input_prefix",),
    prompt=("input_prefix", "input_suffix", "input_extra", "prompt"),
    must_fit=False,
    output_limits=("n_predict", "max_tokens"),
)
_MEDIA = (
    Api(path="/v1/audio/transcriptions", task="transcribe", needs=("model",), form=True),
    Api(path="/v1/audio/translations", task="transcribe", needs=("model",), form=True),
    Api(path="/v1/audio/speech", task="speak", needs=("input",)),
    Api(path="/v1/images/generations", task="image", needs=("prompt",)),
    Api(path="/v1/images/edits", task="image", needs=("model",), form=True),
    Api(path="/v1/images/variations", task="image", needs=("model",), form=True),
)

_MAIN = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS, RERANK, *_MEDIA)
APIS = {api.path: api for api in (*_MAIN, COUNT_TOKENS, TOKENIZE, COMPLETION, INFILL)} | {
    "/rerank": RERANK,
    "/v2/rerank": RERANK,
}
"""Every relayed route, by the path that a client calls. The gateway serves each with POST."""


def at(value: object, *keys: str) -> Any:
    """`value[keys[0]][keys[1]]...`, or None if a key is missing or a level is not an object."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def objects(value: object) -> list[Json]:
    """The JSON objects in a list. Anything else is skipped, and left for the engine to refuse."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def tool_name(tool: object) -> object:
    """The name in a tool or a `tool_choice`, in OpenAI's format or Anthropic's."""
    return at(tool, "function", "name") or at(tool, "name")
