"""Reads what the gateway needs from a model's files beyond its shape, downloading no weights.

The vocabulary lets it bound a prompt's length in tokens. The card is what the model lists show.
"""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, Literal, cast

from fit.units import MiB
from placement.config.catalogue import ModelSpec
from placement.errors import ModelError
from placement.headers.gguf_file import read_header
from placement.models.convert.support import parse_json
from placement.models.records import ModelCard
from placement.models.store.sources import Located, SourceFile, locate

MAX_TOKENIZER_BYTES = 64 * MiB
TOKENS, TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"

Kind = Literal["bytes", "word_pieces", "other"]
_GGUF_KINDS: dict[object, Kind] = {
    "gpt2": "bytes",
    "llama": "bytes",
    "gemma4": "bytes",
    "bert": "word_pieces",
}
_LOSSLESS = {"Sequence", "NFC", "Prepend", "Replace"}
"""Normalizers that drop no text: they only compose accents and mark spaces."""


@dataclass(frozen=True, slots=True)
class Vocabulary:
    kind: Kind
    """With `bytes`, tokens cover every byte of a text. Other kinds drop or merge unknown text."""
    tokens: list[str]


def vocabulary_file(model: Located) -> SourceFile | None:
    return model.settings_file("tokenizer.json") if model.config else model.weights[0]


def read_vocabulary(file: SourceFile) -> Vocabulary:
    """Raises `ModelError` or `OSError`."""
    with file.open() as stream:
        if file.path.name == "tokenizer.json":
            return _from_json(stream, file.origin.size)
        values = read_header(stream, keep=(TOKENS,)).values
    tokens = cast(list[str], values.get(TOKENS, []))
    return Vocabulary(_GGUF_KINDS.get(str(values.get("tokenizer.ggml.model")), "other"), tokens)


def _from_json(stream: BinaryIO, size: int) -> Vocabulary:
    if size > MAX_TOKENIZER_BYTES:
        raise ModelError(f"tokenizer.json is over the limit of {MAX_TOKENIZER_BYTES // MiB} MiB")
    tokenizer: Any = parse_json(stream.read(size), "tokenizer.json")
    try:
        model, normalizer = tokenizer["model"], tokenizer.get("normalizer") or {"type": "Sequence"}
        steps = {step["type"] for step in normalizer.get("normalizers", [normalizer])}
        whole = model.get("byte_fallback") or "ByteLevel" in str(tokenizer.get("pre_tokenizer"))
        if "merges" in model and whole and steps <= _LOSSLESS:
            added = [token["content"] for token in tokenizer.get("added_tokens", ())]
            return Vocabulary("bytes", [*model["vocab"], *added])
        return Vocabulary("word_pieces" if model.get("type") == "WordPiece" else "other", [])
    except (LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"tokenizer.json is malformed ({error!r})") from None


MAX_TEMPLATE_BYTES = 16 * MiB
"""The most that is read of each file that may hold a chat template."""
_CAPABILITY_PATTERNS = {
    "tools": re.compile(r"\btools\b"),
    "thinking": re.compile(r"think|reason|<\|channel", re.IGNORECASE),
}
"""A model is taken to have a capability if its chat template matches the pattern."""
_INFILL_KEYS = ("tokenizer.ggml.fim_suf_token_id", "tokenizer.ggml.suffix_token_id")


def read_card(spec: ModelSpec) -> ModelCard:
    """Returns an empty card if the files cannot be read."""
    with suppress(ModelError, OSError):
        return _card(locate(spec.source), _own_template(spec))
    return ModelCard()


def _own_template(spec: ModelSpec) -> str | None:
    """The chat template that the entry's `args` set, as a file or as text, if any."""
    for name, value in spec.args.items():
        if name.strip("-").replace("_", "-") in ("chat-template", "chat-template-file"):
            with suppress(OSError, ValueError), Path(str(value)).open(errors="replace") as file:
                return file.read(MAX_TEMPLATE_BYTES)
            return str(value)
    return None


@lru_cache(maxsize=4096)
def _card(model: Located, own_template: str | None) -> ModelCard:
    if model.config:
        template = own_template or _template_beside_weights(model)
        return ModelCard(file_format="safetensors", abilities=_capabilities(template))
    values: dict[str, object] = {}
    counts: Counter[str] = Counter()
    for shard in model.weights:
        with shard.open() as stream:
            header = read_header(stream)
        values |= header.values
        for tensor in header.tensors:
            counts[tensor.kind.name] += prod(tensor.dims)
    templates = (str(v) for key, v in values.items() if key.startswith("tokenizer.chat_template"))
    infills = any(key in values for key in _INFILL_KEYS)
    return ModelCard(
        file_format="gguf",
        parameters=counts.total(),
        quantization=max(counts, key=counts.__getitem__, default=""),
        abilities=_capabilities(own_template or "\n".join(templates)) + ("insert",) * infills,
    )


def _template_beside_weights(model: Located) -> str:
    texts = []
    for file in model.settings:
        in_json = file.path.name in ("tokenizer_config.json", "chat_template.json")
        if in_json or file.path.suffix == ".jinja":
            with file.open() as stream:
                text = stream.read(min(file.origin.size, MAX_TEMPLATE_BYTES))
            texts.append(_template_in(text) if in_json else text.decode(errors="replace"))
    return "\n".join(texts)


def _template_in(settings: bytes) -> str:
    parsed = parse_json(settings, "The tokenizer's settings")
    return str(parsed.get("chat_template", "")) if isinstance(parsed, dict) else ""


def _capabilities(template: str) -> tuple[str, ...]:
    return tuple(name for name, pattern in _CAPABILITY_PATTERNS.items() if pattern.search(template))
