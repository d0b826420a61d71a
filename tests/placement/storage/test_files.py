"""Roost's own files: replaced whole, and never mistaken for absent."""

import errno
import os
from dataclasses import dataclass

import pytest

from placement.errors import InputError
from placement.storage.files import read_state, replace_file, write_state


@dataclass
class Note:
    text: str


def test_state_comes_back_and_only_its_owner_can_read_it(tmp_path):
    path = tmp_path / "new" / "note.json"
    assert read_state(path, 1, Note) is None
    write_state(path, 1, Note("é"))
    assert read_state(path, 1, Note) == Note("é")
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"version": 2, "words": []}', "has format 2"),
        (b'{"version": 1, "te', "damaged"),
        (b'{"version": 1, "text": "\xff"}', "damaged"),
        (b"", "damaged"),
    ],
)
def test_state_that_cannot_be_understood_is_an_error(tmp_path, content, cause):
    (tmp_path / "note.json").write_bytes(content)
    with pytest.raises(InputError, match=f"note.json.* {cause}"):
        read_state(tmp_path / "note.json", 1, Note)


def test_a_full_disk_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    replace_file(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        replace_file(tmp_path / "file", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]
