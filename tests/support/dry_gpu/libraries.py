"""Compiles this folder's C files, once for each version of them."""

import hashlib
import os
import subprocess
from pathlib import Path

from platformdirs import user_cache_path

HERE = Path(__file__).parent
CACHE = user_cache_path("roost-tests") / "dry-gpu"


def compiled(source, *options):
    text = b"".join((HERE / name).read_bytes() for name in (source, "machine.h"))
    library = CACHE / f"{source}-{hashlib.sha256(text).hexdigest()[:12]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        command = ["cc", "-shared", "-fPIC", "-O1", *options]
        subprocess.run([*command, HERE / source, "-o", draft], check=True)
        draft.replace(library)
    return library


def link(path, target):
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.symlink_to(target)
    draft.replace(path)
