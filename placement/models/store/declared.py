"""The files of a model whose memory is declared. Only its own server reads them."""

from pathlib import Path

from fit.engines import readers_of
from fit.shape import declared_shape
from placement.config.catalogue import ModelSpec
from placement.config.catalogue.commands import Memory
from placement.config.catalogue.source import parse_source
from placement.models.store.disk import short_key, stamp_of
from placement.models.store.likeness import likeness
from placement.models.store.records import Inspection
from placement.models.store.sources import Located, SourceFile, concerning, locate


def locate_declared(spec: ModelSpec) -> Located:
    """A local folder may hold anything, so none of its files is listed. Raises `ModelError`."""
    path = parse_source(spec.source)
    with concerning(spec.source):
        if isinstance(path, Path) and path.is_dir():
            return Located(source=spec.source, weights=())
        if isinstance(path, Path) and path.is_file():
            return Located(source=spec.source, weights=(SourceFile(path, stamp_of(path)),))
    return locate(spec.source)


def inspect_declared(spec: ModelSpec, memory: Memory) -> Inspection:
    model, engines = locate_declared(spec), readers_of("any")
    present = all(file.present for file in model.files)
    return Inspection(
        shapes=dict.fromkeys(engines, declared_shape(memory.ram, memory.gpu)),
        on_disk=frozenset(engines if present else ()),
        likeness=likeness([model]),
        fingerprint=short_key(model.identity, spec.source, spec.engine, memory.ram, memory.gpu),
    )
