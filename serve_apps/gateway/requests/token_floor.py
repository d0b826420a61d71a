"""A lower bound on a text's token count, computed from the vocabulary without a tokenizer.

It never exceeds the engine's count, so a text whose bound is over the context cannot fit.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from fit.units import KiB
from placement.models.store.metadata import Vocabulary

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

Floor = Callable[[str, int], int]
"""`floor(text, enough)` gives the lower bound. It may stop counting once it passes `enough`."""


def floor_of(vocabulary: Vocabulary) -> Floor:
    if vocabulary.kind == "bytes":
        return _Cover(vocabulary.tokens)
    words = _WORDS[vocabulary.kind]
    return lambda text, enough: sum(1 for _ in islice(words.finditer(text), enough + STEP_BYTES))


class _Cover:
    """Counts the fewest jumps across a text, where no jump exceeds the longest token there.

    Every token and token prefix sets one bit in a hash table. A collision can only lengthen a jump,
    which lowers the count, so the bound stays valid.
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
        """Take the lower of the counts with and without NFC, as only some tokenizers normalize."""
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
        """For each position from `start`, where the longest token that begins there ends."""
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
    """The bytes that a token may stand for, under each way that vocabularies write them."""
    yield token.encode(errors="ignore").replace(_SPACE_MARK, b" ")
    yield token.translate(_BYTE_OF).encode("latin-1", "ignore").replace(_SPACE_MARK, b" ")
    if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        yield bytes.fromhex(token[3:5])
