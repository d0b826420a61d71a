"""Measures and frees the disk space that models take, for `roost list` and `roost rm`.

Nothing here reads a model or uses the network. Only downloads and converted copies are deleted.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from placement.config.catalogue import ModelSpec
from placement.errors import ModelError
from placement.models.store.disk import short_key
from placement.models.store.hub_cache import HubFile, repo_folder
from placement.models.store.sources import Role, SourceFile, locate, locate_declared
from placement.storage.files import exclusively
from placement.storage.home import roost_home


@dataclass(slots=True)
class LocalFiles:
    """One model's files that are on this machine."""

    own: list[SourceFile] = field(default_factory=list)
    downloaded: list[SourceFile] = field(default_factory=list)
    conversions: set[Path] = field(default_factory=set)
    """The folders where its converted copies would be. They need not exist."""
    lacking: str | None = None
    """Why some of its files are not here, or None if all are."""


def conversion_folder(source: str, quantize: str | None) -> Path:
    label = re.sub(r"[^\w.-]", "_", Path(source).name)[:60]
    return roost_home() / "converted" / f"{label}-{short_key(source, quantize)}"


def local_files(spec: ModelSpec) -> LocalFiles:
    held = LocalFiles()
    roles: dict[str | None, Role]
    roles = {spec.draft: "model", spec.projector: "projector", spec.source: "model"}
    for source in spec.sources:
        on_hub = source.startswith("hf://")
        quantize = spec.quantize if source == spec.source else None
        held.conversions.add(conversion_folder(source, quantize))
        try:
            if spec.memory and not on_hub:
                files = locate_declared(spec.source).files
            else:
                files = locate(source, roles.get(source, "lora"), offline=True).files
        except ModelError as error:
            held.lacking = held.lacking or ("not downloaded" if on_hub else str(error))
            continue
        here = [file for file in files if not on_hub or file.present]
        (held.downloaded if on_hub else held.own).extend(here)
        held.lacking = held.lacking or (None if len(here) == len(files) else "not downloaded")
    return held


def files_bytes(files: Iterable[SourceFile]) -> int:
    """A file that is listed twice counts once."""
    return sum({file.path: file.origin.size for file in files}.values())


def folder_bytes(folder: Path) -> int:
    total = 0
    for place, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # A running Roost prunes its logs.
                total += Path(place, name).lstat().st_size
    return total


def unused_conversions(used: Iterable[LocalFiles]) -> set[Path]:
    return set(roost_home().glob("converted/*/")).difference(*(held.conversions for held in used))


def free_conversions(folders: Iterable[Path], kept: Collection[LocalFiles]) -> int:
    """Deletes the folders that no `kept` model uses, waiting for any conversion in progress.
    Returns the bytes freed."""
    needed, freed = _needed(kept), 0
    for folder in set(folders).difference(*(held.conversions for held in kept)):
        if folder.is_dir() and needed.isdisjoint(path.resolve() for path in folder.iterdir()):
            with exclusively(folder / "lock"):
                freed += folder_bytes(folder)
                shutil.rmtree(folder)
    return freed


def spare_downloads(files: Iterable[SourceFile], kept: Iterable[LocalFiles]) -> list[SourceFile]:
    """The files that no `kept` model uses, even through a symbolic link."""
    needed = _needed(kept)
    return [file for file in files if file.path.resolve() not in needed]


def free_downloads(files: Collection[SourceFile]) -> int:
    """Deletes cached files and their repositories' quarantine folders. Returns the bytes freed."""
    from huggingface_hub import constants, scan_cache_dir

    if not files:
        return 0
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    paths = {file.path.parent.resolve() / file.path.name for file in files}
    cached = (f for repo in cache.repos for revision in repo.revisions for f in revision.files)
    deletion = cache.delete_files(*(file for file in cached if file.file_path in paths))
    deletion.execute()
    freed = deletion.expected_freed_size
    for repo in {file.origin.repo for file in files if isinstance(file.origin, HubFile)}:
        freed += folder_bytes(quarantine := repo_folder(repo) / "quarantine")
        shutil.rmtree(quarantine, ignore_errors=True)
    return freed


def _needed(kept: Iterable[LocalFiles]) -> set[Path]:
    return {file.path.resolve() for held in kept for file in (*held.own, *held.downloaded)}
