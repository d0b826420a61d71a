"""Downloads into the Hugging Face cache, resuming across runs and checking each digest."""

import os
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from placement.errors import ModelError
from placement.models.store.digests import digest_of, hash_file, remember_digest
from placement.models.store.disk import exclusively, short_key, stamp_of
from placement.models.store.hub import explained, url_of
from placement.models.store.hub_cache import HubFile, repo_folder
from placement.models.store.sources import SourceFile

_RETRY = "try again, and it will resume"


def bytes_to_download(file: HubFile) -> int:
    partial = _partial_path(file)
    return max(0, file.size - partial.stat().st_size) if partial.exists() else file.size


def download(file: SourceFile, remote: HubFile) -> None:
    """The file appears under its name only when it is whole and matches the Hub's digest."""
    folder = repo_folder(remote.repo)
    with (
        exclusively(folder.parent / ".locks" / folder.name / f"{short_key(remote.blob_id)}.lock"),
        explained(f"download {remote.name}", _RETRY),
    ):
        if file.present:
            return
        if file.path.exists():
            quarantine(file.path, remote)
        resumable = remote.sha256 and remote.size <= constants.MAX_HTTP_DOWNLOAD_SIZE
        checked = _download_blob(remote) if resumable else None
        hf_hub_download(remote.repo, remote.name, revision=remote.commit)
        if checked and remote.sha256 and file.path.exists() and file.path.samefile(checked):
            remember_digest(file.path, stamp_of(file.path), remote.sha256)
        if remote.sha256:
            require_digest(file.path, remote, digest_of(file.path), remote.sha256)


def require_digest(path: Path, remote: HubFile, found: str, expected: str) -> None:
    if found != expected:
        raise ModelError(
            f"the download of {remote.name} has sha256 {found}, not {expected}; it is quarantined "
            f"as {quarantine(path, remote)}, and the next try downloads it afresh"
        )


def quarantine(path: Path, remote: HubFile) -> Path:
    """Moves the bytes out of the cache's reach, by a rename, which a full disk cannot fail."""
    target = repo_folder(remote.repo) / "quarantine" / f"{Path(remote.name).name}.rejected"
    target.parent.mkdir(exist_ok=True)
    blob = path.parent / path.readlink() if path.is_symlink() else path
    path.resolve().replace(target)
    blob.unlink(missing_ok=True)
    path.unlink(missing_ok=True)
    return target


def _partial_path(file: HubFile) -> Path:
    return repo_folder(file.repo) / "blobs" / f"{short_key(file.blob_id)}.incomplete"


def _download_blob(remote: HubFile) -> Path | None:
    """Puts the blob where `hf_hub_download` will find it: that call drops a partial download.

    Returns the blob if it was downloaded and checked here.
    """
    url, partial = url_of(remote), _partial_path(remote)
    etag = get_hf_file_metadata(url).etag or ""
    blob = partial.parent / etag
    if not etag.isalnum() or blob.exists():
        return None
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("ab") as file:
        if file.tell() < remote.size:
            http_get(
                url,
                file,
                resume_size=file.tell(),
                headers=build_hf_headers(),
                expected_size=remote.size,
                displayed_filename=remote.name,
            )
        file.flush()
        os.fsync(file.fileno())
    require_digest(partial, remote, hash_file(partial), remote.sha256 or "")
    return partial.replace(blob)
