"""Makes a catalogue from a file, or from sources named on a command line."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from placement.catalogue.names import folded
from placement.catalogue.schema import Catalogue
from placement.catalogue.source import SHARD, HubSource, parse_source
from placement.errors import InputError
from placement.yaml_file import load_yaml, problem_of


def load_catalogue(path: Path | str) -> Catalogue:
    return load_yaml(path, Catalogue)


def catalogue_of(sources: Sequence[str]) -> Catalogue:
    """Each model takes its shortest name that no other shares; the longer ones are aliases."""
    try:
        names = {source: _names(source) for source in sources}
        uses = Counter(key for options in names.values() for key in set(map(folded, options)))
        models = {}
        for source, options in names.items():
            own = [name for name in dict.fromkeys(options) if uses[folded(name)] == 1]
            name, *aliases = own or [source]
            models[name] = {"source": source, "aliases": aliases}
        return Catalogue.model_validate({"models": models})
    except ValidationError as error:
        raise InputError(problem_of(error.errors()[0], Catalogue)) from None
    except ValueError as error:
        raise InputError(str(error)) from None


def _names(source: str) -> list[str]:
    parsed = parse_source(source)
    if isinstance(parsed, HubSource):
        whole = source[len("hf://") :].rstrip("/")
        return [_stem(parsed.file or whole), whole, source]
    return [_stem(str(parsed.resolve() if parsed.name in ("", "..") else parsed)), source]


def _stem(path: str) -> str:
    return SHARD.sub("", Path(path).name).removesuffix(".gguf")
