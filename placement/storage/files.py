"""Atomic file writes, and the versioned JSON format of Roost's own files."""

import uuid
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

import msgspec
from boltons.fileutils import atomic_save

from placement.errors import InputError

Record = TypeVar("Record")


class _Versioned(msgspec.Struct):
    version: int


def replace_file(path: Path, content: bytes, mode: int | None = None) -> None:
    """Writes the file and its folders. A crash or a full disk leaves the old file whole.

    Without `mode` the file keeps the permissions that it had. Raises `OSError`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # The draft has a unique name, so that concurrent writers do not collide.
    draft = path.with_name(f".draft-{uuid.uuid4().hex}")
    try:
        with atomic_save(str(path), part_file=draft.name, file_perms=mode) as file:
            assert file
            file.write(content)
    finally:
        # boltons leaves the draft behind when the disk fills as it flushes.
        draft.unlink(missing_ok=True)


def format_version(content: bytes) -> int:
    """The `version` of a JSON document. Raises `msgspec.DecodeError` if it has none."""
    return msgspec.json.decode(content, type=_Versioned).version


def write_state(path: Path, version: int, record: object) -> None:
    """Stores a dataclass or a struct as JSON, with its format's version, for this user only."""
    content = msgspec.json.encode({"version": version, **msgspec.to_builtins(record)})
    replace_file(path, msgspec.json.format(content) + b"\n", mode=0o600)


def read_state(path: Path, version: int, kind: type[Record]) -> Record | None:
    """What `write_state` stored, or None if there is no such file.

    Raises `InputError` for a file that cannot be understood. Such a file must not count as absent,
    as a cache would, because the next write would then destroy it.
    """
    try:
        content = path.read_bytes()
        if (found := format_version(content)) != version:
            raise InputError(f"{path} has format {found}, and this release reads {version}.")
        return msgspec.json.decode(content, type=kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or delete it.") from None


def exclusively(lock_path: Path, timeout_s: float = -1) -> AbstractContextManager[object]:
    """A lock against other threads and processes. It is released if the process dies."""
    from filelock import FileLock

    return FileLock(lock_path, timeout=timeout_s)
