"""Finds the models under a folder, by their files' names alone."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from placement.config.catalogue.loading import entries_of, names_of, stem_of
from placement.config.catalogue.names import MAX_NAME_LENGTH
from placement.errors import InputError, ModelError
from placement.models.store import layout

MAX_ENTRIES = 100_000
"""Files and folders, in the whole tree."""
MAX_MODELS = 10_000

_QUANT = r"(?:ud[-_.])?(?:i?q\d|tq\d|mxfp\d|b?fp?(?:16|32))(?:_[a-z0-9]{1,3})*"
_NOT_THE_MODEL = re.compile(rf"(?<![a-z0-9])(?:{_QUANT}|mmproj|ggml|gguf|model)(?![a-z0-9])")
_HUB_SNAPSHOT = re.compile(r"models--[^/]+?--([^/]+)/snapshots/[^/]+$")

Note = Callable[[str], None]


def entries_under(sources: Sequence[str], note: Note) -> dict[str, dict[str, Any]]:
    """Catalogue entries for these sources, of which a folder stands for every model under it."""
    names: dict[str, list[str]] = {}
    projectors: dict[str, Path | None] = {}
    for source in sources:
        options, root = names_of(source), Path(os.path.expanduser(source))  # noqa: PTH111
        if not root.is_dir():
            names[source] = options
            continue
        found = _models_under(root, note)
        for path, projector in found.items():
            names[str(path)], projectors[str(path)] = _names(path, root), projector
        # The folder's own name means the model that `source: FOLDER` would.
        with suppress(ModelError):
            here = [path.name for path in found if path.parent == root]
            usual = root if root in found else root / layout.choose_gguf(here, None, False)
            names[str(usual)] = [*names[str(usual)], *options]
    entries = entries_of(names)
    for entry in entries.values():
        if projector := projectors.get(entry["source"]):
            entry["projector"] = str(projector)
    return entries


def _models_under(root: Path, note: Note) -> dict[Path, Path | None]:
    """Each model's path, with its projector."""
    found: dict[Path, Path | None] = {}
    ggufs: dict[Path, list[str]] = {}
    projectors: dict[Path, list[str]] = {}
    for folder, files in _walk(root, note):
        if "config.json" in files and any(name.endswith(".safetensors") for name in files):
            found[folder] = None
        first_shards = {layout.gguf_shards(name)[0] for name in files if layout.is_model(name)}
        ggufs[folder] = sorted(first_shards)
        projectors[folder] = [n for n in files if layout.is_gguf(n) and "mmproj" in n.lower()]
    for folder, names in ggufs.items():
        alone = len(set(map(_family, names))) == 1
        # Large models are published with a folder for each quantisation, and one projector above.
        place = folder.parent if folder != root and not _family(folder.name) else folder
        place = folder if projectors[folder] else place
        for name in names:
            projector = _projector(name, projectors[place], alone)
            found[folder / name] = place / projector if projector else None
    paired = {(path.parent, _family(path.name)) for path in found.values() if path}
    for folder, names in projectors.items():
        for name in (name for name in names if (folder, _family(name)) not in paired):
            note(f"{folder / name} is not used: its name does not say which model it belongs to.")
    if len(found) > MAX_MODELS:
        raise InputError(f"{root} holds more than the limit of {MAX_MODELS:,} models")
    if not found:
        ollama = any((place / "manifests").is_dir() for place in (root, root / "models"))
        mend = f"; for an Ollama store, run `roost import {root}`" if ollama else ""
        raise InputError(f"{root} holds no GGUF file, and no config.json with safetensors{mend}")
    return dict(sorted(found.items()))


def _walk(root: Path, note: Note) -> Iterator[tuple[Path, list[str]]]:
    """Follows links, visits each folder once, and leaves out hidden files and parts of a model."""
    seen, count = set(), 0

    def unreadable(error: OSError) -> None:
        note(f"{error.filename} is left out: {error.strerror}.")

    def fit(place: str, name: str) -> bool:
        if not name.isprintable():
            note(f"{os.path.join(place, name)!r} is left out: rename it.")  # noqa: PTH118
        return name.isprintable() and not name.startswith(".")

    for place, folders, files in os.walk(root, onerror=unreadable, followlinks=True):
        if (count := count + len(folders) + len(files)) > MAX_ENTRIES:
            raise InputError(
                f"{root} holds more than the limit of {MAX_ENTRIES:,} files; name a folder in it"
            )
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        part = layout.SETTINGS_FOLDER.fullmatch if "config.json" in files else lambda _: False
        folders[:] = sorted(name for name in folders if fit(place, name) and not part(name))
        yield Path(place), [name for name in files if fit(place, name)]


def _family(name: str) -> tuple[str, ...]:
    """The words of a file's name that say which model it is, whatever its quantisation."""
    return tuple(re.findall(r"[^\W_]+", _NOT_THE_MODEL.sub("", stem_of(name).lower())))


def _projector(model: str, candidates: list[str], alone: bool) -> str | None:
    """The one whose name begins the model's. A nameless one is for a model that is `alone`."""
    family = _family(model) if candidates else ()
    fitting = {
        name: len(words)
        for name in candidates
        if (words := _family(name)) == family[: len(words)] and (words or alone)
    }
    best = sorted(name for name in fitting if fitting[name] == max(fitting.values()))
    with suppress(ModelError):
        return layout.choose_gguf(best, None, projector=True)
    return best[0] if best else None


def _names(path: Path, root: Path) -> list[str]:
    """Its file's name, and for where that is shared, the way to it from the root."""
    snapshot = _HUB_SNAPSHOT.search(str(path))
    short, whole = snapshot[1] if snapshot else names_of(str(path))[0], str(path)
    longer = str(path.relative_to(root).with_name(stem_of(path.name))) if path != root else short
    return [name for name in (short, longer, whole) if len(name) <= MAX_NAME_LENGTH]
