"""Adapts requests to llama.cpp: a field that it would silently ignore is translated or refused."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from serve_apps import apis
from serve_apps.apis import APIS, Api, at, objects, tool_name
from serve_apps.engines.interface import EngineOrder, Unsupported
from serve_apps.engines.llama_cpp.word_pieces import WordPieces
from serve_apps.engines.request_checks import check_media, refuse_other_task, refuse_tools

Request = dict[str, Any]
_ITEMS = (None, "message", "function_call", "function_call_output", "reasoning")


class Dialect:
    def __init__(self, order: EngineOrder) -> None:
        self._order = order
        self._template: Mapping[str, object] = {}
        self._word_pieces = WordPieces(order.files.path)

    def learn(self, props: object) -> None:
        """Record what the chat template supports, from the engine's reply to /props."""
        self._template = at(props, "chat_template_caps") or {}

    def adapt(self, route: str, request: Request) -> Request | None:
        """Return a changed copy of the request, or None if it needs no change."""
        api = APIS[route]
        refuse_other_task(self._order, route)
        if self._order.files.projector:
            check_media(request)
        if api is apis.EMBEDDINGS:
            inputs = self._word_pieces.exact(request.get("input"))
            return request | {"input": inputs} if inputs else None
        if api is apis.TOKENIZE:
            return self._tokenize(request)
        changes = _CHANGES[route](request) if route in _CHANGES else {}
        if api is apis.RERANK:
            for key in request.keys() & {"query", "documents", "texts"}:
                if (exact := self._word_pieces.respelled(request[key])) != request[key]:
                    changes[key] = exact
        if api.templated:
            changes |= self._tools(api, request)
        return request | changes if changes else None

    def _tokenize(self, request: Request) -> Request:
        """Also accept vLLM's `prompt` field. llama.cpp returns token ids in `content` as given."""
        content = request.get("content", request.get("prompt"))
        encoder = self._order.files.shape.encoder
        if encoder and isinstance(content, str) and (exact := self._word_pieces.exact(content)):
            content = exact[0] if request.get("add_special") else exact[0][1:-1]
        return request | {"content": content}

    def _tools(self, api: Api, request: Request) -> Request:
        anthropic = api is apis.MESSAGES or api is apis.COUNT_TOKENS
        tools, choice = objects(request.get("tools")), request.get("tool_choice")
        kind = at(choice, "type")
        if not tools or choice == "none":
            return {}
        if anthropic and kind == "none":
            return {"tools": [], "tool_choice": {"type": "auto"}}
        for tool in tools:
            if (type_ := tool.get("type")) not in (None, "custom" if anthropic else "function"):
                _refuse(f"tools of type {str(type_)[:60]!r}")
        if self._template.get("supports_tools") is False:
            refuse_tools(self._order)
        if at(choice, "disable_parallel_tool_use") and self._template.get(
            "supports_parallel_tool_calls"
        ):
            _refuse("`disable_parallel_tool_use`; use `parallel_tool_calls` in a chat completion")
        if not isinstance(choice, dict) or (anthropic and kind in ("auto", "any")):
            return {}
        # llama.cpp cannot be forced to call a named tool, so offer it only that tool.
        chosen = [tool for tool in tools if (name := tool_name(tool)) and name == tool_name(choice)]
        if not chosen:
            _refuse("a `tool_choice` object that names none of `tools`")
        return {"tools": chosen, "tool_choice": {"type": "any"} if anthropic else "required"}


def _chat(request: Request) -> Request:
    """llama.cpp returns `logprobs` only if at least one alternative is requested too."""
    if request.get("top_logprobs") != 0:
        return {}
    return {"top_logprobs": 1 if request.get("logprobs") else None}


def _completions(request: Request) -> Request:
    for name in ("echo", "suffix"):
        if request.get(name):
            _refuse(f"`{name}`")
    return {"n_probs": 1} if type(count := request.get("logprobs")) is int and not count else {}


def _responses(request: Request) -> Request:
    if request.get("top_logprobs") or "logprobs" in str(request.get("include")):
        _refuse("`top_logprobs`, or logprobs in `include`, in /v1/responses")
    changes = _chat(request)
    if kind := at(request, "text", "format", "type"):
        changes["response_format"] = {"type": kind, "json_schema": request["text"]["format"]}
    items, kept = objects(request.get("input")), []
    for item in items:
        if (kind := item.get("type")) not in _ITEMS or not (kind or "role" in item):
            _refuse(f"`input` items of type {str(kind or 'item_reference')[:60]!r}")
        if kind is None and item["role"] == "assistant":
            kept.append(item | {"type": "message"})
        elif kind != "reasoning" or item.get("content"):
            # A reasoning item without content is another server's opaque state, so it is dropped.
            kept.append(item)
    return changes if kept == items else changes | {"input": kept}


def _messages(request: Request) -> Request:
    if request.get("output_format") or at(request, "output_config", "format"):
        _refuse(
            "`output_config.format` in /v1/messages. "
            "Use a tool, or `response_format` in /v1/chat/completions"
        )
    changes: Request = {}
    template: Request = {}
    if effort := at(request, "output_config", "effort"):
        template["reasoning_effort"] = effort
    if thinking := at(request, "thinking", "type"):
        template["enable_thinking"] = thinking != "disabled"
    if template and isinstance(given := request.get("chat_template_kwargs", {}), dict):
        changes["chat_template_kwargs"] = template | given
    messages = objects(request.get("messages"))
    kept = [part for message in messages for part in _split_tool_results(message)]
    return changes if kept == messages else changes | {"messages": kept}


def _split_tool_results(message: Request) -> list[Request]:
    """Split tool results from the text after them, which llama.cpp would otherwise put first."""
    blocks = objects(message.get("content"))
    kinds = [block.get("type") for block in blocks]
    if "tool_addition" in kinds or "tool_removal" in kinds:
        _refuse("`tool_addition` or `tool_removal`")
    if kinds.count("tool_result") in (0, len(kinds)):
        return [message]
    results = [block for block in blocks if block.get("type") == "tool_result"]
    rest = [block for block in blocks if block.get("type") != "tool_result"]
    return [message | {"content": results}, message | {"content": rest}]


def _rerank(request: Request) -> Request:
    """Check the images too: llama.cpp fetches an `image` URL here even without a projector."""
    if request.get("max_tokens_per_doc"):
        _refuse("`max_tokens_per_doc`")
    given = objects([request.get("query")]) + objects(
        request.get("documents", request.get("texts"))
    )
    check_media({"type": "image", "images": [each.get("image") for each in given]})
    return {}


_CHANGES: dict[str, Callable[[Request], Request]] = {
    apis.CHAT.path: _chat,
    apis.COMPLETIONS.path: _completions,
    apis.RESPONSES.path: _responses,
    apis.MESSAGES.path: _messages,
    apis.COUNT_TOKENS.path: _messages,
    apis.RERANK.path: _rerank,
}


def _refuse(what: str) -> NoReturn:
    raise Unsupported(f"llama.cpp does not support {what}.")
