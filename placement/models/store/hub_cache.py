"""Works on the Hugging Face cache directly, with no network: its listings and failed downloads.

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
from placement.errors import ModelError
from placement.models.store.disk import short_key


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


def bytes_to_download(file: HubFile) -> int:
    partial = partial_path(file)
    return max(0, file.size - partial.stat().st_size) if partial.exists() else file.size


def require_digest(path: Path, remote: HubFile, found: str) -> None:
    if remote.sha256 not in (None, found):
        raise ModelError(
            f"the download of {remote.name} has sha256 {found}, not {remote.sha256}; it is "
            f"quarantined as {quarantine(path, remote)}, and the next try downloads it afresh"
        )


def quarantine(path: Path, remote: HubFile) -> Path:
    """Moves a bad download out of the cache's blobs. It is a rename, so it works on a full disk."""
    target = repo_folder(remote.repo) / "quarantine" / f"{Path(remote.name).name}.rejected"
    target.parent.mkdir(exist_ok=True)
    blob = path.parent / path.readlink() if path.is_symlink() else path
    path.resolve().replace(target)
    blob.unlink(missing_ok=True)
    path.unlink(missing_ok=True)
    return target


def partial_path(file: HubFile) -> Path:
    return repo_folder(file.repo) / "blobs" / f"{short_key(file.blob_id)}.incomplete"
