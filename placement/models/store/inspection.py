"""Works out a catalogue entry's shape for each engine from its headers, downloading no weights."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from fit.engines import BUILT_IN, DESCRIPTIONS, readers_of
from fit.engines.description import FileFormat
from fit.launch import Engine
from fit.shape import ModelShape, declared_shape
from placement.config.catalogue import ModelSpec
from placement.config.catalogue.commands import Memory
from placement.config.catalogue.schema import Task
from placement.errors import ModelError
from placement.headers import read_gguf, read_safetensors, shape_as_gguf, with_companions
from placement.headers.config import is_understood, read_pooling
from placement.headers.safetensors import read_entries
from placement.models.convert import support
from placement.models.convert.support import Config, NotConvertibleError
from placement.models.records import ConfigReader, Inspection
from placement.models.store.disk import short_key, stamp_of
from placement.models.store.hub_cache import HubFile
from placement.models.store.lora import AppliedLoras, LoraParts
from placement.models.store.sources import (
    Located,
    SourceFile,
    UnusableError,
    errors_naming,
    locate,
    locate_declared,
)
from placement.models.store.usage import conversion_folder

_CACHE_SIZE = 4096
_GGUF_ENGINES = readers_of("gguf")
_WEIGHT_TYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


class Parts:
    """The located files of one catalogue entry: its model, projector, draft model and adapters."""

    def __init__(self, spec: ModelSpec, reader: ConfigReader | None = None) -> None:
        self._spec, self._reader = spec, reader
        self.main = locate(spec.source)
        self.projector = locate(spec.projector, "projector") if spec.projector else None
        self.draft = locate(spec.draft) if spec.draft else None
        self.loras = LoraParts(spec)

    def used_by(self, engine: Engine) -> list[Located]:
        projector = self.projector if engine in _GGUF_ENGINES else None
        loras = self.with_loras(engine).parts if self.loras.found else ()
        return [part for part in (self.main, projector, self.draft, *loras) if part]

    def conversion(self, part: Located, engine: Engine) -> Path | None:
        """Where the converted copy of `part` is kept, if `engine` needs one."""
        if part.config is None or engine not in _GGUF_ENGINES:
            return None
        quantize = self.quantize_of(part)
        name = f"{quantize or 'full'}-{short_key(part.identity, support.VERSION)}.gguf"
        return conversion_folder(part.source, quantize) / name

    def quantize_of(self, part: Located) -> str | None:
        return self._spec.quantize if part is self.main else None

    def shape(self, engine: Engine) -> ModelShape:
        """The shape as `engine` would load it. Raises `ModelError` if the engine cannot run it."""
        return self.with_loras(engine).shape

    def with_loras(self, engine: Engine) -> AppliedLoras:
        shape = self._shape(self.main, engine)
        draft = self._shape(self.draft, engine) if self.draft else None
        shape = as_launched(shape, engine, self._spec.task, self.projector, draft)
        return self.loras.applied(shape, engine)

    def _shape(self, part: Located, engine: Engine) -> ModelShape:
        with errors_naming(part.source):
            by_format = _shapes(part, self.quantize_of(part), self._reader)
            shape = by_format[DESCRIPTIONS[engine].file_format]
            if isinstance(shape, str):
                raise UnusableError(shape.replace("{engine}", engine))
            converted = self.conversion(part, engine)
            if converted and converted.exists():
                try:
                    made = _gguf_shape((SourceFile(converted, stamp_of(converted)),))
                    return _pooled(made, shape.pooling)
                except ModelError:
                    converted.unlink(missing_ok=True)  # Damaged. `fetch` will convert it again.
            return shape


def inspect(spec: ModelSpec, reader: ConfigReader | None = None) -> Inspection:
    """Downloads no weights, and needs no network for cached files. Raises ModelError."""
    if spec.memory:
        return inspect_declared(spec, spec.memory)
    parts = Parts(spec, reader)
    shapes, unusable, lora_faults = {}, {}, {}
    for engine in BUILT_IN:
        try:
            applied = parts.with_loras(engine)
            shapes[engine] = applied.shape
            if applied.faults:
                lora_faults[engine] = applied.faults
        except UnusableError as error:
            unusable[engine] = str(error)
    every_part = [part for part in (parts.main, parts.projector, parts.draft) if part]
    every_part += parts.loras.located
    return Inspection(
        shapes=shapes,
        unusable=unusable,
        lora_faults=lora_faults,
        on_disk=frozenset(engine for engine in shapes if _on_disk(parts, engine)),
        likeness=likeness(every_part),
        fingerprint=short_key([part.identity for part in every_part], spec.quantize),
    )


def _on_disk(parts: Parts, engine: Engine) -> bool:
    return all(
        part.weights
        and all(file.present for file in part.files)
        and ((converted := parts.conversion(part, engine)) is None or converted.exists())
        for part in parts.used_by(engine)
    )


def as_launched(
    shape: ModelShape,
    engine: Engine,
    task: Task,
    projector: Located | None,
    draft: ModelShape | None,
) -> ModelShape:
    """Adds to a shape what its catalogue entry sets: the task, projector and draft model."""
    if task in ("embed", "rerank"):
        shape = replace(shape, encoder=True, pooling="rank" if task == "rerank" else shape.pooling)
    if projector is None or engine not in _GGUF_ENGINES:
        return with_companions(shape, None, draft) if draft else shape
    with errors_naming(projector.source):
        return _with_projector(shape, projector.weights[0], draft)


@lru_cache(maxsize=_CACHE_SIZE)
def _with_projector(shape: ModelShape, file: SourceFile, draft: ModelShape | None) -> ModelShape:
    with file.open() as stream:
        return with_companions(shape, stream, draft)


@lru_cache(maxsize=_CACHE_SIZE)
def _gguf_shape(shards: tuple[SourceFile, ...]) -> ModelShape:
    with _opened(shards) as streams:
        return read_gguf(streams)


@lru_cache(maxsize=_CACHE_SIZE)
def _shapes(
    part: Located, quantize: str | None, reader: ConfigReader | None
) -> Mapping[FileFormat, ModelShape | str]:
    """By file format: the shape for engines that read it, or a message saying why there is none."""
    if part.config is None:
        if quantize:
            raise ModelError("is GGUF already, and `quantize` is for safetensors; remove the key")
        refusal = (
            f"{{engine}} does not read GGUF; use {_GGUF_ENGINES[0]}, or the model's safetensors"
        )
        return {"safetensors": refusal, "gguf": _gguf_shape(part.weights)}
    config = _read_config(part)
    pooling = read_pooling(part.read_json)
    converted: ModelShape | str
    with _opened(part.weights) as streams:
        from_engine = reader(config) if reader and not is_understood(config) else None
        stored = _pooled(read_safetensors(config, streams, from_engine), pooling.mode)
        # vLLM refuses a longer context than sentence-transformers' files give.
        context = min(stored.train_context, pooling.longest_input or stored.train_context)
        native: ModelShape | str = replace(stored, train_context=context)
        try:
            # A config with no weights is only planned, as if a GGUF build existed, so it need not
            # be convertible.
            if part.weights:
                support.family_of(config)
            weight_type = quantize or _weight_type(config, streams)
            converted = _pooled(shape_as_gguf(config, weight_type, from_engine), pooling.mode)
        except NotConvertibleError as error:
            converted = str(error)
    if quantize:
        native = "{engine} reads the weights unconverted, and `quantize` is set"
    return {"safetensors": native, "gguf": converted}


def _pooled(shape: ModelShape, pooling: str) -> ModelShape:
    """Marks the shape as an embedder with this pooling, unless it has a pooling already."""
    return replace(shape, encoder=True, pooling=pooling) if pooling and not shape.pooling else shape


def _read_config(part: Located) -> Config:
    config = part.read_json("config.json")
    if not isinstance(config, dict):
        raise ModelError("config.json does not hold a JSON object")
    # ModelOpt may keep its settings in a file of their own.
    if not config.get("quantization_config") and (side := part.read_json("hf_quant_config.json")):
        config["quantization_config"] = side
    return config


def _weight_type(config: Config, streams: Sequence[BinaryIO]) -> str:
    """The commonest type in the first shard. `config.json` can be wrong, so it is the fallback."""
    entries = read_entries(streams[0])[0].values() if streams else ()
    if found := Counter(entry.dtype for entry in entries if entry.dtype in _WEIGHT_TYPES.values()):
        return found.most_common(1)[0][0]
    return _WEIGHT_TYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "BF16")


@contextmanager
def _opened(files: Sequence[SourceFile]) -> Iterator[list[BinaryIO]]:
    """Opens the files in parallel, because each may take a round trip to the Hub."""
    with ExitStack() as stack:
        with ThreadPoolExecutor(8) as pool:
            streams = list(pool.map(lambda file: stack.enter_context(file.open()), files))
        yield streams


_SAMPLES = 32
_SAMPLE_BYTES = 4096


def likeness(parts: Iterable[Located]) -> str:
    """A key that is equal for copies of the same files, found without reading them whole."""
    keys = []
    for part in parts:
        with errors_naming(part.source):
            keys.append([_content_key(file) for file in part.files])
    return short_key(keys)


@lru_cache(maxsize=_CACHE_SIZE)
def _content_key(file: SourceFile) -> str:
    """Hashes samples from all through the file: fine-tunes of one model share size and header."""
    if isinstance(file.origin, HubFile):
        return file.origin.blob_id
    size = file.origin.size
    digest = hashlib.sha256(b"%d" % size)
    with file.open() as stream:
        for sample in range(_SAMPLES):
            stream.seek(max(0, size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def inspect_declared(spec: ModelSpec, memory: Memory) -> Inspection:
    """`inspect` for a command's model, whose memory is declared and whose headers are not read."""
    model, engines = locate_declared(spec.source), readers_of("any")
    present = all(file.present for file in model.files)
    return Inspection(
        shapes=dict.fromkeys(engines, declared_shape(memory.ram, memory.gpu)),
        on_disk=frozenset(engines if present else ()),
        likeness=likeness([model]),
        fingerprint=short_key(model.identity, spec.source, spec.engine, memory.ram, memory.gpu),
    )
