"""Parses the header of a GGUF file: its keys, and the name, size and type of each tensor."""

import os
import struct
from collections.abc import Collection
from dataclasses import dataclass
from math import prod
from typing import BinaryIO, NamedTuple

from fit.units import MiB, format_size
from placement.headers.fields import MAX_LAYERS, Fields, HeaderError


class GgmlType(NamedTuple):
    """A tensor type. The `gguf` package has the same table, but importing it loads numpy."""

    name: str
    block_values: int
    block_bytes: int

    def size_bytes(self, dims: tuple[int, ...]) -> int:
        return prod(dims) // self.block_values * self.block_bytes

    def repacks(self, dims: tuple[int, ...]) -> bool:
        """Whether llama.cpp copies such a matrix into a faster layout on this kind of CPU."""
        return self.name in _REPACKED and len(dims) > 1 and dims[1] % (8 if _X86 else 4) == 0

    @property
    def tiled(self) -> bool:
        """Whether llama.cpp uses tiled kernels for this type on this CPU, unless it repacks it."""
        return _X86 and self.block_values == 256 and not self.name.startswith("TQ")


_X86 = os.uname().machine == "x86_64"
_REPACKED = {"Q4_0", "Q4_K", "IQ4_NL", "MXFP4"} | (
    {"Q2_K"} if _X86 else {"Q5_K", "Q6_K", "Q8_0", "Q1_0"}
)

BY_ID = {
    0: GgmlType("F32", 1, 4),
    1: GgmlType("F16", 1, 2),
    2: GgmlType("Q4_0", 32, 18),
    3: GgmlType("Q4_1", 32, 20),
    6: GgmlType("Q5_0", 32, 22),
    7: GgmlType("Q5_1", 32, 24),
    8: GgmlType("Q8_0", 32, 34),
    10: GgmlType("Q2_K", 256, 84),
    11: GgmlType("Q3_K", 256, 110),
    12: GgmlType("Q4_K", 256, 144),
    13: GgmlType("Q5_K", 256, 176),
    14: GgmlType("Q6_K", 256, 210),
    15: GgmlType("Q8_K", 256, 292),
    16: GgmlType("IQ2_XXS", 256, 66),
    17: GgmlType("IQ2_XS", 256, 74),
    18: GgmlType("IQ3_XXS", 256, 98),
    19: GgmlType("IQ1_S", 256, 50),
    20: GgmlType("IQ4_NL", 32, 18),
    21: GgmlType("IQ3_S", 256, 110),
    22: GgmlType("IQ2_S", 256, 82),
    23: GgmlType("IQ4_XS", 256, 136),
    24: GgmlType("I8", 1, 1),
    25: GgmlType("I16", 1, 2),
    26: GgmlType("I32", 1, 4),
    27: GgmlType("I64", 1, 8),
    28: GgmlType("F64", 1, 8),
    29: GgmlType("IQ1_M", 256, 56),
    30: GgmlType("BF16", 1, 2),
    34: GgmlType("TQ1_0", 256, 54),
    35: GgmlType("TQ2_0", 256, 66),
    39: GgmlType("MXFP4", 32, 17),
    40: GgmlType("NVFP4", 64, 36),
    41: GgmlType("Q1_0", 128, 18),
    42: GgmlType("Q2_0", 64, 18),
    43: GgmlType("F8_E4M3", 1, 1),
}
BY_NAME = {kind.name: kind for kind in BY_ID.values()}


MAX_HEADER_BYTES = 128 * MiB
MAX_KEYS = 4096
MAX_FILE_TENSORS = 65_536
MAX_STRINGS = 4_000_000
"""The limit on the items of all of a header's string arrays together."""
FIRST_READ_BYTES = 1 * MiB

_STRING, _ARRAY = 8, 9
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class GgufTensor(NamedTuple):
    name: str
    dims: tuple[int, ...]
    """The row length comes first."""
    kind: GgmlType


@dataclass(frozen=True, slots=True)
class GgufHeader:
    values: dict[str, object]
    """To save memory, an array of strings or of over `MAX_LAYERS` numbers is not kept. A `range` of
    the same length stands in for it."""
    tensors: list[GgufTensor]

    def fields(self, prefix: str = "") -> Fields:
        return Fields(self.values, "the GGUF header", prefix)


