"""The fewest tokens that a text can be, worked out from a vocabulary with no tokenizer.

The figure is never above the engine's own, so a text that it puts past the context cannot fit.
"""

import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fit.units import KiB
from placement.models.store.vocabulary import Vocabulary

STEP_BYTES = 64 * KiB
_BITS_PER_TOKEN = 128
_MIX, _WHOLE = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)
_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}".encode()
_UNPRINTED = [*range(33), *range(127, 161), 173]
_BYTE_OF = {256 + place: byte for place, byte in enumerate(_UNPRINTED)}
"""Byte-level vocabularies write these bytes as other characters."""
_APART = r"!-/:-@\[-`{-~\u4e00-\u9fff"
_WORDS = {
    "word_pieces": re.compile(rf"\[\w+\]|[{_APART}]|\w[^ \t\n\r{_APART}]*"),
    "other": re.compile(r"[^\W_][^ \t\n\r]*"),
}


class Floor(Protocol):
    def __call__(self, text: str, enough: int) -> int:
        """It may stop counting once it has passed `enough`."""


def floor_of(vocabulary: Vocabulary) -> Floor:
    if vocabulary.kind == "bytes":
        return _Cover(vocabulary.tokens)
    words = _WORDS[vocabulary.kind]
    return lambda text, enough: sum(1 for _ in islice(words.finditer(text), enough + STEP_BYTES))


class _Cover:
    """The fewest steps through a text, if no step is longer than the longest token at its start.

    Tokens and their beginnings are kept as one bit each, by hash. A collision only lengthens a
    step, which lowers the count.
    """

    def __init__(self, tokens: list[str]) -> None:
        spellings = {spelling for token in tokens for spelling in _spellings(token) if spelling}
        joined = np.frombuffer(b"".join(spellings), np.uint8)
        lengths = np.array([len(spelling) for spelling in spellings], np.int64)
        self._longest = int(lengths.max(initial=1))
        self._unknown = bytes(np.flatnonzero(np.bincount(joined, minlength=256) == 0).tolist())
        width = (max(len(tokens), 256) * _BITS_PER_TOKEN - 1).bit_length()
        self._shift = np.uint64(64 - width)
        bits = np.zeros(2**width, np.bool_)
        places, hashes = np.cumsum(lengths) - lengths, np.zeros(len(lengths), np.uint64)
        while len(places):
            hashes = _extended(hashes, joined[places])
            bits[hashes >> self._shift] = True
            bits[hashes[lengths == 1] * _WHOLE >> self._shift] = True
            longer = lengths > 1
            places, hashes, lengths = places[longer] + 1, hashes[longer], lengths[longer] - 1
        self._bits = np.packbits(bits, bitorder="little")

    def __call__(self, text: str, enough: int) -> int:
        """Some tokenizers compose accents first, and some do not."""
        forms = {text, unicodedata.normalize("NFC", text)}
        return min(self._steps(form.encode(), enough) for form in forms)

    def _steps(self, text: bytes, enough: int) -> int:
        text = text.replace(_SPACE_MARK, b" ").translate(None, self._unknown)
        # The first token may begin before the text, with a space that the tokenizer adds.
        steps, place, furthest = 1, self._longest, 0
        for start in range(0, len(text), STEP_BYTES):
            ends = np.maximum.accumulate(self._ends(text, start)).clip(furthest)
            reach, furthest = ends.data, int(ends[-1])
            while place < start + len(ends):
                steps, place = steps + 1, reach[place - start]
            if steps > enough:
                break
        return steps

    def _ends(self, text: bytes, start: int) -> NDArray[np.int64]:
        """Where the longest token ends, for each place from `start` on."""
        count = min(STEP_BYTES, len(text) - start)
        size = count + self._longest
        window = np.frombuffer(text[start : start + size].ljust(size, b"\xff"), np.uint8)
        places, hashes = np.arange(count), np.zeros(count, np.uint64)
        ends = places + 1
        for length in range(1, self._longest + 1):
            hashes = _extended(hashes, window[places + length - 1])
            begun = self._has(hashes)
            places, hashes = places[begun], hashes[begun]
            if not len(places):
                break
            whole = places[self._has(hashes * _WHOLE)]
            ends[whole] = whole + length
        return ends + start

    def _has(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        bit = (hashes >> self._shift).view(np.int64)
        return np.asarray(self._bits[bit >> 3] >> (bit & 7).astype(np.uint8) & 1, np.bool_)


def _extended(hashes: NDArray[np.uint64], more: NDArray[np.uint8]) -> NDArray[np.uint64]:
    return ((hashes ^ hashes >> np.uint64(32)) + more + np.uint64(1)) * _MIX


def _spellings(token: str) -> Iterator[bytes]:
    """The bytes that it may stand for, whichever way its vocabulary writes them."""
    yield token.encode(errors="ignore").replace(_SPACE_MARK, b" ")
    yield token.translate(_BYTE_OF).encode("latin-1", "ignore").replace(_SPACE_MARK, b" ")
    if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        yield bytes.fromhex(token[3:5])
