"""Makes a model's files ready for an engine: downloads, verifies and converts them.

`hub` and the converter are slow to import, so they are imported only when there is work for them.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from fit.launch import Engine
from fit.shape import ModelShape
from placement.config.catalogue import ModelSpec
from placement.errors import ModelError
from placement.models.records import ConfigReader, ModelFiles
from placement.models.store.disk import (
    combined_digest,
    describe_mismatch,
    digest_of,
    known_digest,
    require_room,
)
from placement.models.store.hub_cache import HubFile, bytes_to_download, quarantine, require_digest
from placement.models.store.inspection import Parts, inspect_declared
from placement.models.store.sources import Located, SourceFile, errors_naming, locate_declared
from placement.storage.files import exclusively


def fetch(spec: ModelSpec, engine: Engine, reader: ConfigReader | None = None) -> ModelFiles:
    """Blocks until the files are ready. Safe to call from many processes. Raises ModelError."""
    if spec.memory:
        return _fetch_declared(spec, inspect_declared(spec, spec.memory).shapes[engine])
    parts = Parts(spec, reader)
    parts.shape(engine)  # Raises, before any download, if the engine cannot run the model.
    for part in parts.used_by(engine):
        if not part.weights:
            raise ModelError(
                f"{part.source}: holds a config.json and no safetensors or GGUF weights, "
                "so it can be planned but not served"
            )
    with errors_naming(spec.source):
        _check_pin_against_listing(parts.main, spec.sha256)
        _require_room(parts, engine)
    main = _prepare(parts, parts.main, engine, spec.sha256)
    projector = parts.projector if parts.projector in parts.used_by(engine) else None
    with errors_naming(spec.source):
        digests = [known_digest(file.path) for file in parts.main.weights]
    applied = parts.with_loras(engine)
    return ModelFiles(
        path=main[0],
        weights=main[1],
        projector=_prepare(parts, projector, engine)[0] if projector else None,
        draft=_prepare(parts, parts.draft, engine)[0] if parts.draft else None,
        loras={part.source: _prepare(parts, part, engine)[0] for part in applied.parts},
        lora_faults=applied.faults,
        shape=parts.shape(engine),
        sha256=_combined_if_known(digests),
    )


def verified_digest(spec: ModelSpec) -> str:
    """Hashes a fetched model's weights, and checks each download against the Hub's digest."""
    main = locate_declared(spec.source) if spec.memory else Parts(spec).main
    with errors_naming(spec.source):
        return _hash_weights(main)


def _fetch_declared(spec: ModelSpec, shape: ModelShape) -> ModelFiles:
    model = locate_declared(spec.source)
    with errors_naming(spec.source):
        _download(model.files)
    weights = tuple(file.path for file in model.weights)
    path = model.config.path.parent if model.config else next(iter(weights), Path(spec.source))
    return ModelFiles(path=path, weights=weights, shape=shape)


def _combined_if_known(digests: Sequence[str | None]) -> str | None:
    known = [digest for digest in digests if digest]
    return combined_digest(known) if len(known) == len(digests) else None


def _check_pin_against_listing(part: Located, pinned: str | None) -> None:
    """Refuses, before any download, a pinned digest that the Hub's listing contradicts."""
    origins = [file.origin for file in part.weights]
    listed = _combined_if_known([o.sha256 if isinstance(o, HubFile) else None for o in origins])
    if pinned and listed and listed != pinned:
        raise ModelError(describe_mismatch(listed, pinned))


def _missing(files: Iterable[SourceFile]) -> list[tuple[Path, HubFile]]:
    return [(f.path, f.origin) for f in files if isinstance(f.origin, HubFile) and not f.present]


def _require_room(parts: Parts, engine: Engine) -> None:
    needs = []
    for part in parts.used_by(engine):
        needs += [(path, bytes_to_download(remote)) for path, remote in _missing(part.files)]
        if (converted := parts.conversion(part, engine)) and not converted.exists():
            shape = parts.shape(engine)
            shape = shape if part is parts.main else shape.draft or shape
            needs.append((converted, shape.weight_bytes))
    require_room(needs)


def _prepare(
    parts: Parts, part: Located, engine: Engine, pinned: str | None = None
) -> tuple[Path, tuple[Path, ...]]:
    """Fetches one source. Returns the path to give the engine, and the files that hold weights."""
    converted = parts.conversion(part, engine)
    with errors_naming(part.source):
        _download(part.settings)
        if converted and not _is_usable(converted, pinned):
            _convert(part, converted, parts.quantize_of(part), pinned)
        weights = _fetch_weights(part, pinned)
    if converted:
        return converted, (converted,)
    return (part.config.path.parent if part.config else weights[0]), weights


def _download(files: Iterable[SourceFile]) -> None:
    for path, remote in _missing(files):
        from placement.models.store.hub import download

        download(path, remote)


def _fetch_weights(part: Located, pinned: str | None) -> tuple[Path, ...]:
    fresh = _missing(part.weights)
    _download(part.weights)
    if pinned and (found := _hash_weights(part)) != pinned:
        problem = describe_mismatch(found, pinned)
        if fresh:
            moved = [quarantine(path, remote) for path, remote in fresh]
            problem += f". The download is quarantined in {moved[0].parent}"
        raise ModelError(problem)
    return tuple(file.path for file in part.weights)


def _hash_weights(part: Located) -> str:
    digests = []
    for file in part.weights:
        digests.append(found := digest_of(file.path))
        if isinstance(file.origin, HubFile):
            require_digest(file.path, file.origin, found)
    return combined_digest(digests)


def _is_usable(converted: Path, pinned: str | None) -> bool:
    """Whether the converted file is usable. With a pinned digest it must also be unchanged."""
    return converted.exists() and not (pinned and known_digest(converted) is None)


def _convert(part: Located, target: Path, quantize: str | None, pinned: str | None) -> None:
    """Checks the tokenizer first, so that a refusal costs no download of weights."""
    from placement.models.convert.writer import Conversion

    assert part.config is not None
    with exclusively(target.parent / "lock"):
        if _is_usable(target, pinned):
            return
        conversion = Conversion(part.config.path.parent, name=Path(part.source).name)
        weights = _fetch_weights(part, pinned)
        partial = target.with_name("partial")
        try:
            conversion.write(weights, partial, quantize)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        for superseded in set(target.parent.glob("*.gguf")) - {target}:
            superseded.unlink(missing_ok=True)
        if pinned:
            digest_of(target)
