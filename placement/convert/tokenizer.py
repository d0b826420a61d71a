"""Copies a `tokenizer.json` into GGUF, if llama.cpp splits text by the very same rules."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from placement.convert.support import Config, NotConvertibleError, read_json

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}
_SPLIT = {"type": "Split", "behavior": "Isolated", "invert": False}

_SPLITTERS: dict[str, tuple[list[dict[str, Any]], bool]] = {
    "gpt-2": ([_BYTES], False),
    "smollm": ([_DIGITS, _BYTES], False),
    "llama-bpe": (
        [_SPLIT | {"pattern": {"Regex": _LLAMA3_WORDS}}, _BYTES | {"use_regex": False}],
        True,
    ),
}
"""By llama.cpp's name: the steps that it stands for, and whether whole words skip the merges."""


def add_byte_pairs(writer: gguf.GGUFWriter, folder: Path, config: Config) -> None:
    tokenizer = _load(folder, "BPE")
    model = tokenizer["model"]
    if model.get("byte_fallback"):
        raise NotConvertibleError("a SentencePiece tokenizer")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise NotConvertibleError(f"a tokenizer with {option}")
    if normalizers := _steps(tokenizer, "normalizer"):
        raise NotConvertibleError(f"a tokenizer with the normalizer {normalizers[0]['type']}")
    steps = _steps(tokenizer, "pre_tokenizer")
    found = ([{"use_regex": True} | step for step in steps], model.get("ignore_merges", False))
    name = next((name for name, rules in _SPLITTERS.items() if _follows(found, rules)), None)
    if name is None:
        raise NotConvertibleError(f"a tokenizer that splits text by {steps}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    _add_vocabulary(writer, folder, config, tokenizer, spell=str)


def add_word_pieces(writer: gguf.GGUFWriter, folder: Path, config: Config) -> None:
    tokenizer = _load(folder, "WordPiece")
    steps = _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer")
    uncased = {"type": "BertNormalizer", "lowercase": True, "handle_chinese_chars": True}
    if (
        not _follows((steps, False), ([uncased, {"type": "BertPreTokenizer"}], False))
        or steps[0].get("strip_accents") is False
        or tokenizer["model"].get("continuing_subword_prefix") != "##"
    ):
        raise NotConvertibleError("a WordPiece tokenizer other than uncased BERT's")
    writer.add_tokenizer_model("bert")
    writer.add_tokenizer_pre("default")
    _add_vocabulary(writer, folder, config, tokenizer, spell=_mark_word_start)


def _mark_word_start(piece: str) -> str:
    """WordPiece marks the pieces that continue a word; llama.cpp marks those that start one."""
    return piece[2:] if piece.startswith("##") else f"\N{LOWER ONE EIGHTH BLOCK}{piece}"


def _load(folder: Path, kind: str) -> Any:
    if not (folder / "tokenizer.json").is_file():
        raise NotConvertibleError("a model with no tokenizer.json")
    tokenizer = read_json(folder / "tokenizer.json")
    if (found := tokenizer["model"].get("type")) != kind:
        raise NotConvertibleError(f"a {found} tokenizer")
    return tokenizer


def _steps(tokenizer: Any, stage: str) -> list[Any]:
    step = tokenizer.get(stage)
    if step and step["type"] == "Sequence":
        return next(value for value in step.values() if isinstance(value, list))
    return [step] if step else []


def _follows(found: tuple[list[Any], bool], rules: tuple[list[dict[str, Any]], bool]) -> bool:
    return (len(found[0]), found[1]) == (len(rules[0]), rules[1]) and all(
        step | rule == step for step, rule in zip(found[0], rules[0], strict=True)
    )


def _add_vocabulary(
    writer: gguf.GGUFWriter,
    folder: Path,
    config: Config,
    tokenizer: Any,
    spell: Callable[[str], str],
) -> None:
    entries = {
        number: (spell(text), TokenType.NORMAL)
        for text, number in tokenizer["model"]["vocab"].items()
    }
    for token in tokenizer.get("added_tokens", ()):
        text = token["content"]
        if any(token.get(option) for option in ("lstrip", "rstrip", "single_word")):
            raise NotConvertibleError(f"the token {text}, which depends on the spaces around it,")
        control = token["special"] or (text.startswith("<|") and text.endswith("|>"))
        entries[token["id"]] = (text, TokenType.CONTROL if control else TokenType.USER_DEFINED)
    size = config["vocab_size"]
    if max(entries) >= size:
        raise NotConvertibleError(f"a tokenizer with more than the model's {size} tokens")
    rows = [entries.get(number) or (f"[PAD{number}]", TokenType.UNUSED) for number in range(size)]
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([int(kind) for _, kind in rows])

    special = gguf.SpecialVocab(folder, load_merges="merges" in tokenizer["model"], n_vocab=size)
    special.special_token_ids.pop("cls", None)
    _frame(special, tokenizer)
    special.add_to_gguf(writer, quiet=True)


def _frame(special: gguf.SpecialVocab, tokenizer: Any) -> None:
    """States the tokens put around a text, as llama.cpp would otherwise assume its own."""
    special.add_special_token |= {"bos": False, "eos": False}
    for step in _steps(tokenizer, "post_processor"):
        if step["type"] == "ByteLevel":
            continue
        if step["type"] != "TemplateProcessing":
            raise NotConvertibleError(f"a tokenizer with the post-processor {step['type']}")
        parts = step["single"]
        text_at = next(at for at, part in enumerate(parts) if "Sequence" in part)
        for role, side in (("bos", parts[:text_at]), ("eos", parts[text_at + 1 :])):
            ids = [n for p in side for n in step["special_tokens"][p["SpecialToken"]["id"]]["ids"]]
            if ids and ids != [special.special_token_ids.get(role)]:
                raise NotConvertibleError(f"a tokenizer that frames text with the tokens {ids}")
            special.add_special_token[role] = bool(ids)
