"""Finds the files that a source names, whether or not they are downloaded yet."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

from fit.units import MiB
from placement.config.catalogue.source import HubSource, parse_source
from placement.errors import ModelError
from placement.models.convert.support import parse_json
from placement.models.store import hub_cache, layout
from placement.models.store.disk import Stamp, describe_os_error, short_key, stamp_of
from placement.models.store.hub_cache import HubFile

MAX_CONFIG_BYTES = 16 * MiB
Role = Literal["model", "projector", "lora"]


class UnusableError(ModelError):
    """The files are valid, but this engine cannot run them."""


@dataclass(frozen=True, slots=True)
class SourceFile:
    """One version of a file. It compares unequal once the content changes, so it can key caches."""

    path: Path
    """Where it is, or will be once downloaded."""
    origin: HubFile | Stamp

    @property
    def present(self) -> bool:
        try:
            return self.path.stat().st_size == self.origin.size
        except FileNotFoundError:
            return False

    def open(self) -> BinaryIO:
        if isinstance(self.origin, HubFile) and not self.present:
            from placement.models.store.hub import open_remote

            return open_remote(self.origin)
        return self.path.open("rb")


@dataclass(frozen=True, slots=True, kw_only=True)
class Located:
    """The files that one source names."""

    source: str
    weights: tuple[SourceFile, ...]
    config: SourceFile | None = None
    """None for GGUF."""
    settings: tuple[SourceFile, ...] = ()
    """The small files of a safetensors model, `config` among them."""

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return self.settings + self.weights

    def settings_file(self, name: str) -> SourceFile | None:
        path = self.config and self.config.path.parent / name
        return next((file for file in self.settings if file.path == path), None)

    def read_json(self, name: str) -> Any:
        """Parses the file of this name in `settings`. Returns None if there is none."""
        if (file := self.settings_file(name)) is None:
            return None
        if file.origin.size > MAX_CONFIG_BYTES:
            raise ModelError(f"{name} is larger than the limit of {MAX_CONFIG_BYTES // MiB} MiB")
        with file.open() as stream:
            return parse_json(stream.read(file.origin.size), name)

    @property
    def identity(self) -> str:
        """A key for this version of the files: from blob ids on the Hub, else sizes and times."""
        return short_key(
            [
                file.origin.blob_id
                if isinstance(file.origin, HubFile)
                else (file.path.name, file.origin.size, file.origin.mtime_ns)
                for file in self.files
            ]
        )


@contextmanager
def errors_naming(source: str) -> Iterator[None]:
    """Turns an `OSError` into a `ModelError`, and starts each such message with the source."""
    try:
        yield
    except (ModelError, OSError) as error:
        text = describe_os_error(error) if isinstance(error, OSError) else str(error)
        kind = type(error) if isinstance(error, UnusableError) else ModelError
        raise kind(text if text.startswith(source) else f"{source}: {text}") from error


def locate(source: str, role: Role = "model", offline: bool = False) -> Located:
    """Asks the Hub only if the repository's listing is not cached, and never if `offline`."""
    with errors_naming(source):
        parsed = parse_source(source)
        if isinstance(parsed, HubSource):
            return _on_hub(source, parsed, role, offline)
        return _on_disk(source, parsed, role)


def locate_declared(source: str) -> Located:
    """`locate` for a command's model. Its files may be in any format, so a local file is taken as
    it is, and the files of a local folder are not listed."""
    path = parse_source(source)
    with errors_naming(source):
        if isinstance(path, Path) and path.is_dir():
            return Located(source=source, weights=())
        if isinstance(path, Path) and path.is_file():
            return Located(source=source, weights=(SourceFile(path, stamp_of(path)),))
    return locate(source)


def _on_hub(source: str, hub_source: HubSource, role: Role, offline: bool) -> Located:
    repo, commit = hub_source.repo, hub_cache.cached_commit(hub_source)
    listing = hub_cache.cached_listing(repo, commit)
    if listing is None and offline:
        listing = hub_cache.snapshot_listing(repo, commit)
    elif listing is None:
        from placement.models.store import hub

        listing = hub.listing(hub_source)
    folder = hub_cache.snapshot_folder(repo, next((file.commit for file in listing.values()), ""))

    def file(name: str) -> SourceFile:
        if name not in listing or name.startswith("/") or ".." in name.split("/"):
            raise ModelError(f"the repository has no file {name}")
        return SourceFile(folder / name, listing[name])

    if hub_source.file:
        return _gguf(source, hub_source.file, file)
    return _choose_files(source, listing, file, hub_source.quant, role)


def _on_disk(source: str, path: Path, role: Role) -> Located:
    if not path.exists():
        unmounted = not path.parent.exists() and re.fullmatch(r"[\w.-]+", path.parent.name)
        hub_name = f"{path.parent.name}/{path.name}"
        guess = unmounted and not layout.is_gguf(path.name)
        advice = f"for a model on the Hub, write hf://{hub_name}" if guess else "correct the path"
        raise ModelError(f"no such file or folder; {advice}")
    whole = path.is_dir() or path.name == "config.json" or path.suffix == ".safetensors"
    folder = path if path.is_dir() else path.parent

    def file(name: str) -> SourceFile:
        if not (found := folder / name).is_file():
            raise ModelError(f"{name} is {'not a regular file' if found.exists() else 'missing'}")
        return SourceFile(found, stamp_of(found))

    if not whole:
        return _gguf(source, path.name, file)
    names = []
    for entry in os.scandir(folder):
        if entry.is_dir() and layout.SETTINGS_FOLDER.fullmatch(entry.name):
            names += [f"{entry.name}/{sub.name}" for sub in os.scandir(entry) if sub.is_file()]
        elif not entry.is_dir():
            names.append(entry.name)
    located = _choose_files(source, names, file, None, role)
    if path.suffix == ".safetensors" and path not in (folder, *(f.path for f in located.weights)):
        raise ModelError("is not among the weights of the model in its folder; name the folder")
    return located


def _gguf(source: str, name: str, file: Callable[[str], SourceFile]) -> Located:
    return Located(source=source, weights=tuple(map(file, layout.gguf_shards(name))))


def _choose_files(
    source: str,
    names: Collection[str],
    file: Callable[[str], SourceFile],
    quant: str | None,
    role: Role,
) -> Located:
    gguf, projector = any(map(layout.is_gguf, names)), role == "projector"
    peft = "adapter_config.json" in names and not quant
    if role == "lora" and peft and ("adapter_model.safetensors" in names or not gguf):
        config, weights = file("adapter_config.json"), file("adapter_model.safetensors")
        return Located(source=source, weights=(weights,), config=config, settings=(config,))
    if role == "lora" and not gguf:
        raise ModelError("holds neither a GGUF file nor an adapter_config.json")
    if peft and not gguf and "config.json" not in names:
        raise ModelError("is a LoRA adapter; name its base model as `source`, and this as `lora`")
    if role == "model" and not quant and "config.json" in names:
        shards = layout.safetensors_files(names)
        if shards or not gguf:
            settings = {name: file(name) for name in layout.settings_files(names)}
            return Located(
                source=source,
                weights=tuple(map(file, shards)),
                config=settings["config.json"],
                settings=tuple(settings.values()),
            )
    if not (gguf or quant or projector):
        raise ModelError("holds neither a GGUF file nor a config.json")
    return _gguf(source, layout.choose_gguf(names, quant, projector), file)
