"""Turns a user's `llama-server` command into a model's keys, for `roost import`."""

from pathlib import Path

from fit.units import MiB
from placement.errors import InputError
from serve_apps.engines.command_lines import (
    NUMBER,
    Entry,
    Note,
    full_path,
    layers_on_gpu,
    options,
    positive,
    typed,
)

_LONG_NAMES = {
    short: name
    for name, shorts in {
        "model": "m",
        "hf-repo": "hf hfr",
        "hf-file": "hff",
        "mmproj": "mm",
        "model-draft": "md spec-draft-model",
        "hf-repo-draft": "hfd hfrd spec-draft-hf",
        "ctx-size": "c",
        "parallel": "np",
        "kv-unified": "kvu",
        "cache-type-k": "ctk",
        "cache-type-v": "ctv",
        "flash-attn": "fa",
        "ubatch-size": "ub",
        "cache-ram": "cram",
        "no-repack": "nr",
        "embeddings": "embedding",
        "reranking": "rerank",
        "predict": "n n-predict",
        "gpu-layers": "ngl n-gpu-layers",
        "n-cpu-moe": "ncmoe",
        "threads": "t",
        "seed": "s",
        "reasoning": "rea",
        "cont-batching": "cb",
    }.items()
    for short in shorts.split()
}
_SET_BY_ROOST = {"host", "port", "a", "alias", "jinja", "metrics", "no-webui", "slots"}


def read_command(command: list[str], folder: Path, note: Note) -> Entry | None:
    program, *words = command
    if "llama-server" not in Path(program).name:
        return None
    words, loras = _without_loras(words, folder)
    given = {_LONG_NAMES.get(name, name): value for name, value in options(words, note)}
    paths = [name for name in given if name.endswith("-file") and name != "hf-file"]
    for name in {"model", "mmproj", "model-draft", *paths} & given.keys():
        given[name] = full_path(given[name], folder)
    entry: Entry = {"source": given.pop("model", None), "projector": given.pop("mmproj", None)}
    if repo := given.pop("hf-repo", None):
        file = given.pop("hf-file", None)
        entry["source"] = f"hf://{str(repo).partition(':')[0]}/{file}" if file else f"hf://{repo}"
    if entry["source"] is None:
        raise InputError("its command names no model with -m or -hf")
    draft = given.pop("hf-repo-draft", None)
    entry["draft"] = given.pop("model-draft", draft and f"hf://{draft}")
    entry["lora"] = loras
    entry["task"] = "embed" if given.pop("embeddings", None) else None
    entry["task"] = "rerank" if given.pop("reranking", None) else entry["task"]
    context, slots = positive(given.pop("ctx-size", 0)), positive(given.pop("parallel", 0))
    if not given.pop("kv-unified", None) and isinstance(context, int) and isinstance(slots, int):
        context //= slots  # llama-server divides the context among its slots.
    entry |= {"context": context, "slots": slots, "max_tokens": positive(given.pop("predict", 0))}
    keys, values = given.pop("cache-type-k", "f16"), given.pop("cache-type-v", "f16")
    if keys != values:
        note(f"its cache types, {keys} and {values}, are left out: `kv_type` is one for both")
    entry["kv_type"] = keys if keys == values != "f16" else None
    entry["flash_attn"] = False if given.pop("flash-attn", "on") in ("off", "false", 0) else None
    entry["repack"] = False if given.pop("no-repack", None) else None
    entry["ubatch"] = given.pop("ubatch-size", None)
    if isinstance(cache_mib := given.pop("cache-ram", None), int) and cache_mib >= 0:
        entry["prompt_cache"] = cache_mib * MiB
    entry |= layers_on_gpu(given.pop("gpu-layers", None))
    entry["cpu_moe"] = positive(given.pop("n-cpu-moe", 0))
    if given.get("threads") in (0, -1):
        del given["threads"]
    return entry | {"args": {name: given[name] for name in given if name not in _SET_BY_ROOST}}


def _without_loras(words: list[str], folder: Path) -> tuple[list[str], list[Entry | str]]:
    """Extract each `--lora A,B` and `--lora-scaled A:0.5,B:2`, or the older form `A 0.5`."""
    kept: list[str] = []
    loras: list[Entry | str] = []
    left = words[::-1]
    while left:
        word = left.pop()
        if word == "--lora" and left:
            loras += [full_path(file, folder) for file in left.pop().split(",")]
        elif word == "--lora-scaled" and left:
            value = left.pop()
            value += f":{left.pop()}" if left and NUMBER.fullmatch(left[-1]) else ""
            for file, _, scale in (item.rpartition(":") for item in value.split(",")):
                loras.append({"source": full_path(file, folder), "scale": typed(scale)})
        else:
            kept.append(word)
    return kept, loras
