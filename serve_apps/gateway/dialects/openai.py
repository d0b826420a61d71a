"""Rewrites OpenAI's tool namespaces, hosted tools and `allowed_tools` as a list of functions."""

import re
from dataclasses import dataclass, field

import msgspec

from serve_apps.apis import CHAT, RESPONSES, Api, Json, at, objects, tool_name
from serve_apps.gateway.errors import invalid, refuse

_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation")
"""Prefixes of the types of the tools that run on OpenAI's own servers."""
# Generated text cannot match, because a quote inside a JSON string follows a backslash.
_NAME = re.compile(rb'"name": ?("[^"\\]*")')


@dataclass(slots=True)
class ToolChanges:
    changed: bool = False
    left_out: list[str] = field(default_factory=list)
    origins: dict[bytes, bytes] = field(default_factory=dict)
    """Maps each flattened name, as JSON, to the `namespace` and `name` that the client expects."""

    def restore_names(self, reply: bytes) -> bytes:
        return _NAME.sub(lambda found: self.origins.get(found[1], found[0]), reply)


def plain_tools(api: Api, request: Json) -> ToolChanges:
    """Rewrite the request's tools in place, and return what was changed."""
    tools = ToolChanges()
    if api is RESPONSES:
        _flatten(request, tools)
    if (api is CHAT or api is RESPONSES) and at(request, "tool_choice", "type") == "allowed_tools":
        choice = request["tool_choice"].get("allowed_tools") or request["tool_choice"]
        names = [_flat_name(tool) for tool in objects(at(choice, "tools"))]
        request["tools"] = [t for t in objects(request.get("tools")) if _flat_name(t) in names]
        request["tool_choice"] = at(choice, "mode") or "auto"
        tools.changed = True
    return tools


def _flat_name(tool: object) -> object:
    name = tool_name(tool)
    return f"{space}__{name}" if (space := at(tool, "namespace")) else name


def _flatten(request: Json, tools: ToolChanges) -> None:
    """Flatten namespaces. Drop hosted tools, unless one is required or no other tool is left."""
    flat = []
    for tool in objects(request.get("tools")):
        if (kind := str(tool.get("type"))) == "namespace":
            for inner in objects(tool.get("tools")):
                origin = {"namespace": tool.get("name"), "name": inner.get("name")}
                flat.append(inner | {"name": _flat_name(origin)})
                name = msgspec.json.encode(_flat_name(origin))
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
    if tools.origins and len({str(_flat_name(tool)) for tool in flat}) < len(flat):
        invalid("tools", "Two of `tools` have one name, as NAMESPACE__NAME.")
    if tools.changed:
        request["tools"] = flat
    for item in objects(request["input"]) + objects([request.get("tool_choice")]):
        if item.get("namespace"):
            item["name"], tools.changed = _flat_name(item), True
            del item["namespace"]
