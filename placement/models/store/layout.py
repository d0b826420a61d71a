"""Chooses a model's files from the file names in a folder or a Hub repository."""

import re
from collections.abc import Collection
from posixpath import basename

from placement.config.catalogue.source import SHARD
from placement.errors import ModelError

SETTINGS_FOLDER = re.compile(r"\d+_\w+|additional_chat_templates")
_SETTINGS = re.compile(
    rf"[^/]+\.(?:json|jinja|txt|model|tiktoken|py)|(?:{SETTINGS_FOLDER.pattern})/[^/]+(?<!\.bin)"
)
_COMPANION = re.compile(r"imatrix|mtp-|dflash-|eagle3-|dspark-")
"""Marks files that are not whole models. Case matters: `X-MTP-Q4_K_M.gguf` is a whole model."""
_NUMBERED = re.compile(r"model.*-\d+-of-(\d+)\.safetensors")


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def gguf_shards(name: str) -> list[str]:
    """Every shard of the model that the file `name` belongs to, in order."""
    if (match := SHARD.search(name)) is None:
        return [name]
    numbers = range(1, max(1, int(match[2])) + 1)
    return [SHARD.sub(f"-{number:05}-of-{match[2]}", name) for number in numbers]


def is_model(name: str) -> bool:
    """Whether llama.cpp takes this for a model, and not a projector, draft head or imatrix."""
    return _is_candidate(name, projector=False) and not _COMPANION.search(basename(name))


def _is_candidate(name: str, projector: bool) -> bool:
    file = basename(name).lower()
    junk = file.startswith(("imatrix", "._"))
    return is_gguf(name) and ("mmproj" in file) == projector and not junk


def _labelled(files: Collection[str], label: str) -> list[str]:
    """The files whose name ends in `label` or, failing that, has it as a word."""
    word = rf"(?:^|[-./]|(?<!q\d)_){re.escape(label)}"
    for ending in (r"\.gguf$", r"[-.]"):
        matches = [name for name in files if re.search(word + ending, SHARD.sub("", name), re.I)]
        # `X-UD-Q4_K_M` is a variant of `X-Q4_K_M`, and must be asked for as `UD-Q4_K_M`.
        if plain := [name for name in matches if f"ud-{label.lower()}" not in name.lower()]:
            return plain
        if matches:
            return matches
    return []


def choose_gguf(names: Collection[str], quant: str | None, projector: bool) -> str:
    """The file (the first shard) that `quant` names, or the default choice. Raises `ModelError`."""
    files = {gguf_shards(name)[0] for name in names if _is_candidate(name, projector)}
    # If there are only draft heads, choose among those: the source is a `draft`.
    files = set(filter(is_model, files)) or files
    if not files:
        raise ModelError(f"holds no {'projector (mmproj) ' if projector else ''}GGUF file")
    if quant is None and len(files) == 1:
        return files.pop()
    labels = [quant] if quant else ["F16"] if projector else ["Q4_K_M", "Q8_0"]
    matches: list[str] = next(filter(None, (_labelled(files, label) for label in labels)), [])
    if len(matches) == 1:
        return matches[0]
    problem = "holds several GGUF files" if matches or not quant else f"has no {quant} file"
    choices = sorted(matches or files)
    shown = ", ".join(choices[:30]) + (", ..." if len(choices) > 30 else "")
    raise ModelError(f"{problem}; name one of: {shown}")


def safetensors_files(names: Collection[str]) -> list[str]:
    """The weight files, leaving out the copy in a second layout that some repositories carry."""
    if "model.safetensors" in names:
        return ["model.safetensors"]
    found = sorted(name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name))
    shards = [match for name in found if (match := _NUMBERED.fullmatch(name))]
    if not shards:
        return found
    totals = {int(match[1]) for match in shards}
    if len(totals) > 1:
        raise ModelError("holds the shards of more than one model; remove the stale ones")
    if len(shards) < (total := totals.pop()):
        raise ModelError(f"holds {len(shards)} of {total} safetensors shards; copy the rest")
    return [match[0] for match in shards]


def settings_files(names: Collection[str]) -> list[str]:
    """What a safetensors model needs beside its weights: config, tokenizer, templates, pooling."""
    return sorted(name for name in names if _SETTINGS.fullmatch(name))
