"""Parses YAML into plain values that remember their lines, within limits on depth and size.

Scalars follow YAML 1.2 (`no` is text, `010` is ten), and keys are always text.

The tree is built from libyaml's events, so parsing stops at the first event past a limit. PyYAML's
composer does not serve: it builds the whole tree before any limit of ours can apply, gives an alias
its anchor's line, and refuses an anchor that is defined again. ruamel.yaml's round-trip loader,
which is pure Python, is many times slower.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import yaml

MAX_DEPTH = 64
MAX_VALUES = 500_000
"""The limit on values in a file, with every alias counted at its expanded size."""
TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH} levels"

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")


class TreeError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclass(slots=True)
class YamlNode:
    value: Any
    line: int
    text: str | None = None
    """A scalar as it was written."""
    children: "dict[str | int, YamlNode] | None" = None
    size: int = 1
    height: int = 0


def read_tree(content: bytes) -> YamlNode | None:
    """The one document in `content`, or None if it is empty. Raises TreeError or YAMLError."""
    return _TreeBuilder(content).document()


class _TreeBuilder:
    def __init__(self, content: bytes) -> None:
        self._next: Callable[[], Any] = yaml.CBaseLoader(content).get_event
        self._anchors: dict[str, YamlNode] = {}
        self._values = 0

    def document(self) -> YamlNode | None:
        root = None
        while (event := self._next()) is not None:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 0)
                if node.value is None:
                    continue
                if root is not None:
                    raise TreeError(node.line, "a second document starts; remove the --- above it")
                root = node
        return root

    def _node(self, event: Any, depth: int) -> YamlNode:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            name = event.anchor or ""
            if (target := self._anchors.get(name)) is None:
                raise TreeError(line, f"*{name} needs a finished &{name} above it, or quotes")
            self._count(line, target.size, depth + target.height)
            return replace(target, line=line)
        self._count(line, 1, depth)
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise TreeError(line, f"the tag {event.tag} is not supported; write the plain value")
        if isinstance(event, yaml.ScalarEvent):
            plain = not event.style and event.tag is None
            node = YamlNode(_scalar_value(event.value) if plain else event.value, line, event.value)
        else:
            before = self._values - 1
            mapping = isinstance(event, yaml.MappingStartEvent)
            children = self._mapping(depth + 1) if mapping else self._sequence(depth + 1)
            values = {key: child.value for key, child in children.items()}
            node = YamlNode(values if mapping else list(values.values()), line, None, children)
            node.size = self._values - before
            node.height = 1 + max([child.height for child in children.values()], default=0)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _count(self, line: int, values: int, depth: int) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            raise TreeError(line, TOO_DEEP)
        if self._values > MAX_VALUES:
            raise TreeError(line, f"more than the limit of {MAX_VALUES:,} values, aliases expanded")

    def _sequence(self, depth: int) -> dict[str | int, YamlNode]:
        items: dict[str | int, YamlNode] = {}
        while not isinstance(event := self._next(), yaml.SequenceEndEvent):
            items[len(items)] = self._node(event, depth)
        return items

    def _mapping(self, depth: int) -> dict[str | int, YamlNode]:
        entries: dict[str | int, YamlNode] = {}
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            line = event.start_mark.line + 1
            if not isinstance(event, yaml.ScalarEvent):
                raise TreeError(line, "a key must be plain text; put it in quotes")
            if (first := entries.get(event.value)) is not None:
                raise TreeError(
                    line,
                    f"the key {event.value!r} is repeated from line {first.line}; "
                    "remove or rename one of them",
                )
            entries[event.value] = node = self._node(self._next(), depth)
            node.line = line
        if (merge := entries.pop("<<", None)) is not None:
            listed = merge.children if isinstance(merge.value, list) else {0: merge}
            for base in (listed or {}).values():
                if not isinstance(base.value, dict):
                    raise TreeError(merge.line, "<< takes a mapping, as in <<: *defaults")
                for key, child in (base.children or {}).items():
                    entries.setdefault(key, child)
        return entries


def _scalar_value(text: str) -> object:
    if (word := text.lower()) in _WORDS:
        return _WORDS[word]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if len(text) <= 40 and _FLOAT.fullmatch(text) else text
