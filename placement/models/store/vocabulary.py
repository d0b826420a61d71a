"""A model's tokens, read from its GGUF header or its `tokenizer.json`."""

from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, cast

from fit.units import MiB
from placement.errors import ModelError
from placement.headers.gguf_file import read_header
from placement.models.convert.support import parse_json
from placement.models.store.sources import Located, SourceFile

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
"""The normalizers of such tokenizers: they compose accents, and mark spaces."""


@dataclass(frozen=True, slots=True)
class Vocabulary:
    kind: Kind
    """`bytes`: the tokens spell a text out. The others drop or merge what they do not know."""
    tokens: list[str]


def vocabulary_file(model: Located) -> SourceFile | None:
    if model.config is None:
        return model.weights[0]
    beside = model.config.path.with_name("tokenizer.json")
    return next((file for file in model.settings if file.path == beside), None)


def read_vocabulary(file: SourceFile) -> Vocabulary:
    """Downloads no weights. Raises `ModelError` or `OSError`."""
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
