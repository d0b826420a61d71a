"""Adds entries to a user's models.yaml, and removes them, leaving every other byte as it was.

A YAML library would write the whole file anew. So the text is cut at the parser's marks, and is
saved only if it then reads as intended.
"""

import codecs
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from placement.config.catalogue.loading import load_catalogue
from placement.config.catalogue.schema import Catalogue
from placement.config.yaml_file import load_yaml
from placement.config.yaml_tree import TreeError, read_tree
from placement.errors import InputError
from placement.models.store.disk import exclusively
from placement.storage.files import replace_file
from placement.storage.home import roost_home

_NEW_FILE = "# The models that `roost serve` offers. Only `source` is required.\nmodels:\n"
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@contextmanager
def editing(path: Path, create: bool = False) -> Iterator["Draft"]:
    """One command at a time, so that none undoes another's change."""
    with exclusively(roost_home() / "editing.lock"):
        yield Draft(path, create)


class Draft:
    """A models.yaml with changes that are not saved yet. Its methods raise `InputError`."""

    def __init__(self, path: Path, create: bool) -> None:
        self.path = path
        self.new = create and not path.exists()
        self.before = Catalogue(models={}) if self.new else load_catalogue(path)
        content = _NEW_FILE.encode() if self.new else path.read_bytes()
        self._mark = next(filter(content.startswith, _MARKS), b"")
        self._encoding = _MARKS.get(self._mark, "utf-8")
        self.text = content.removeprefix(self._mark).decode(self._encoding)
        self._newline = found[0] if (found := re.search(r"\r\n?|\n", self.text)) else "\n"

    def add(self, section: str, entries: Mapping[str, Mapping[str, Any]]) -> None:
        """They go last in the section, ahead of any comments that end it."""
        if not entries:
            return
        text, root = self.text, self._root()
        key, body = next((pair for pair in root.value if pair[0].value == section), (None, None))
        if body is None:
            at, added = _insertion(text, root, {section: entries})
            text = text[:at] + self._with_newlines(added) + text[at:]
        elif isinstance(body, yaml.MappingNode) and (body.value or root.flow_style):
            at, added = _insertion(text, body, entries)
            text = text[:at] + self._with_newlines(added) + text[at:]
        else:  # It is empty: nothing, `null` or `{}`.
            assert key
            start = len(text[: body.start_mark.index].rstrip(" "))
            text = text[:start] + text[body.end_mark.index :]
            at, added = _line_end(text, start), _block(entries, key.start_mark.column + 2)
            text = text[:at] + self._with_newlines(added) + text[at:]
        values = _values(self.text)
        self._become(text, values | {section: {**(values.get(section) or {}), **entries}})

    def remove(self, names: Collection[str]) -> None:
        """Comments on their lines stay, each on a line of its own."""
        text, values = self.text, _values(self.text)
        models = next(body for key, body in self._root().value if key.value == "models")
        spans, tokens = [], _tokens(text)
        keys = [key.start_mark.index for key, _ in models.value]
        for (key, _), after in zip(models.value, [*keys[1:], _end(models)], strict=True):
            if key.value in names:
                spans.append((key.start_mark, after))
        for mark, after in reversed(spans):
            own = [token for token in tokens if mark.index <= token.start_mark.index < after]
            end, margin = _token_end(text, own[-1]), " " * mark.column
            comments = [margin + comment + self._newline for comment in _comments(text, own)]
            if models.flow_style:
                kept = self._newline + "".join(comments) + margin if comments else ""
                text = text[: mark.index] + kept + text[end:].lstrip(" ")
            else:
                line_end = _line_end(text, end)
                if last := text[end:line_end].strip():
                    comments.append(margin + last + self._newline)
                rest = text[line_end:].removeprefix(self._newline)
                text = text[: mark.index - mark.column] + "".join(comments) + rest
        left = {name: entry for name, entry in values["models"].items() if name not in names}
        self._become(text, values | {"models": left})

    def checked(self) -> Catalogue:
        """What the file would hold."""
        try:
            return load_yaml(self.path, Catalogue, content=self._content())
        except InputError as error:
            raise InputError(f"nothing was changed, as the file would be wrong:\n{error}") from None

    def save(self) -> Catalogue:
        catalogue = self.checked()
        replace_file(self.path.resolve(), self._content())
        return catalogue

    def _content(self) -> bytes:
        return self._mark + self.text.encode(self._encoding)

    def _root(self) -> yaml.MappingNode:
        documents = yaml.compose_all(self.text, yaml.CBaseLoader)
        return next(node for node in documents if isinstance(node, yaml.MappingNode))

    def _with_newlines(self, text: str) -> str:
        return text.replace("\n", self._newline)

    def _become(self, text: str, intended: dict[str, Any]) -> None:
        try:
            found = _values(text)
        except (TreeError, yaml.YAMLError):
            found = {}
        if _with_models(found) != _with_models(intended):
            raise InputError(
                f"{self.path} was not changed, as that would change other entries too. They may "
                "share settings through an anchor (&name). Edit the file by hand."
            )
        self.text = text


