"""Works around llama.cpp's inexact tokenizer for BERT embedders and rerankers.

llama.cpp keeps only the first character of each Unicode decomposition and drops every mark, so
Korean and Hindi words lose most of their letters. It also ignores WordPiece's word length limit.
"""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from placement.headers.gguf_file import read_header
from placement.models.store.metadata import TOKEN_TYPES, TOKENS
from serve_apps.engines.interface import Unsupported

LONGEST_WORD = 100
_INEXACT = re.compile(rf"[^\t\n\r -~]|(?<![A-Za-z0-9])[A-Za-z0-9]{{{LONGEST_WORD + 1}}}")
"""Matches text that llama.cpp may tokenize wrongly: non-ASCII, control characters, long words."""
_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"
_SYMBOLS = range(0x2800, 0x2900)
"""Braille patterns, which both tokenizers take for letters with no case or accent."""
_SPECIAL_TYPES = (2, 3, 4)
"""Unknown, control and user-defined."""


@dataclass(frozen=True, slots=True, kw_only=True)
class _Tokenizer:
    compiled: Any
    pieces: list[str]
    """Each token's text, by id. The unknown token's is a character that the vocabulary lacks."""
    first: int
    last: int
    strips_accents: bool


class WordPieces:
    def __init__(self, gguf: Path) -> None:
        self._gguf = gguf

    def exact(self, inputs: object) -> list[Any] | None:
        """`inputs` with token ids in place of each affected text; None if no text is affected."""
        listed = inputs if isinstance(inputs, list) else [inputs]
        needed = [isinstance(text, str) and bool(_INEXACT.search(text)) for text in listed]
        if not any(needed) or (tokenizer := self._tokenizer) is None:
            return None
        first, encode, last = tokenizer.first, tokenizer.compiled.encode, tokenizer.last
        pairs = zip(listed, needed, strict=True)
        return [[first, *encode(text).ids, last] if need else text for text, need in pairs]

    def respelled(self, value: Any) -> Any:
        """A query or documents to rank, with each text in a form that llama.cpp gets right.

        The rerank route takes no ids, so the text is put together again from its true tokens.
        Raises `Unsupported` where llama.cpp would still drop some of it.
        """
        if isinstance(value, list):
            return [self.respelled(each) for each in value]
        if isinstance(value, dict) and "text" in value:
            return value | {"text": self.respelled(value["text"])}
        if not (isinstance(value, str) and _INEXACT.search(value) and self._tokenizer):
            return value
        tokenizer = self._tokenizer
        pieces = (tokenizer.pieces[id] for id in tokenizer.compiled.encode(value).ids)
        text = " ".join(pieces).replace(" ##", "")
        if tokenizer.strips_accents and any(unicodedata.category(c)[0] == "M" for c in set(text)):
            raise Unsupported(
                "llama.cpp drops the vowel signs of Hindi and similar scripts for a BERT reranker. "
                "Use a reranker of another architecture, or vLLM."
            )
        return text

    @cached_property
    def _tokenizer(self) -> _Tokenizer | None:
        """None if the model has another kind of tokenizer."""
        with self._gguf.open("rb") as file:
            if read_header(file).values.get("tokenizer.ggml.model") != "bert":
                return None
            values: dict[str, Any] = read_header(file, keep=(TOKENS, TOKEN_TYPES)).values
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        def setting(name: str, default: Any) -> Any:
            return values.get(f"tokenizer.ggml.{name}", default)

        tokens = values[TOKENS]
        kinds = zip(tokens, values.get(TOKEN_TYPES, ()), strict=False)
        special = {token for token, kind in kinds if kind in _SPECIAL_TYPES}
        unknown = tokens[setting("unknown_token_id", 100)]
        pieces = [t if t in special or t == unknown else _spelling(t) for t in tokens]
        vocabulary = {piece: number for number, piece in enumerate(pieces)}
        pieces[vocabulary[unknown]] = next(c for c in map(chr, _SYMBOLS) if c not in vocabulary)
        tokenizer = Tokenizer(
            models.WordPiece(vocabulary, unk_token=unknown, max_input_chars_per_word=LONGEST_WORD)
        )
        lowercase = setting("normalizer.lowercase", True)
        strips_accents = setting("normalizer.strip_accents", lowercase)
        tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=lowercase, strip_accents=strips_accents
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.add_special_tokens(sorted(special))
        return _Tokenizer(
            compiled=tokenizer.compile(),
            pieces=pieces,
            first=setting("bos_token_id", setting("cls_token_id", 101)),
            last=setting("seperator_token_id", 102),
            strips_accents=strips_accents,
        )


def _spelling(token: str) -> str:
    """llama.cpp marks the pieces that start a word; WordPiece marks those that continue one."""
    return token[1:] if token.startswith(_WORD_START) else f"##{token}"
