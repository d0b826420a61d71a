"""Reads an Ollama store: manifests that list layers, and blobs named by their digests.

The entries point at the weights in the store. Nothing in the store is changed.
"""

import os
import re
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fit.units import MiB
from placement.errors import InputError, ModelError
from placement.headers.gguf_file import read_header
from placement.models.store.disk import describe_os_error, short_key
from roost.importing.go_template import Untranslatable, to_jinja
from roost.importing.imported import MAX_MODELS, Imported
from serve_apps.engines.command_lines import Entry, Note, layers_on_gpu

MAX_TEXT_BYTES = 1 * MiB
"""The largest manifest, template, system prompt or list of parameters that is read."""
STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")
"""Ollama's store when it runs as a user, as its installer's service, or from a Linux package."""

_KIND = "application/vnd.ollama.image."
_FILE_KEYS = {"model": "source", "projector": "projector", "draft": "draft"}
_OTHER_KINDS = ("adapter", "template", "prompt", "system", "params", "license")
_ARGS = {
    "temperature": "temp",
    "mirostat_eta": "mirostat-lr",
    "mirostat_tau": "mirostat-ent",
    "num_thread": "threads",
} | {
    name: name.replace("_", "-")
    for name in (
        *("top_k", "top_p", "min_p", "typical_p", "seed", "mirostat"),
        *("repeat_last_n", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    )
}
_DEFAULTS = {"top_p": 0.9, "min_p": 0}
"""Ollama's sampling defaults, where they differ from llama.cpp's."""
_PENALISED = ("llama", "qwen2", "gemma", "gemma2", "phi2", "phi3", "starcoder2", "granite")
"""Families that Ollama 0.24 runs with a `repeat_penalty` of 1.1 unless they set their own."""

Record = TypeVar("Record")


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _OllamaManifest(msgspec.Struct):
    layers: list[_Layer] | None = None


@dataclass(frozen=True, slots=True)
class _Weights:
    architecture: str
    train_context: int
    template: str
    embeds: bool
    holds_encoder: bool


def default_store() -> Path:
    chosen = os.environ.get("OLLAMA_MODELS")
    for place in [chosen] if chosen else STORES:
        if os.path.isdir(store := Path(place).expanduser()):  # noqa: PTH112 (never raises)
            return store
    raise InputError(
        f"there is no Ollama store that this user can read in {chosen or ' or '.join(STORES)}; "
        "name the store's folder, or a llama-swap config"
    )


def read_store(folder: Path, templates: Path) -> Imported:
    """Entries name their translated chat templates in `templates`. The caller writes the files."""
    store = next((f for f in (folder, folder / "models") if (f / "manifests").is_dir()), None)
    if store is None:
        raise InputError(
            f"{folder} is not an Ollama store: it has no `manifests`. "
            f"For a folder of model files, use `roost add {folder}`."
        )
    manifests = sorted(islice((store / "manifests").glob("*/*/*/[!.]*"), MAX_MODELS + 1))
    if len(manifests) > MAX_MODELS:
        raise InputError(f"{store} holds more than the limit of {MAX_MODELS:,} models")
    imported = Imported()
    for manifest in manifests:
        name = _name(*manifest.parts[-4:])
        note = partial(imported.note, name)
        try:
            imported.add(name, _entry(manifest, store.absolute(), templates, imported.files, note))
        except (InputError, ModelError) as error:
            note(f"not imported: {error}")
        except OSError as error:
            note(f"not imported: {describe_os_error(error)}")
    return imported


def _name(host: str, owner: str, model: str, tag: str) -> str:
    """The name that `ollama list` shows, without `:latest`, which Roost ignores in any name."""
    name = f"{host}/{owner}/{model}".removeprefix("registry.ollama.ai/").removeprefix("library/")
    return name if tag == "latest" else f"{name}:{tag}"


def _entry(
    manifest: Path, store: Path, templates: Path, files: dict[str, str], note: Note
) -> Entry:
    """The model's keys. Its translated chat template, if it has one, is added to `files`."""
    layers: dict[str, list[Path]] = {}
    for layer in _decoded(manifest, _OllamaManifest).layers or ():
        if not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", layer.digest):
            raise InputError(f"{manifest} has a layer whose digest is not a SHA-256")
        blob = store / "blobs" / layer.digest.replace(":", "-")
        layers.setdefault(layer.media_type.removeprefix(_KIND), []).append(blob)
    if "model" not in layers:
        raise InputError("it has no GGUF weights: it is a cloud, MLX or image model")
    weights = _read_weights(layers["model"][0])
    _note_left_out(layers, weights, note)
    entry: Entry = {key: str(layers[k][0]) for k, key in _FILE_KEYS.items() if k in layers}
    entry["lora"] = list(map(str, layers.get("adapter", ())))
    entry["system"] = _text(layers["system"][-1]) if "system" in layers else None
    given = _decoded(layers["params"][-1], dict[str, Any]) if "params" in layers else {}
    entry |= _parameters(given, weights, note)
    go = layers.get("template") or layers.get("prompt")
    if jinja := _template(_text(go[-1]) if go else None, weights, note):
        path = str(templates / f"{short_key(jinja)}.jinja")
        files[path] = jinja
        entry["args"]["chat-template-file"] = path
    return entry


def _note_left_out(layers: dict[str, list[Path]], weights: _Weights, note: Note) -> None:
    for kind, blobs in layers.items():
        if kind in _FILE_KEYS and blobs[1:]:
            note(f"only the first of its {len(blobs)} {kind} files is used")
        elif kind not in (*_FILE_KEYS, *_OTHER_KINDS):
            note(f"its {'MESSAGE lines are' if kind == 'messages' else kind + ' is'} left out")
    if weights.holds_encoder or not _known_to_llama_cpp(weights.architecture):
        note(
            f"its {weights.architecture} weights are laid out for Ollama's own engine. If "
            "llama.cpp refuses them, set `source` to a GGUF build from Hugging Face"
        )


def _parameters(given: dict[str, Any], weights: _Weights, note: Note) -> Entry:
    penalty = {"repeat_penalty": 1.1} if weights.architecture in _PENALISED else {}
    entry: Entry = {}
    args: Entry = {}
    for key, value in (given if weights.embeds else _DEFAULTS | penalty | given).items():
        if key == "stop":
            entry["stop"] = value
        elif isinstance(value, bool) or not isinstance(value, int | float):
            note(f"the parameter {key} is left out")
        elif key == "num_ctx":
            # Ollama also lowers it to what the model was trained for.
            entry["context"] = min(value, weights.train_context or value) or None
        elif key in ("num_predict", "num_batch"):
            entry["ubatch" if key == "num_batch" else "max_tokens"] = max(value, 0) or None
        elif key == "num_gpu":
            entry |= layers_on_gpu(value)
        elif key in _ARGS:
            args |= {} if key == "num_thread" and value < 1 else {_ARGS[key]: value}
        elif key != "num_keep":  # Only for truncating prompts, which Roost never does.
            note(f"the parameter {key} is left out")
    return entry | {"args": args}


def _template(go: str | None, weights: _Weights, note: Note) -> str | None:
    """The TEMPLATE as Jinja. None to use the GGUF's own, which is preferred if it has tools."""
    bare = go is None or go.strip() == "{{ .Prompt }}"
    if weights.embeds or (bare and weights.template):
        return None
    own = "the chat template in its weights is used"
    if "tools" in weights.template:
        note(f"{own} in place of its TEMPLATE, so that tools work")
        return None
    try:
        return to_jinja(go or "{{ .Prompt }}")
    except Untranslatable as error:
        instead = own if weights.template else "set `args.chat-template-file`, or ChatML is used"
        note(f"its TEMPLATE has {str(error)[:60]}, which is not translated; {instead}")
        return None


@cache
def _read_weights(blob: Path) -> _Weights:
    """Cached, because the variants of a model share one blob."""
    with blob.open("rb") as file:
        header = read_header(file)
    architecture = header.fields().text("general.architecture")
    return _Weights(
        architecture,
        header.fields(f"{architecture}.").number("context_length", default=0),
        str(header.values.get("tokenizer.chat_template", "")),
        embeds=f"{architecture}.pooling_type" in header.values,
        holds_encoder=any(tensor.name.startswith("v.") for tensor in header.tensors),
    )


def _known_to_llama_cpp(architecture: str) -> bool:
    from gguf import MODEL_ARCH_NAMES

    return architecture in MODEL_ARCH_NAMES.values()


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES or not path.is_file():
        raise InputError(f"{path} is not a file of at most {MAX_TEXT_BYTES // MiB} MiB")
    return path.read_bytes().decode("utf-8-sig", "replace")


def _decoded(path: Path, kind: type[Record]) -> Record:
    try:
        return msgspec.json.decode(_text(path), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
