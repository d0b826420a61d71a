"""Makes a catalogue from a file, or from sources named on a command line."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from placement.config.catalogue.names import folded
from placement.config.catalogue.schema import Catalogue
from placement.config.catalogue.source import SHARD, HubSource, parse_source
from placement.config.yaml_file import load_yaml, problem_of
from placement.errors import InputError


def load_catalogue(path: Path | str) -> Catalogue:
    return load_yaml(path, Catalogue)


def catalogue_of(sources: Sequence[str]) -> Catalogue:
    return catalogue_from(entries_of({source: names_of(source) for source in sources}))


def catalogue_from(entries: Mapping[str, Mapping[str, Any]]) -> Catalogue:
    try:
        return Catalogue.model_validate({"models": entries})
    except ValidationError as error:
        raise InputError(problem_of(error.errors()[0], Catalogue)) from None


def entries_of(names: Mapping[str, Sequence[str]]) -> dict[str, dict[str, Any]]:
    """Makes an entry for each source from its candidate names. Names that two sources share are
    dropped. Of the rest, the first is the entry's name and the others are aliases."""
    uses = Counter(key for options in names.values() for key in set(map(folded, options)))
    entries = {}
    for source, options in names.items():
        own = [name for name in dict.fromkeys(options) if uses[folded(name)] == 1]
        name, *aliases = own or [source]
        entries[name] = {"source": source, "aliases": aliases}
    return entries


def names_of(source: str) -> list[str]:
    """What a source may be called, shortest first."""
    try:
        parsed = parse_source(source)
    except ValueError as error:
        raise InputError(str(error)) from None
    if isinstance(parsed, HubSource):
        whole = source[len("hf://") :].rstrip("/")
        return [stem_of(parsed.file or whole), whole, source]
    return [stem_of(str(parsed.resolve() if parsed.name in ("", "..") else parsed)), source]


def stem_of(path: str) -> str:
    name = SHARD.sub("", Path(path).name)
    return name[: -len(".gguf")] if name.lower().endswith(".gguf") else name


def changes(before: Catalogue, after: Catalogue) -> dict[str, list[str]]:
    """The names of the entries that `after` adds, removes and changes."""
    old, new = before.listed, after.listed
    return {
        "added": sorted(new.keys() - old.keys()),
        "removed": sorted(old.keys() - new.keys()),
        "changed": sorted(name for name in new.keys() & old.keys() if new[name] != old[name]),
    }
