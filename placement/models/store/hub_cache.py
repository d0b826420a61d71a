"""Reads the Hugging Face cache, with no network and without importing the Hub's client."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from huggingface_hub import constants

from placement.config.catalogue.source import HubSource


@dataclass(frozen=True, slots=True, kw_only=True)
class HubFile:
    repo: str
    commit: str
    name: str
    size: int
    blob_id: str
    sha256: str | None = None
    """What the Hub declares. It has none for small files."""


Listing = Mapping[str, HubFile]


def repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}").absolute()


def snapshot_folder(repo: str, commit: str) -> Path:
    return repo_folder(repo).joinpath("snapshots", commit)


def cached_commit(source: HubSource) -> str:
    """The commit that the revision meant when it was last asked for, else the revision itself."""
    try:
        return repo_folder(source.repo).joinpath("refs", source.revision).read_text().strip()
    except FileNotFoundError:
        return source.revision


def cached_listing(repo: str, commit: str) -> Listing | None:
    tree = repo_folder(repo).joinpath("trees", f"{commit}.json")
    try:
        return _read_tree(tree, tree.stat().st_mtime_ns, repo, commit)
    except (OSError, ValueError, LookupError, TypeError):
        return None


@lru_cache(maxsize=1024)
def _read_tree(tree: Path, mtime_ns: int, repo: str, commit: str) -> Listing | None:
    content = json.loads(tree.read_bytes())
    if content["format_version"] != 1:
        return None
    return {
        name: HubFile(
            repo=repo,
            commit=commit,
            name=name,
            size=entry["size"],
            blob_id=entry["blob_id"],
            sha256=entry.get("lfs_sha256"),
        )
        for name, entry in content["files"].items()
    }


def snapshot_listing(repo: str, commit: str) -> Listing:
    """Only the files that are here, for a cache that was filled without keeping a listing."""
    folder = snapshot_folder(repo, commit)
    found = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {
        name: HubFile(
            repo=repo, commit=commit, name=name, size=path.stat().st_size, blob_id=commit + name
        )
        for name, path in found.items()
    }
