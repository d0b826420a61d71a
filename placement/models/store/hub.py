"""Talks to the Hugging Face Hub: lists repositories, reads headers and downloads files.

This module is slow to import. It uses huggingface_hub's lower-level calls in two places.
`hf_hub_download` deletes a partial file when it fails and does not hash what it fetched over HTTP,
so `download` resumes and hashes by itself. `HfFileSystem` assumes that a reply is the range that it
asked for, and so misreads a mirror that ignores ranges: hence `_RangeReader`.
"""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import HfApi, constants, errors, hf_hub_url, snapshot_download
from huggingface_hub.file_download import get_hf_file_metadata, hf_hub_download, http_get
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    tqdm,
)

from fit.units import KiB, MiB
from placement.config.catalogue.source import HubSource
from placement.errors import ModelError
from placement.models.store import disk, hub_cache
from placement.models.store.hub_cache import HubFile, Listing, repo_folder
from placement.storage.files import exclusively

constants.HF_HUB_DISABLE_TELEMETRY = True
# `refresh` calls `snapshot_download` with every file ignored, which would log this warning.
logging.getLogger(snapshot_download.__module__).addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)

_FIRST_READ_BYTES = 128 * KiB
_LARGEST_READ_BYTES = 4 * MiB

_unlisted: set[Path] = set()
"""Cached snapshots for which the Hub could not be reached. It is not asked about them again."""


@contextmanager
def _explained(doing: str, advice: str = "check the network, or HF_ENDPOINT") -> Iterator[None]:
    """Turns huggingface_hub's errors into `ModelError`. Errors of the local disk pass through."""
    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(
            "the repository is gated; accept its terms on the Hub and set HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            "no such repository; check its name, or set HF_TOKEN if it is private"
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelError("no such revision; check what follows the @") from None
    except (errors.HTTPError, OSError, ValueError) as error:  # type: ignore[attr-defined]
        if isinstance(error, OSError) and error.errno is not None:
            raise
        if constants.is_offline_mode():
            raise ModelError(f"cannot {doing} while HF_HUB_OFFLINE is set; unset it") from None
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        reason = (str(cause or error).strip() or type(error).__name__).splitlines()[0]
        raise ModelError(f"cannot {doing} at {constants.ENDPOINT}: {reason}; {advice}") from error


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def refresh(source: HubSource) -> Listing:
    """Updates the cache with the revision's current commit and file list. Downloads no file."""
    repo, revision = source.repo, source.revision
    with _explained("list the repository"):
        # Call `model_info` first: `snapshot_download` has no time limit, and silently falls back on
        # the cache when the Hub is out of reach.
        api = HfApi()
        info = api.model_info(repo, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        snapshot_download(repo, revision=revision, ignore_patterns="*", tqdm_class=_NoBar)
    commit = hub_cache.cached_commit(source)
    if (found := hub_cache.cached_listing(repo, commit)) is None:
        # The Hub masks the hashes of a gated repository, and such a listing is not cached.
        if info.gated:
            with _explained("list the repository"):
                api.auth_check(repo)
        raise ModelError(f"cannot keep the repository's listing in {repo_folder(repo)}")
    return found


def listing(source: HubSource) -> Listing:
    """The repository's files according to the Hub or, if it cannot be asked, to the cache."""
    commit = hub_cache.cached_commit(source)
    folder = hub_cache.snapshot_folder(source.repo, commit)
    if folder not in _unlisted:
        try:
            return refresh(source)
        except ModelError:
            if not hub_cache.snapshot_listing(source.repo, commit):
                raise
            _unlisted.add(folder)
    return hub_cache.snapshot_listing(source.repo, commit)


def _url_of(file: HubFile) -> str:
    return hf_hub_url(file.repo, file.name, revision=file.commit)


def open_remote(file: HubFile) -> BinaryIO:
    """Opens a file for reading by HTTP range requests, and fetches its first block at once."""
    return io.BufferedReader(_RangeReader(file))


class _RangeReader(io.RawIOBase):
    def __init__(self, file: HubFile) -> None:
        self.name = file.name
        self._file = file
        self._position = 0
        self._start = 0
        self._block = self._request(0, _FIRST_READ_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        if not 0 <= self._position - self._start < len(self._block):
            ahead = min(4 * len(self._block), _LARGEST_READ_BYTES)
            self._block = self._request(self._position, max(len(buffer), ahead))
            self._start = self._position
        data = memoryview(self._block)[self._position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _request(self, start: int, length: int) -> bytes:
        end = min(start + length, self._file.size)
        if end <= start:
            return b""
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
        with (
            _explained(f"read the header of {self.name}"),
            # Retry only on the rate limit, which a model of many shards can hit.
            http_stream_backoff(
                "GET",
                _url_of(self._file),
                retry_on_status_codes=HTTPStatus.TOO_MANY_REQUESTS,
                retry_on_exceptions=(),
                headers=headers,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response,
        ):
            hf_raise_for_status(response)
            # A mirror may ignore the range and send the whole file. Stop once the range is in.
            first = start if response.status_code == 206 else 0
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if first + len(data) > end:
                    break
            if first + len(data) < end:
                raise OSError("the reply was cut short")
        return bytes(data[start - first : end - first])


def download(path: Path, remote: HubFile) -> None:
    """Downloads a file to `path` in the cache, resuming an earlier try, and checks its digest."""
    folder = repo_folder(remote.repo)
    lock = folder.parent / ".locks" / folder.name / f"{disk.short_key(remote.blob_id)}.lock"
    advice = "try again, and it will resume"
    with exclusively(lock), _explained(f"download {remote.name}", advice):
        if path.exists():
            if path.stat().st_size == remote.size:
                return
            hub_cache.quarantine(path, remote)
        resumable = remote.sha256 and remote.size <= constants.MAX_HTTP_DOWNLOAD_SIZE
        checked = _download_blob(remote) if resumable else None
        hf_hub_download(remote.repo, remote.name, revision=remote.commit)
        if checked and remote.sha256 and path.exists() and path.samefile(checked):
            disk.remember_digest(path, disk.stamp_of(path), remote.sha256)
        if remote.sha256:
            hub_cache.require_digest(path, remote, disk.digest_of(path))


def _download_blob(remote: HubFile) -> Path | None:
    """Downloads the file's content into the cache's blobs, where `hf_hub_download` then finds it.

    Returns the blob if this call downloaded and checked it, and otherwise None.
    """
    url, partial = _url_of(remote), hub_cache.partial_path(remote)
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
    hub_cache.require_digest(partial, remote, disk.hash_file(partial))
    return partial.replace(blob)
