"""Adds entries to a user's `models.yaml` and removes them, leaving every other byte as it was.

YAML libraries write the whole file anew: even ruamel.yaml's round trip changes indentation, line
endings and the way values are written. So the text is cut at the positions that the parser reports,
and an edit is accepted only if the result parses to the intended values.
"""

import codecs
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from placement.config.catalogue.schema import Catalogue
from placement.config.yaml_file import load_yaml, read_yaml_bytes
from placement.config.yaml_tree import TreeError, read_tree
from placement.errors import InputError
from placement.storage.files import exclusively, replace_file
from placement.storage.home import roost_home

_NEW_FILE = "# The models that `roost serve` offers. Only `source` is required.\nmodels:\n"
_ENCODING_BY_BOM = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@contextmanager
def editing(path: Path, create: bool = False) -> Iterator["CatalogueEdit"]:
    """Opens the file for editing under a lock, so that no command undoes another's change."""
    with exclusively(roost_home() / "editing.lock"):
        yield CatalogueEdit(path, create)


class CatalogueEdit:
    """A models.yaml with changes that are not saved yet. Its methods raise `InputError`."""

    def __init__(self, path: Path, create: bool) -> None:
        self.path = path
        new = create and not path.exists()
        content = _NEW_FILE.encode() if new else read_yaml_bytes(path)
        self.before = load_yaml(path, Catalogue, content)
        self._bom = next(filter(content.startswith, _ENCODING_BY_BOM), b"")
        self._encoding = _ENCODING_BY_BOM.get(self._bom, "utf-8")
        self.text = content.removeprefix(self._bom).decode(self._encoding)
        self._newline = found[0] if (found := re.search(r"\r\n?|\n", self.text)) else "\n"
        self._values = _values(self.text)

    def add(self, section: str, entries: Mapping[str, Mapping[str, Any]]) -> None:
        """Appends entries to a top-level section, ahead of any comments at its end."""
        if not entries:
            return
        text, root = self.text, self._root()
        key, body = next((pair for pair in root.value if pair[0].value == section), (None, None))
        if body is None:
            at, added = _insertion(text, root, {section: entries})
        elif isinstance(body, yaml.MappingNode) and (body.value or root.flow_style):
            at, added = _insertion(text, body, entries)
        else:  # It is empty: nothing, `null` or `{}`.
            assert key
            start = len(text[: body.start_mark.index].rstrip(" "))
            text = text[:start] + text[body.end_mark.index :]
            at, added = _line_end(text, start), _block(entries, key.start_mark.column + 2)
        text = text[:at] + added.replace("\n", self._newline) + text[at:]
        self._accept(text, {section: {**(self._values.get(section) or {}), **entries}})

    def remove(self, names: Collection[str]) -> None:
        """Removes models. Comments within their entries are kept, each on a line of its own."""
        text = self.text
        models = next(body for key, body in self._root().value if key.value == "models")
        keys, tokens = [key for key, _ in models.value], _tokens(text)
        ends = [*(key.start_mark.index for key in keys[1:]), _end(models)]
        spans = [(k.start_mark, at) for k, at in zip(keys, ends, strict=True) if k.value in names]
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
        left = {name: entry for name, entry in self._values["models"].items() if name not in names}
        self._accept(text, {"models": left})

    def checked(self) -> Catalogue:
        """Validates the edited text, and returns the catalogue that it describes."""
        try:
            return load_yaml(self.path, Catalogue, content=self._content())
        except InputError as error:
            raise InputError(f"nothing was changed, as the file would be wrong:\n{error}") from None

    def save(self) -> Catalogue:
        catalogue = self.checked()
        replace_file(self.path.resolve(), self._content())
        return catalogue

    def _content(self) -> bytes:
        return self._bom + self.text.encode(self._encoding)

    def _root(self) -> yaml.MappingNode:
        documents = yaml.compose_all(self.text, yaml.CBaseLoader)
        return next(node for node in documents if isinstance(node, yaml.MappingNode))

    def _accept(self, text: str, sections: dict[str, Any]) -> None:
        """Takes `text` as the new content, provided that only `sections` changed, and as given."""
        try:
            found = _values(text)
        except (TreeError, yaml.YAMLError):
            found = {}
        if _with_models(found) != _with_models(self._values | sections):
            raise InputError(
                f"{self.path} was not changed, as that would change other entries too. They may "
                "share settings through an anchor (&name). Edit the file by hand."
            )
        self.text, self._values = text, found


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
    """The parser's tokens, without those of zero length."""
    tokens: Iterator[Any] = yaml.scan(text, yaml.CBaseLoader)
    return [token for token in tokens if token.start_mark.index < token.end_mark.index]


def _end(mapping: yaml.MappingNode) -> int:
    """Where a mapping's entries end: ahead of its closing brace, if it has one."""
    return int(mapping.end_mark.index) - bool(mapping.flow_style)


def _token_end(text: str, token: Any) -> int:
    """Where a token ends, not counting the line breaks that a `|` or `>` block includes."""
    start = token.start_mark.index
    return int(start + len(text[start : token.end_mark.index].rstrip()))


def _line_end(text: str, at: int) -> int:
    found = re.compile(r"[\r\n]").search(text, at)
    return found.start() if found else len(text)


def _comments(text: str, tokens: list[Any]) -> Iterator[str]:
    """The comments between the tokens, and after the `|` or `>` that opens a block of text."""
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        start, end = token.start_mark.index, token.end_mark.index
        opening = text[start : _line_end(text, start)] if text[start] in "|>" else ""
        gap = text[end : following.start_mark.index] if following else ""
        yield from re.findall(r"#[^\r\n]*", f"{opening}\n{gap}")
