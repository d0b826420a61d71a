"""Checks and defaults for a request's fields that apply to every engine, before any load."""

from placement.config.catalogue import ModelSpec
from placement.config.catalogue.schema import MEDIA_TASKS
from serve_apps.apis import CHAT, EMBEDDINGS, MESSAGES, RERANK, RESPONSES, Api, Json, at, objects
from serve_apps.calls import ApiError, inputs_of
from serve_apps.gateway.errors import invalid, refuse

MAX_CHOICES = 128
_STRUCTURE = frozenset(
    """
    content format function image_url json_schema messages output output_config reasoning
    response_format stream_options system text thinking tool_calls tool_choice tools
    """.split()  # noqa: SIM905
)
"""Keys under which nulls are dropped too. In a schema or a tool's input, a null is user data."""
_TOP_STRUCTURE = _STRUCTURE - {"json_schema"} | {"input"}
_EMPTY: tuple[object, ...] = (None, False, "", [])
_LANGCHAIN = (
    "`input` holds token ids, which mean something only to the tokenizer that made them. Send "
    "text: in LangChain, set `check_embedding_ctx_length=False` on OpenAIEmbeddings. If they are "
    "this model's own ids, set `token_input: true` on it in models.yaml."
)


def drop_nulls(value: Json, structure: frozenset[str] = _TOP_STRUCTURE) -> bool:
    """Remove nulls, which mean "not given", except a message's `content`. True if any was."""
    nulls = [k for k, v in value.items() if v is None and not (k == "content" and "role" in value)]
    for key in nulls:
        del value[key]
    dropped = bool(nulls)
    for key in structure.intersection(value):
        child = value[key]
        for inner in [child] if type(child) is dict else objects(child):
            dropped |= drop_nulls(inner, _STRUCTURE)
    return dropped


def check_fields(api: Api, request: Json, spec: ModelSpec) -> list[str]:
    """Raise `ApiError` for a bad or unsupported field. Returns the fields that are ignored."""
    if all(request.get(key) in (None, []) for key in api.needs):
        invalid(api.needs[0], f"{api.path} needs `{api.needs[0]}`.")
    if api.task in MEDIA_TASKS and not (spec.memory and spec.task in ("auto", api.task)):
        refuse("model", f"{api.path} for this model. It takes one with `task: {api.task}`")
    for name, harmless in api.refused.items():
        value = at(request, *name.split(".")) if "." in name else request.get(name)
        if value not in _EMPTY and value not in harmless:
            refuse(name)
    if api.many and (count := len(inputs_of(api, request))) > api.max_inputs:
        message = f"`{api.many}` has {count:,} inputs, and the limit is {api.max_inputs:,}."
        raise ApiError("request_too_large", message, {"param": api.many})
    for name in ("n", "n_cmpl"):
        if type(choices := request.get(name, 1)) is not int or not 1 <= choices <= MAX_CHOICES:
            invalid(name, f"`{name}` must be a whole number from 1 to {MAX_CHOICES}.")
    if api is CHAT:
        _check_messages(request["messages"])
    elif api is EMBEDDINGS:
        _check_embeddings(request, spec)
    elif api is RERANK:
        _check_count(request, "top_n", least=0)
    return [name for name in api.ignored if at(request, *name.split("."))]


def asks_for_truncation(request: Json) -> bool:
    return bool(request.get("truncate") or request.get("truncate_prompt_tokens"))


def _check_messages(messages: object) -> None:
    for message in objects(messages):
        if message.get("function_call") or message.get("role") == "function":
            refuse("messages", "`function_call` or the role `function`; use `tool_calls`")
        if message.get("audio"):
            refuse("messages", "a message's `audio`")
        if type(content := message.get("content")) is list:
            for part in objects(content):
                if part.get("type") == "file":
                    refuse("messages", "content of type `file`")


def _check_embeddings(request: Json, spec: ModelSpec) -> None:
    inputs = inputs_of(EMBEDDINGS, request)
    if not spec.token_input and any(
        type(each) is list and any(type(item) is int for item in each) for each in inputs
    ):
        raise ApiError("unsupported", _LANGCHAIN, {"param": "input"})
    if request.get("encoding_format", "float") not in ("float", "base64"):
        invalid("encoding_format", "`encoding_format` must be float or base64.")
    _check_count(request, "dimensions", least=1)
    _check_count(request, "truncate_prompt_tokens", least=-1)


def _check_count(request: Json, name: str, least: int) -> None:
    if type(count := request.get(name, least)) is not int or count < least:
        invalid(name, f"`{name}` must be a whole number, at least {least}.")


def add_defaults(api: Api, request: Json, spec: ModelSpec) -> bool:
    """Add the model's `system` and `stop` to a request that has none. True if it changed."""
    stop = "stop_sequences" if api is MESSAGES else "stop"
    stops = bool(spec.stop and api.output_limits) and stop not in request
    if stops:
        request[stop] = list(spec.stop)
    return (bool(spec.system and api.templated) and _add_system(api, request, spec.system)) or stops


def _add_system(api: Api, request: Json, system: str) -> bool:
    """As in Ollama, a system message overrides the model's only if it is the first message."""
    key = "instructions" if api is RESPONSES else "system"
    messages = request.get("input" if api is RESPONSES else "messages")
    messages = messages if isinstance(messages, list) else []
    if messages and at(messages[0], "role") in ("system", "developer"):
        return False
    if api is not CHAT:
        lacking = key not in request
        request.setdefault(key, system)
        return lacking
    if messages:
        messages.insert(0, {"role": "system", "content": system})
    return True
