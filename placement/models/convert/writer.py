"""Writes the GGUF file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from tqdm import tqdm

from placement.errors import ModelError
from placement.models.convert import bert, llama
from placement.models.convert.recipe import GgufRecipe, TargetTensor
from placement.models.convert.support import NotConvertibleError, family_of, read_json
from placement.models.convert.tensors import StoredTensor, converted_chunks, size_as, stored_tensors

_FAMILIES = {"llama": llama, "bert": bert}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)
_FILE_TYPES = {
    Kind.F32: gguf.LlamaFileType.ALL_F32,
    Kind.F16: gguf.LlamaFileType.MOSTLY_F16,
    Kind.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    Kind.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}


class Conversion:
    """Making one checks all but the weights, so a refusal can come before their download."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        with self._reading():
            self._config = read_json(folder / "config.json")
            family = family_of(self._config)
            self._family = _FAMILIES[family]
            self._writer = gguf.GGUFWriter(None, family)
            self._writer.add_name(name)
            self._family.describe(self._writer, folder, self._config)

    def write(self, weights: Sequence[Path], out: Path, quantize: str | None = None) -> None:
        with self._reading():
            tensors = stored_tensors(weights)
            recipe = self._family.recipe(self._config, tensors)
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
    """Adds the tensors to the metadata that `writer` already holds."""
    _check(recipe, tensors)
    jobs = [
        (tensors[source], target, _kind(tensors[source], target, quantize))
        for source, target in recipe.targets.items()
    ]
    writer.add_file_type(_FILE_TYPES[jobs[0][2]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, values in recipe.computed.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    sizes = [size_as(kind, target.shape) for _, target, kind in jobs]
    for (_, target, kind), size in zip(jobs, sizes, strict=True):
        writer.add_tensor_info(target.name, target.shape, np.dtype(np.float32), size, kind)
    with closing(writer):
        writer.write_header_to_file(out)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    streams = [iter([values]) for values in recipe.computed.values()]
    streams += [converted_chunks(*job) for job in jobs]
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
