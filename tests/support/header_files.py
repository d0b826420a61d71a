"""Small model files in memory, written by the formats' own libraries."""

from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gguf import GGUFWriter

from tests.support.standins import save

SMALL = {
    "block_count": 2,
    "context_length": 4096,
    "embedding_length": 64,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
}


def gguf_bytes(architecture="llama", keys=(), tensors=None) -> bytes:
    """`tensors` are names, each of 1 KiB; by default one for each block."""
    keys = {key: value for key, value in (SMALL | dict(keys)).items() if value is not None}
    if tensors is None:
        blocks = (f"blk.{layer}.attn_output.weight" for layer in range(keys["block_count"]))
        tensors = ("token_embd.weight", *blocks)
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        writer = GGUFWriter(path, architecture)
        for key, value in keys.items():
            add = {list: writer.add_array, str: writer.add_string, int: writer.add_uint32}
            add[type(value)](f"{architecture}.{key}", value)
        writer.add_token_list(["a", "bc", "def"])
        for name in tensors:
            writer.add_tensor(name, np.zeros((16, 16), np.float32))
        save(writer)
        return path.read_bytes()


def gguf_file(*args, **kwargs) -> BytesIO:
    return BytesIO(gguf_bytes(*args, **kwargs))


class CountingFile(BytesIO):
    """Counts what a remote file would fetch."""

    reads = read_bytes = 0

    def read(self, size=-1):
        data = super().read(size)
        self.reads += 1
        self.read_bytes += len(data)
        return data
