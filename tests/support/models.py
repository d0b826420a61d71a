"""Small real models, converted once and kept in the user's cache folder."""

from functools import cache
from pathlib import Path

from filelock import FileLock
from huggingface_hub import snapshot_download
from platformdirs import user_cache_path

from placement.convert.writer import Conversion

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
HOME = user_cache_path("roost-tests")


@cache
def _converted(repo, quantize=None) -> Path:
    out = HOME / f"{repo.split('/')[1]}-{quantize}.gguf"
    HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / "lock"):
        if not out.exists():
            folder = Path(snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"]))
            part = out.with_suffix(".part")
            Conversion(folder, repo).write([folder / "model.safetensors"], part, quantize)
            part.rename(out)
    return out


def smol_gguf() -> Path:
    return _converted(SMOL, "q8_0")


def minilm_gguf() -> Path:
    return _converted(MINILM)