def _values(text: str) -> dict[str, Any]:
    root = read_tree(text.encode())
    return dict(root.value) if root else {}


def _with_models(values: dict[str, Any]) -> dict[str, Any]:
    """`models:` with nothing under it means the same as `models: {}`."""
    return values | {"models": values.get("models") or {}}


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes whatever Roost would read as a number or a word such as `True`."""
        unsure = re.fullmatch(r"[-+.\deE]+|null|true|false", text, re.IGNORECASE)
        style = '"' if unsure or not text.isprintable() else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_list(self, items: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_list)


def _dump(entries: Mapping[str, Any], flow: bool) -> str:
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 1 << 30}
    return str(yaml.dump(dict(entries), Dumper=_Dumper, default_flow_style=flow, **options)).strip()


def _block(entries: Mapping[str, Any], column: int) -> str:
    return "\n" + indent(_dump(entries, flow=False), " " * column)


def _insertion(text: str, mapping: yaml.Node, entries: Mapping[str, Any]) -> tuple[int, str]:
    """Where new entries go in a mapping, and their text in its style."""
    assert isinstance(mapping, yaml.MappingNode)
    tokens = _tokens(text)
    end = _end(mapping)
    last = [token for token in tokens if token.start_mark.index < end][-1]
    if mapping.flow_style:
        opens = isinstance(last, yaml.FlowEntryToken | yaml.FlowMappingStartToken)
        return last.end_mark.index, ("" if opens else ", ") + _dump(entries, flow=True)[1:-1]
    column = mapping.value[0][0].start_mark.column
    return _line_end(text, _token_end(text, last)), _block(entries, column)


def _tokens(text: str) -> list[Any]:
    """Those that take up some of the text."""
    tokens: Iterator[Any] = yaml.scan(text, yaml.CBaseLoader)
    return [token for token in tokens if token.start_mark.index < token.end_mark.index]


def _end(mapping: yaml.MappingNode) -> int:
    """Where a mapping's entries end: ahead of its closing brace, if it has one."""
    return int(mapping.end_mark.index) - bool(mapping.flow_style)


def _token_end(text: str, token: Any) -> int:
    """A block of text takes in the line breaks after it, which belong to the file's layout."""
    start = token.start_mark.index
    return int(start + len(text[start : token.end_mark.index].rstrip()))


def _line_end(text: str, at: int) -> int:
    found = re.compile(r"[\r\n]").search(text, at)
    return found.start() if found else len(text)


def _comments(text: str, tokens: list[Any]) -> Iterator[str]:
    """Those between the tokens, and after the `|` or `>` that opens a block of text."""
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        start, end = token.start_mark.index, token.end_mark.index
        opening = text[start : _line_end(text, start)] if text[start] in "|>" else ""
        gap = text[end : following.start_mark.index] if following else ""
        yield from re.findall(r"#[^\r\n]*", f"{opening}\n{gap}")
