"""Writes a converted GGUF file, streaming each tensor so that memory use stays small."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from tqdm import tqdm

from fit.units import MiB
from placement.errors import ModelError
from placement.headers.safetensors import read_entries
from placement.models.convert.architectures import (
    GgufRecipe,
    TargetTensor,
    bert_recipe,
    describe_bert,
    describe_llama,
    llama_recipe,
)
from placement.models.convert.support import NotConvertibleError, family_of, read_json

_CHUNK_BYTES = 2 * MiB
_KINDS = {"F32": Kind.F32, "F16": Kind.F16, "BF16": Kind.BF16}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def kind(self) -> Kind:
        if self.dtype not in _KINDS:
            raise NotConvertibleError(f"weights of type {self.dtype}")
        return _KINDS[self.dtype]


def stored_tensors(files: Sequence[Path]) -> dict[str, StoredTensor]:
    tensors = {}
    for path in files:
        with path.open("rb") as file:
            entries, data_at = read_entries(file)
        for name, entry in entries.items():
            offset = data_at + entry.data_offsets[0]
            tensors[name] = StoredTensor(path, offset, entry.dtype, entry.shape)
    return tensors


def _size_as(kind: Kind, shape: Sequence[int]) -> int:
    return prod(gguf.quant_shape_to_byte_shape(shape, kind))


def _converted_chunks(
    tensor: StoredTensor, target: TargetTensor, kind: Kind
) -> Iterator[NDArray[Any]]:
    """Yields the tensor a few rows at a time, converted to `kind`, in llama.cpp's row order."""
    rows, row_bytes = tensor.shape[0], _size_as(tensor.kind, (prod(tensor.shape[1:]),))
    group = target.rotary_rows or 1
    step = group * max(1, _CHUNK_BYTES // (group * row_bytes))
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        for start in range(0, rows, step):
            wanted = min(step, rows - start) * row_bytes
            if len(data := file.read(wanted)) < wanted:
                raise ModelError(f"{tensor.file} is cut short; copy or download it again")
            chunk = np.frombuffer(data, np.uint8)
            if target.rotary_rows:
                chunk = chunk.reshape(-1, 2, group // 2, row_bytes).swapaxes(1, 2)
            chunk = np.ascontiguousarray(chunk).reshape(-1, row_bytes)
            if kind != tensor.kind:
                chunk = gguf.quantize(gguf.dequantize(chunk, tensor.kind), kind)
            yield np.ascontiguousarray(chunk)


_FAMILIES = {"llama": (describe_llama, llama_recipe), "bert": (describe_bert, bert_recipe)}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)
_FILE_TYPES = {
    Kind.F32: gguf.LlamaFileType.ALL_F32,
    Kind.F16: gguf.LlamaFileType.MOSTLY_F16,
    Kind.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    Kind.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}


class Conversion:
    """One model's conversion. The constructor checks the config and the tokenizer, so that a model
    can be refused before its weights are downloaded."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        with self._reading():
            self._config = read_json(folder / "config.json")
            family = family_of(self._config)
            describe, self._recipe = _FAMILIES[family]
            self._writer = gguf.GGUFWriter(None, family)
            self._writer.add_name(name)
            describe(self._writer, folder, self._config)

    def write(self, weights: Sequence[Path], out: Path, quantize: str | None = None) -> None:
        with self._reading():
            tensors = stored_tensors(weights)
            recipe = self._recipe(self._config, tensors)
        write_gguf(self._writer, recipe, tensors, out, quantize)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            raise ModelError(
                f"{self._folder}: the config or tokenizer is incomplete or malformed ({error!r})"
            ) from error


def write_gguf(
    writer: gguf.GGUFWriter,
    recipe: GgufRecipe,
    tensors: Mapping[str, StoredTensor],
    out: Path,
    quantize: str | None = None,
) -> None:
    """Writes the metadata that `writer` already holds, and then the tensors, to `out`."""
    _check(recipe, tensors)
    jobs = [
        (tensors[source], target, _kind(tensors[source], target, quantize))
        for source, target in recipe.targets.items()
    ]
    writer.add_file_type(_FILE_TYPES[jobs[0][2]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, values in recipe.computed.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    sizes = [_size_as(kind, target.shape) for _, target, kind in jobs]
    for (_, target, kind), size in zip(jobs, sizes, strict=True):
        writer.add_tensor_info(target.name, target.shape, np.dtype(np.float32), size, kind)
    with closing(writer):
        writer.write_header_to_file(out)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    streams = [iter([values]) for values in recipe.computed.values()]
    streams += [_converted_chunks(*job) for job in jobs]
    with (
        out.open("ab") as file,
        tqdm(desc="Converting", total=sum(sizes), unit="B", unit_scale=True, disable=None) as bar,
    ):
        for chunks in streams:
            writer.write_padding(file, file.tell())
            for chunk in chunks:
                bar.update(file.write(chunk.data))
        writer.write_padding(file, file.tell())
        file.flush()
        os.fsync(file.fileno())


def _check(recipe: GgufRecipe, tensors: Mapping[str, StoredTensor]) -> None:
    for name in tensors:
        if name not in recipe.targets and not name.endswith(recipe.unused):
            raise NotConvertibleError(f"a model with the tensor {name}")
    for name, target in recipe.targets.items():
        if name not in tensors:
            raise ModelError(f"the weights lack the tensor {name}; is a file missing?")
        if tensors[name].shape != target.shape:
            raise ModelError(
                f"the tensor {name} has shape {tensors[name].shape}, "
                f"but config.json implies {target.shape}"
            )


def _kind(tensor: StoredTensor, target: TargetTensor, quantize: str | None) -> Kind:
    if target.keep_float32 or len(target.shape) == 1:
        return Kind.F32
    block, _ = gguf.GGML_QUANT_SIZES[Kind.Q8_0]
    return Kind.Q8_0 if quantize and target.shape[-1] % block == 0 else tensor.kind
