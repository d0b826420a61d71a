"""The catalogue that a cluster last ran with, stored on its head so that a new start resumes it.

The stored one wins until the file that Roost is started with changes. Then the file wins.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from placement.config.catalogue import Catalogue
from placement.config.yaml_file import load_record
from placement.errors import InputError
from placement.protocol.messages import VersionedCatalogue
from placement.storage.files import read_state, write_state

VERSION = 1


@dataclass(frozen=True, slots=True)
class _Record:
    file_digest: str
    """Of the settings that the file had when it was last deployed."""
    catalogue: dict[str, Any]
    previous: dict[str, Any] | None


class AppliedCatalogue:
    def __init__(self, path: Path, note: Callable[[str], None]) -> None:
        self._path = path
        self._note = note
        self._file_digest = ""
        self._stored: VersionedCatalogue | None = None
        try:
            if record := read_state(path, VERSION, _Record):
                previous = load_record(record.previous, Catalogue) if record.previous else None
                self._stored = VersionedCatalogue(
                    0, load_record(record.catalogue, Catalogue), previous
                )
                self._file_digest = record.file_digest
        except InputError as error:
            kept = path.with_suffix(".unreadable")
            with suppress(OSError):
                path.replace(kept)
            note(f"The stored catalogue cannot be used, and is kept as {kept}: {error}")

    def resume(self, file: Catalogue) -> VersionedCatalogue:
        """What to run, for a start with this file."""
        stored = self._stored
        if stored and not self.file_changed(file):
            if stored.catalogue != file:
                self._note("The file is unchanged, so the catalogue last applied is used instead.")
            return stored
        edition = VersionedCatalogue(0, file)
        self.save(edition, from_file=True)
        return edition

    def file_changed(self, file: Catalogue) -> bool:
        return _digest(file) != self._file_digest

    def save(self, edition: VersionedCatalogue, from_file: bool) -> None:
        if from_file:
            self._file_digest = _digest(edition.catalogue)
        previous = _settings(edition.previous) if edition.previous else None
        record = _Record(self._file_digest, _settings(edition.catalogue), previous)
        try:
            write_state(self._path, VERSION, record)
        except OSError as error:
            self._note(f"The catalogue was not stored in {self._path}: {error.strerror}.")


def _settings(catalogue: Catalogue) -> dict[str, Any]:
    """Without defaults, so that a release which adds a key sees no change."""
    return catalogue.model_dump(mode="json", exclude_defaults=True)


def _digest(catalogue: Catalogue) -> str:
    return sha256(catalogue.model_dump_json(exclude_defaults=True).encode()).hexdigest()
