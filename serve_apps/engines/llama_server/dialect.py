"""What llama.cpp would pass over in silence: put in its own terms, or refused by name."""

from typing import Any

from serve_apps.engines.interface import Unsupported


def translated(route: str, request: dict[str, Any]) -> dict[str, Any] | None:
    """None if the request can go as it came."""
    if route == "/v1/responses" and (kind := _at(request, "text", "format", "type")):
        form = {"type": kind, "json_schema": _at(request, "text", "format")}
        request = request | {"response_format": form}
        return _with_tools(request, anthropic=False) or request
    anthropic = route == "/v1/messages"
    if anthropic and (request.get("output_format") or _at(request, "output_config", "format")):
        raise Unsupported(
            "llama.cpp does not support `output_config.format` in /v1/messages. "
            "Use a tool, or `response_format` in /v1/chat/completions."
        )
    return _with_tools(request, anthropic)


def _with_tools(request: dict[str, Any], anthropic: bool) -> dict[str, Any] | None:
    tools, choice = request.get("tools"), request.get("tool_choice")
    if not isinstance(tools, list):
        return None
    for tool in tools:
        if (kind := _at(tool, "type")) not in (None, "custom" if anthropic else "function"):
            raise Unsupported(f"llama.cpp does not support tools of type {str(kind)[:60]!r}.")
    kind = _at(choice, "type")
    if not isinstance(choice, dict) or (anthropic and kind in ("auto", "any")):
        return None
    if anthropic and kind == "none":
        return {key: value for key, value in request.items() if key not in ("tools", "tool_choice")}
    # It cannot be told which tool to call, so it is offered that one alone.
    chosen = [tool for tool in tools if _name(tool) and _name(tool) == _name(choice)]
    if not chosen:
        raise Unsupported("llama.cpp supports a `tool_choice` object only if it names a tool.")
    return request | {"tools": chosen, "tool_choice": {"type": "any"} if anthropic else "required"}


def _name(named: object) -> object:
    return _at(named, "function", "name") or _at(named, "name")


def _at(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
