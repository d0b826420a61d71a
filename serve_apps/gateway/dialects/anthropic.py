"""Anthropic content that engines would silently drop is converted to text here, or refused."""

import msgspec

from serve_apps.apis import Json, at, objects
from serve_apps.gateway.errors import refuse

KNOWN_BLOCKS = (
    *("text", "image", "thinking", "redacted_thinking", "tool_use"),
    *("tool_reference", "tool_addition", "tool_removal"),
)
FAILED = "Error: "


def plain_blocks(request: Json) -> bool:
    """Convert the request's blocks and tool examples in place. True if anything changed."""
    changed = False
    for message in objects(request["messages"]):
        if (given := objects(message.get("content"))) != (plain := list(map(_plain, given))):
            message["content"], changed = plain, True
    for tool in objects(request.get("tools")):
        if examples := tool.pop("input_examples", None):
            shown = msgspec.json.encode(examples).decode()
            tool["description"] = f"{tool.get('description', '')}\nExamples of input: {shown}"
            changed = True
    return changed


def _plain(block: Json) -> Json:
    kind, source = block.get("type"), block.get("source")
    if kind == "image" and at(source, "type") not in ("base64", "url"):
        refuse("messages", "an `image` whose source is a file")
    if kind in KNOWN_BLOCKS:
        return block
    if kind == "tool_result":
        content, flag = block.get("content", ""), FAILED if block.get("is_error") else ""
        if isinstance(content, str):
            return block | {"content": flag + content} if flag else block
        inner = [_text(flag)] * bool(flag) + list(map(_plain, objects(content)))
        return block | {"content": inner}
    if at(block, "citations", "enabled"):
        refuse("messages", "`citations`")
    if kind == "document" and at(source, "type") == "text":
        return _text(block.get("title"), block.get("context"), at(source, "data"))
    if kind != "search_result":
        other = "a `document` that is not plain text" if kind == "document" else None
        refuse("messages", other or f"content of type `{str(kind)[:60]}`")
    passages = (passage.get("text") for passage in objects(block.get("content")))
    return _text(block.get("title"), source, *passages)


def _text(*lines: object) -> Json:
    return {"type": "text", "text": "\n".join(str(line) for line in lines if line)}
