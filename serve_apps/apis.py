"""The routes that reach an engine, and what becomes of each field of their requests.

Every field of the OpenAI and Anthropic references is listed here. Any other field is an engine's
own, and is passed on. What only one engine lacks is refused by that engine's adapter.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from placement.config.catalogue.schema import Task


@dataclass(frozen=True, slots=True, kw_only=True)
class Api:
    path: str
    """The engine's route."""
    task: Task | None = "generate"
    """None if any model answers it."""
    needs: tuple[str, ...]
    """A request must give one of these."""
    prompt: tuple[str, ...]
    """The fields whose text goes into every prompt."""
    many: str = ""
    """The field that may list several inputs, each of which has a context to itself."""
    max_inputs: int = 2048
    form: bool = False
    """It uploads a file, and so may come as `multipart/form-data`."""
    templated: bool = False
    """A chat template makes the prompt."""
    must_fit: bool = True
    """False if text past the context is counted or cut, and not refused."""
    output_limits: tuple[str, ...] = ()
    """The fields that bound the output; none if nothing is generated."""
    honoured: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()
    """Labels, and wishes about caching, billing or speed, on which no answer depends."""
    ignored: tuple[str, ...] = ()
    """Advice that clients send unasked and no engine takes. The reply names it in a header."""
    refused: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """What no engine does, each with the values that ask for nothing, beside the empty ones."""


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_SAMPLING = "stream stream_options temperature top_p"
_CHOICES = "frequency_penalty logit_bias logprobs n presence_penalty seed stop"
_HINTS = """
    metadata prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier
    service_tier store user
"""

CHAT = Api(
    path="/v1/chat/completions",
    needs=("messages",),
    prompt=("messages", "tools"),
    templated=True,
    output_limits=("max_tokens", "max_completion_tokens", "n_predict"),
    honoured=_words(f"""
        {_SAMPLING} {_CHOICES} parallel_tool_calls reasoning_effort response_format tool_choice
        top_logprobs
    """),
    hints=_words(f"{_HINTS} prediction"),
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
    honoured=_words(f"{_SAMPLING} {_CHOICES} echo"),
    hints=("user",),
    refused={"best_of": (1,)},
)
RESPONSES = Api(
    path="/v1/responses",
    needs=("input",),
    prompt=("instructions", "input", "tools"),
    templated=True,
    output_limits=("max_output_tokens",),
    honoured=_words(f"""
        {_SAMPLING} include parallel_tool_calls reasoning text tool_choice top_logprobs truncation
    """),
    # `max_tool_calls` bounds the calls of hosted tools, and none is ever called.
    hints=_words(f"{_HINTS} access_programs max_tool_calls storage_routing"),
    ignored=_words("context_management image text.verbosity reasoning.mode reasoning.context"),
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
    honoured=_words("output_config stop_sequences stream thinking tool_choice"),
    hints=_words("""
        betas billing_policy cache_control diagnostics fallback_credit_token inference_geo metadata
        server_timeout_minutes service_tier speed user_profile_id workspace_id
    """),
    ignored=_words("context_management fallbacks output_config.task_budget"),
    refused={
        "compaction": (),
        "container": (),
        "mcp_servers": (),
        "resumption": ({"type": "disabled"},),
        "thread": (),
    },
)
EMBEDDINGS = Api(
    path="/v1/embeddings",
    task="embed",
    needs=("input",),
    prompt=(),
    many="input",
    honoured=_words("dimensions encoding_format truncate truncate_prompt_tokens truncation_side"),
    hints=("user",),
)
RERANK = Api(
    path="/v1/rerank",
    task="rerank",
    needs=("query",),
    prompt=("query",),
    many="documents",
    max_inputs=10_000,
    honoured=("return_documents", "top_n"),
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
    prompt=(),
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
    Api(path="/v1/audio/transcriptions", task="transcribe", needs=("model",), prompt=(), form=True),
    Api(path="/v1/audio/translations", task="transcribe", needs=("model",), prompt=(), form=True),
    Api(path="/v1/audio/speech", task="speak", needs=("input",), prompt=()),
    Api(path="/v1/images/generations", task="image", needs=("prompt",), prompt=()),
    Api(path="/v1/images/edits", task="image", needs=("model",), prompt=(), form=True),
    Api(path="/v1/images/variations", task="image", needs=("model",), prompt=(), form=True),
)

_OWN = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS, RERANK, *_MEDIA)
APIS = {api.path: api for api in (*_OWN, COUNT_TOKENS, TOKENIZE, COMPLETION, INFILL)} | {
    "/rerank": RERANK,
    "/v2/rerank": RERANK,
}
"""By the path that a client calls."""


def at(value: object, *keys: str) -> Any:
    """What a request holds under these keys, each within the last; None if it has another shape."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def objects(value: object) -> list[dict[str, Any]]:
    """The objects in a list. A value of another shape is left for the engine to refuse."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def tool_name(tool: object) -> object:
    """Of a tool or a `tool_choice`, in any dialect."""
    return at(tool, "function", "name") or at(tool, "name")
