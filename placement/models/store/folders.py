"""Finds every model under a folder, by file names alone, and makes a catalogue entry for each."""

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
"""The limit on files and folders in the whole tree."""
MAX_MODELS = 10_000

_QUANT = r"(?:ud[-_.])?(?:i?q\d|tq\d|mxfp\d|b?fp?(?:16|32))(?:_[a-z0-9]{1,3})*"
_NOT_THE_MODEL = re.compile(rf"(?<![a-z0-9])(?:{_QUANT}|mmproj|ggml|gguf|model)(?![a-z0-9])")
_HUB_SNAPSHOT = re.compile(r"models--[^/]+?--([^/]+)/snapshots/[^/]+$")


def entries_under(sources: Sequence[str], warn: Callable[[str], None]) -> dict[str, dict[str, Any]]:
    """Catalogue entries for `sources`. A folder gives one for every model under it."""
    names: dict[str, list[str]] = {}
    projectors: dict[str, Path | None] = {}
    for source in sources:
        options, root = names_of(source), Path(os.path.expanduser(source))  # noqa: PTH111
        if not root.is_dir():
            names[source] = options
            continue
        found = _models_under(root, warn)
        for path, projector in found.items():
            names[str(path)], projectors[str(path)] = _names(path, root), projector
        # The model that `source: FOLDER` would choose also answers to the folder's name.
        with suppress(ModelError):
            here = [path.name for path in found if path.parent == root]
            usual = root if root in found else root / layout.choose_gguf(here, None, False)
            names[str(usual)] = [*names[str(usual)], *options]
    entries = entries_of(names)
    for entry in entries.values():
        if projector := projectors.get(entry["source"]):
            entry["projector"] = str(projector)
    return entries


def _models_under(root: Path, warn: Callable[[str], None]) -> dict[Path, Path | None]:
    """Maps the path of each model under `root` to its projector, if it has one."""
    found: dict[Path, Path | None] = {}
    ggufs: dict[Path, list[str]] = {}
    projectors: dict[Path, list[str]] = {}
    for folder, files in _walk(root, warn):
        if "config.json" in files and any(name.endswith(".safetensors") for name in files):
            found[folder] = None
        first_shards = {layout.gguf_shards(name)[0] for name in files if layout.is_model(name)}
        ggufs[folder] = sorted(first_shards)
        projectors[folder] = [n for n in files if layout.is_gguf(n) and "mmproj" in n.lower()]
    for folder, names in ggufs.items():
        alone = len(set(map(_model_words, names))) == 1
        # Large models are published with a folder for each quantisation, and one projector above.
        place = folder.parent if folder != root and not _model_words(folder.name) else folder
        place = folder if projectors[folder] else place
        for name in names:
            projector = _projector(name, projectors[place], alone)
            found[folder / name] = place / projector if projector else None
    paired = {(path.parent, _model_words(path.name)) for path in found.values() if path}
    for folder, names in projectors.items():
        for name in (name for name in names if (folder, _model_words(name)) not in paired):
            warn(f"{folder / name} is not used: its name does not say which model it belongs to.")
    if len(found) > MAX_MODELS:
        raise InputError(f"{root} holds more than the limit of {MAX_MODELS:,} models")
    if not found:
        ollama = any((place / "manifests").is_dir() for place in (root, root / "models"))
        advice = f"; for an Ollama store, run `roost import {root}`" if ollama else ""
        raise InputError(f"{root} holds no GGUF file, and no config.json with safetensors{advice}")
    return dict(sorted(found.items()))


def _walk(root: Path, warn: Callable[[str], None]) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder once with its files, following symbolic links. Skips hidden files, and the
    settings folders of a safetensors model."""
    seen, count = set(), 0

    def unreadable(error: OSError) -> None:
        warn(f"{error.filename} is left out: {error.strerror}.")

    def is_listed(place: str, name: str) -> bool:
        if not name.isprintable():
            warn(f"{os.path.join(place, name)!r} is left out: rename it.")  # noqa: PTH118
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
        folders[:] = sorted(name for name in folders if is_listed(place, name) and not part(name))
        yield Path(place), [name for name in files if is_listed(place, name)]


def _model_words(name: str) -> tuple[str, ...]:
    """The words of a file's name that say which model it is, whatever its quantisation."""
    return tuple(re.findall(r"[^\W_]+", _NOT_THE_MODEL.sub("", stem_of(name).lower())))


def _projector(model: str, candidates: list[str], alone: bool) -> str | None:
    """The projector whose name is the longest prefix of the model's. One that names no model, like
    `mmproj-F16.gguf`, is taken only if the model is `alone` in its folder."""
    family = _model_words(model) if candidates else ()
    fitting = {
        name: len(words)
        for name in candidates
        if (words := _model_words(name)) == family[: len(words)] and (words or alone)
    }
    best = sorted(name for name in fitting if fitting[name] == max(fitting.values()))
    with suppress(ModelError):
        return layout.choose_gguf(best, None, projector=True)
    return best[0] if best else None


def _names(path: Path, root: Path) -> list[str]:
    """The names that a model may take, shortest first: its stem, its relative path, its path."""
    snapshot = _HUB_SNAPSHOT.search(str(path))
    short, whole = snapshot[1] if snapshot else names_of(str(path))[0], str(path)
    longer = str(path.relative_to(root).with_name(stem_of(path.name))) if path != root else short
    return [name for name in (short, longer, whole) if len(name) <= MAX_NAME_LENGTH]
