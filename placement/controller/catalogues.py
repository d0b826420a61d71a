"""The controller's catalogue: its versions, the checks before a change, and its copy on disk."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from placement.config.catalogue import Catalogue
from placement.config.yaml_file import load_record
from placement.controller import ray_store
from placement.controller.connections import NodeConnections
from placement.controller.messages import VersionedCatalogue
from placement.errors import InputError
from placement.protocol.questions import ReadModels
from placement.scheduler import model_checks
from placement.scheduler.state import SchedulerState
from placement.storage.files import read_state, write_state

VERSION = 1


@dataclass(frozen=True, slots=True)
class _CatalogueFile:
    file_digest: str
    """A digest of the settings that models.yaml had when it was last deployed."""
    catalogue: dict[str, Any]
    previous: dict[str, Any] | None


class AppliedCatalogue:
    """The catalogue that a cluster last ran with, stored on the head for the next run.

    It takes precedence over the models.yaml that Roost starts with, until that file changes.
    """

    def __init__(self, path: Path, note: Callable[[str], object]) -> None:
        self._path = path
        self._note = note
        self._file_digest = ""
        self._stored: VersionedCatalogue | None = None
        try:
            if record := read_state(path, VERSION, _CatalogueFile):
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
        """The catalogue to run when Roost is started with `file`."""
        stored = self._stored
        if stored and not self.file_changed(file):
            if stored.catalogue != file:
                self._note("The file is unchanged, so the catalogue last applied is used instead.")
            return stored
        versioned = VersionedCatalogue(0, file)
        self.save(versioned, from_file=True)
        return versioned

    def file_changed(self, file: Catalogue) -> bool:
        return _digest(file) != self._file_digest

    def save(self, versioned: VersionedCatalogue, from_file: bool) -> None:
        if from_file:
            self._file_digest = _digest(versioned.catalogue)
        previous = _settings(versioned.previous) if versioned.previous else None
        record = _CatalogueFile(self._file_digest, _settings(versioned.catalogue), previous)
        try:
            write_state(self._path, VERSION, record)
        except OSError as error:
            self._note(f"The catalogue was not stored in {self._path}: {error.strerror}.")


class CurrentCatalogue:
    """The catalogue in force. `applied` is None on one machine, which starts from its file."""

    def __init__(
        self, controller_id: str, file: Catalogue, applied: AppliedCatalogue | None
    ) -> None:
        self._controller_id = controller_id
        self.applied = applied
        self.versioned = ray_store.load_catalogue(controller_id) or (
            applied.resume(file) if applied else VersionedCatalogue(0, file)
        )

    def replace(self, catalogue: Catalogue, from_file: bool) -> None:
        old = self.versioned
        # Applying the same catalogue twice must not lose the one that `--undo` returns to.
        previous = old.previous if catalogue == old.catalogue else old.catalogue
        new = VersionedCatalogue(old.number + 1, catalogue, previous)
        ray_store.save_catalogue(self._controller_id, new)
        self.versioned = new
        if self.applied:
            self.applied.save(new, from_file)

    async def objection(
        self, new: Catalogue, force: bool, cluster: SchedulerState, nodes: NodeConnections
    ) -> model_checks.Objection | None:
        """Why `new` must not be applied. Unless forced, the nodes read its changed models."""
        old = self.versioned.catalogue
        if (restart := model_checks.needs_restart(old, new)) or force:
            return restart
        if not (names := model_checks.models_to_check(cluster, old, new)):
            return None
        subject = ReadModels(new, names, model_checks.READING_S)
        readings = await nodes.ask(cluster.nodes, subject, model_checks.READING_S + 5)
        cluster.now = time.monotonic()
        # A model that fits none of the present nodes may fit one that the autoscaler adds.
        snapshot = None if cluster.can_grow else cluster.snapshot()
        labels = {node: each.labels for node, each in cluster.descriptions.items()}
        return await asyncio.to_thread(
            model_checks.unservable, new, names, readings, snapshot, labels
        )


def _settings(catalogue: Catalogue) -> dict[str, Any]:
    """Leaves out defaults, so that a release which adds a key does not see a changed file."""
    return catalogue.model_dump(mode="json", exclude_defaults=True)


def _digest(catalogue: Catalogue) -> str:
    return sha256(catalogue.model_dump_json(exclude_defaults=True).encode()).hexdigest()
