"""Asks the Hugging Face Hub for listings and for parts of files. Slow to import."""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    tqdm,
)

from fit.units import KiB, MiB
from placement.config.catalogue.source import HubSource
from placement.errors import ModelError
from placement.models.store import hub_cache
from placement.models.store.disk import (
    digest_of,
    exclusively,
    hash_file,
    remember_digest,
    short_key,
    stamp_of,
)
from placement.models.store.hub_cache import HubFile, Listing, repo_folder
from placement.models.store.sources import SourceFile

constants.HF_HUB_DISABLE_TELEMETRY = True
# `refresh` asks for no file on purpose.
logging.getLogger(snapshot_download.__module__).addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)

_FIRST_READ_BYTES = 128 * KiB
_LARGEST_READ_BYTES = 4 * MiB

_unlisted: set[Path] = set()
"""Snapshots served without a listing, so that an absent Hub is waited for only once."""


@contextmanager
def explained(doing: str, mend: str = "check the network, or HF_ENDPOINT") -> Iterator[None]:
    """Turns the client's errors into ModelError. Those of the local disk pass through."""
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
        raise ModelError(f"cannot {doing} at {constants.ENDPOINT}: {reason}; {mend}") from error


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def refresh(source: HubSource) -> Listing:
    """Caches the revision's present commit and its listing, and downloads no file."""
    repo, revision = source.repo, source.revision
    with explained("list the repository"):
        # `snapshot_download` has no time limit, and hides a Hub that is out of reach.
        api = HfApi()
        info = api.model_info(repo, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        snapshot_download(repo, revision=revision, ignore_patterns="*", tqdm_class=_NoBar)
    commit = hub_cache.cached_commit(source)
    if (found := hub_cache.cached_listing(repo, commit)) is None:
        # The Hub masks a gated repository's hashes, and the client keeps no listing that has such.
        if info.gated:
            with explained("list the repository"):
                api.auth_check(repo)
        raise ModelError(f"cannot keep the repository's listing in {hub_cache.repo_folder(repo)}")
    return found


def listing(source: HubSource) -> Listing:
    """Falls back on the files in the cache when the Hub cannot be asked."""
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


def url_of(file: HubFile) -> str:
    return hf_hub_url(file.repo, file.name, revision=file.commit)


def open_remote(file: HubFile) -> BinaryIO:
    """The file, read by range requests. Its start, where the header is, is fetched at once."""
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
            explained(f"read the header of {self.name}"),
            # A model of many shards meets the Hub's rate limit. Other failures are told at once.
            http_stream_backoff(
                "GET",
                url_of(self._file),
                retry_on_status_codes=HTTPStatus.TOO_MANY_REQUESTS,
                retry_on_exceptions=(),
                headers=headers,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response,
        ):
            hf_raise_for_status(response)
            # A mirror may ignore the range and send it all: hang up once the part has come.
            first = start if response.status_code == 206 else 0
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if first + len(data) > end:
                    break
            if first + len(data) < end:
                raise OSError("the reply was cut short")
        return bytes(data[start - first : end - first])


# JOINED from download.py:
# Downloads into the Hugging Face cache, resuming across runs and checking each digest.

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
