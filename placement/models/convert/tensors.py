"""Streams tensors out of safetensors files, a few rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from fit.units import MiB
from placement.errors import ModelError
from placement.headers.safetensors import read_entries
from placement.models.convert.recipe import TargetTensor
from placement.models.convert.support import NotConvertibleError

_CHUNK_BYTES = 2 * MiB
_KINDS = {"F32": Kind.F32, "F16": Kind.F16, "BF16": Kind.BF16}


@dataclass(frozen=True, slots=True, kw_only=True)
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
            tensors[name] = StoredTensor(
                file=path,
                offset=data_at + entry.data_offsets[0],
                dtype=entry.dtype,
                shape=entry.shape,
            )
    return tensors


def size_as(kind: Kind, shape: Sequence[int]) -> int:
    return prod(gguf.quant_shape_to_byte_shape(shape, kind))


def converted_chunks(
    tensor: StoredTensor, target: TargetTensor, kind: Kind
) -> Iterator[NDArray[Any]]:
    """The tensor's data as `kind`, in llama.cpp's order of rows."""
    rows, row_bytes = tensor.shape[0], size_as(tensor.kind, (prod(tensor.shape[1:]),))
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
