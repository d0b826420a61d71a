"""OpenAI's ways of offering tools, brought down to the list of functions that engines know."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from serve_apps.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Api, at, objects, tool_name
from serve_apps.gateway.requests.fields import invalid, refuse

_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation")
"""How the types of the tools that OpenAI's own servers run begin."""
# Generated text cannot match, because a quote inside a JSON string follows a backslash.
_NAME = re.compile(rb'"name": ?("[^"\\]*")')


@dataclass(slots=True)
class Tools:
    changed: bool = False
    left_out: list[str] = field(default_factory=list)
    origins: dict[bytes, bytes] = field(default_factory=dict)
    """For each function of a namespace, by its flat name as JSON: what the client calls it."""

    def restore_names(self, reply: bytes) -> bytes:
        return _NAME.sub(lambda found: self.origins.get(found[1], found[0]), reply)


def plain_tools(api: Api, request: dict[str, Any]) -> Tools:
    """Changes `request` in place."""
    tools = Tools()
    if api is RESPONSES:
        _flatten(request, tools)
    if (api is CHAT or api is RESPONSES) and at(request, "tool_choice", "type") == "allowed_tools":
        choice = request["tool_choice"].get("allowed_tools") or request["tool_choice"]
        names = [name_of(tool) for tool in objects(at(choice, "tools"))]
        request["tools"] = [t for t in objects(request.get("tools")) if name_of(t) in names]
        request["tool_choice"] = at(choice, "mode") or "auto"
        tools.changed = True
    return tools


def name_of(tool: object) -> object:
    name = tool_name(tool)
    return f"{space}__{name}" if (space := at(tool, "namespace")) else name


def _flatten(request: dict[str, Any], tools: Tools) -> None:
    """Hosted tools are left out while the model has others to work with."""
    flat = []
    for tool in objects(request.get("tools")):
        if (kind := str(tool.get("type"))) == "namespace":
            for inner in objects(tool.get("tools")):
                origin = {"namespace": tool.get("name"), "name": inner.get("name")}
                flat.append(inner | {"name": name_of(origin)})
                name = msgspec.json.encode(name_of(origin))
                tools.origins[name] = msgspec.json.encode(origin)[1:-1]
            tools.changed = True
        elif hosted := next(filter(kind.startswith, _HOSTED), None):
            tools.left_out.append(f"tools.{hosted}")
            tools.changed = True
        else:
            flat.append(tool)
    choice = str(at(request, "tool_choice", "type"))
    if tools.left_out and (not flat or choice.startswith(_HOSTED)):
        refuse("tools", f"hosted tools, such as `{tools.left_out[0].removeprefix('tools.')}`")
    if tools.origins and len({str(name_of(tool)) for tool in flat}) < len(flat):
        invalid("tools", "Two of `tools` have one name, as NAMESPACE__NAME.")
    if tools.changed:
        request["tools"] = flat
    for item in objects(request["input"]) + objects([request.get("tool_choice")]):
        if item.get("namespace"):
            item["name"], tools.changed = name_of(item), True
            del item["namespace"]


# JOINED from replies.py:
# Replies that llama.cpp words in its own way, put as the references have them.
#
# Each function takes a whole reply or whole events, and leaves another engine's as they are.

Mend = Callable[[bytes], bytes]
_OBJECT = re.compile(rb"^(data: ?)?(\{.*)", re.MULTILINE)


def mends_for(api: Api, request: dict[str, Any]) -> list[Mend]:
    if api is MESSAGES and request.get("stop_sequences"):
        return [_name_stop_sequence]
    if api is COMPLETIONS and "logprobs" in request:
        return [_LogprobLists()]
    return []


def renamed(model: str, variant: str) -> Mend:
    """It names every reply after the instance's model, with any comma as an underscore."""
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
        return _OBJECT.sub(self._mended, reply) if b'"logprobs":{"content"' in reply else reply

    def _mended(self, line: re.Match[bytes]) -> bytes:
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
                    "text_offset": [self._pass(choice["index"], each["token"]) for each in tokens],
                }
        return (line[1] or b"") + msgspec.json.encode(reply)

    def _pass(self, choice: int, token: str) -> int:
        offset = self._offsets.get(choice, 0)
        self._offsets[choice] = offset + len(token)
        return offset
