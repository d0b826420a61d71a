"""Reads the Hugging Face cache directly, with no network.

huggingface_hub's own readers do not serve: `get_cached_repo_tree` drops each file's SHA-256,
`try_to_load_from_cache` and `scan_cache_dir` see only downloaded files, and they import the whole
client, which would slow every command that reads a model.
"""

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
    """The digest in the Hub's listing, which has none for small files."""


Listing = Mapping[str, HubFile]


def repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}").absolute()


def snapshot_folder(repo: str, commit: str) -> Path:
    return repo_folder(repo).joinpath("snapshots", commit)


def cached_commit(source: HubSource) -> str:
    """The commit that the cache records for a branch or tag. Otherwise the revision as given."""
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
    """Lists the downloaded files only. For a cache that another tool filled without a listing."""
    folder = snapshot_folder(repo, commit)
    found = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {
        name: HubFile(
            repo=repo, commit=commit, name=name, size=path.stat().st_size, blob_id=commit + name
        )
        for name, path in found.items()
    }
