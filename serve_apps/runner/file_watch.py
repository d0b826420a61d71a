"""Notices when the files that an engine was started from are changed under it."""

import os
from collections.abc import Iterator
from pathlib import Path

from placement.config.catalogue.source import parse_source
from serve_apps.engines.interface import EngineOrder

_MODEL_SUFFIXES = frozenset({".gguf", ".jinja", ".json", ".model", ".safetensors", ".txt"})
"""The files of a model's folder that decide its answers."""
_Stamp = tuple[int, int, int]


class FileWatch:
    """Make it before the engine reads anything, and close it when the engine is gone."""

    def __init__(self, order: EngineOrder | None) -> None:
        self.stamps = {path: _stamp(path) for path in map(str, _inputs(order) if order else ())}
        self._mapped: dict[int, _Stamp | None] = {}
        for path in filter(None, (*order.files.weights, order.files.draft)) if order else ():
            self._mapped[os.open(path, os.O_PATH)] = self.stamps[str(path)]

    def changed(self) -> bool:
        """A new engine would read other bytes. A file that was only deleted has no successor."""
        return any(_stamp(path) not in (was, None) for path, was in self.stamps.items())

    def overwritten(self) -> bool:
        """The engine may have computed with other bytes, since it maps its weights.

        The kernel stamps a file before it writes to it, so whatever the engine said before this
        returns false is sound.
        """
        return any(_stamp(descriptor) != was for descriptor, was in self._mapped.items())

    def close(self) -> None:
        while self._mapped:
            os.close(self._mapped.popitem()[0])


def _stamp(file: str | int) -> _Stamp | None:
    try:
        status = os.stat(file)  # noqa: PTH116 - it takes a descriptor too
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _inputs(order: EngineOrder) -> Iterator[Path]:
    """What the engine reads, what that was converted from, and files in `args` such as adapters."""
    files, spec = order.files, order.spec
    yield from filter(None, (*files.weights, files.projector, files.draft))
    # An adapter that is missing is watched too, so that its arrival is noticed.
    for lora in spec.sources[1:]:
        if isinstance(path := parse_source(lora), Path) and not path.is_dir():
            yield path
    yield from (path for path in files.loras.values() if path.is_file())
    for source in map(parse_source, spec.sources):
        if isinstance(source, Path):
            folder = source.parent if source.suffix == ".safetensors" else source
            yield from (path for path in folder.glob("*") if path.suffix in _MODEL_SUFFIXES)
    for value in spec.args.values():
        # llama.cpp takes lists of adapters, each with a scale after a colon.
        words = str(value).replace(":", ",").split(",")
        yield from (Path(word) for word in words if os.path.isfile(word))  # noqa: PTH113