def read_header(file: BinaryIO, keep: Collection[str] = ()) -> GgufHeader:
    """Checks that the file is complete. Long arrays are skipped, unless their key is in `keep`."""
    reader = _HeaderReader(file)
    magic = reader.take(min(4, reader.file_bytes))
    if magic != b"GGUF":
        raise HeaderError(f"not a GGUF file: {_describe(magic)}")
    version, tensor_count, key_count = reader.unpack("IQQ")
    if version not in (2, 3):
        raise HeaderError(f"GGUF version {version} is not supported, only little-endian 2 and 3")
    _limit(key_count, MAX_KEYS, "keys")
    _limit(tensor_count, MAX_FILE_TENSORS, "tensors")
    values = {key: reader.value(key in keep) for key in (reader.string() for _ in range(key_count))}
    placed = [reader.tensor() for _ in range(tensor_count)]
    header = GgufHeader(values, [tensor for tensor, _ in placed])
    if placed:
        alignment = header.fields().number("general.alignment", default=32) or 32
        needed = -(-reader.position // alignment) * alignment + max(end for _, end in placed)
        if needed > reader.file_bytes:
            raise HeaderError(
                f"the GGUF file is truncated: it has {reader.file_bytes:,} bytes of {needed:,}"
            )
    return header


def _describe(magic: bytes) -> str:
    if magic == b"vers":
        return "it looks like a Git LFS pointer; run `git lfs pull`"
    if magic.startswith(b"<"):
        return "it looks like a web page; download the file itself"
    return f"it starts with {magic!r}" if magic else "it is empty"


def _limit(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise HeaderError(f"the GGUF header declares {count:,} {things}; the limit is {limit:,}")


class _HeaderReader:
    """Reads ahead in blocks that grow fourfold, because each read may be a network request."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.file_bytes = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._data = bytearray()
        self._strings = 0
        self.position = 0

    def take(self, count: int) -> bytes:
        start = self.position
        self._skip(count)
        return bytes(self._data[start : self.position])

    def unpack(self, codes: str) -> tuple[int, ...]:
        return struct.unpack("<" + codes, self.take(struct.calcsize("<" + codes)))

    def string(self) -> str:
        return self.take(*_LENGTH.unpack(self.take(8))).decode(errors="replace")

    def value(self, whole: bool) -> object:
        (kind,) = self.unpack("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.unpack(self._code(kind))[0]
        kind, count = self.unpack("IQ")
        if kind == _STRING:
            self._strings += count
            _limit(self._strings, MAX_STRINGS, "strings")
            if whole:
                return [self.string() for _ in range(count)]
            self._skip_strings(count)
        elif count <= (MAX_STRINGS if whole else MAX_LAYERS):
            return list(self.unpack(f"{count}{self._code(kind)}"))
        else:
            self._skip(count * struct.calcsize("<" + self._code(kind)))
        return range(count)

    def tensor(self) -> tuple[GgufTensor, int]:
        """Reads the next tensor's entry. Also returns the offset at which its data ends."""
        name = self.string()
        (rank,) = self.unpack("I")
        if not 1 <= rank <= 4:
            raise HeaderError(f"tensor {name[:80]!r} has {rank} dimensions; GGUF allows 1 to 4")
        dims = self.unpack(f"{rank}Q")
        type_id, offset = self.unpack("IQ")
        if (kind := BY_ID.get(type_id)) is None:
            raise HeaderError(f"tensor {name[:80]!r} has type {type_id}, which llama.cpp lacks")
        return GgufTensor(name, dims, kind), offset + kind.size_bytes(dims)

    def _code(self, kind: int) -> str:
        if kind not in _CODES:
            raise HeaderError(f"the GGUF header is corrupt before byte {self.position:,}")
        return _CODES[kind]

    def _skip_strings(self, count: int) -> None:
        data, position, length_at = self._data, self.position, _LENGTH.unpack_from
        last = len(data) - 8
        for _ in range(count):
            if position > last:
                self._load(position + 8)
                last = len(data) - 8
            position += 8 + length_at(data, position)[0]
        self._skip(position - self.position)

    def _skip(self, count: int) -> None:
        self.position += count
        if self.position > len(self._data):
            self._load(self.position)

    def _load(self, end: int) -> None:
        if MAX_HEADER_BYTES < end <= self.file_bytes:
            raise HeaderError(f"the GGUF header is over {format_size(MAX_HEADER_BYTES)}, the limit")
        goal = min(max(end, 4 * len(self._data), FIRST_READ_BYTES), MAX_HEADER_BYTES)
        while len(self._data) < end:
            block = self._file.read(goal - len(self._data)) if end <= self.file_bytes else b""
            if not block:
                raise HeaderError(
                    "the GGUF file is truncated or corrupt: "
                    f"its header runs past its {self.file_bytes:,} bytes"
                )
            self._data += block
