"""Writes a `tokenizer.json` into GGUF metadata, provided llama.cpp would tokenize identically."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from placement.models.convert.support import Config, NotConvertibleError, read_json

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
"""By llama.cpp's name for a pre-tokenizer: its steps in `tokenizer.json`, and `ignore_merges`."""

_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _WORD_START}
_SPACE_RULES: tuple[list[dict[str, Any]], ...] = (
    [{"type": "Prepend", "prepend": _WORD_START}, _SPACES],
    [_SPACES],
    [{"type": "Metaspace", "replacement": _WORD_START, "split": False}],
)


def add_byte_pairs(writer: gguf.GGUFWriter, folder: Path, config: Config) -> None:
    tokenizer = _load(folder, "BPE")
    model = tokenizer["model"]
    if model.get("byte_fallback"):
        _add_sentence_pieces(writer, folder, config, tokenizer)
        return
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise NotConvertibleError(f"a tokenizer with {option}")
    if normalizers := _steps(tokenizer, "normalizer"):
        raise NotConvertibleError(f"a tokenizer with the normalizer {normalizers[0]['type']}")
    steps = _steps(tokenizer, "pre_tokenizer")
    found = [{"use_regex": True} | step for step in steps]
    names = [
        name
        for name, (rules, whole_words) in _SPLITTERS.items()
        if _matches(found, rules) and whole_words == model.get("ignore_merges", False)
    ]
    if not names:
        raise NotConvertibleError(f"a tokenizer that splits text by {steps}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(names[0])
    _add_vocabulary(writer, folder, config, tokenizer)


def _add_sentence_pieces(
    writer: gguf.GGUFWriter, folder: Path, config: Config, tokenizer: Any
) -> None:
    """Needs `tokenizer.model`: llama.cpp merges pieces by score, and only that file has them."""
    from sentencepiece import SentencePieceProcessor

    steps = _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer")
    if (spaces := next((r for r in _SPACE_RULES if _matches(steps, r)), None)) is None:
        raise NotConvertibleError(f"a SentencePiece tokenizer that prepares text by {steps}")
    if not (folder / "tokenizer.model").is_file():
        raise NotConvertibleError("a SentencePiece tokenizer with no tokenizer.model")
    pieces = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    scores = [-1000.0] * config["vocab_size"]
    kinds = {}
    for number in range(min(pieces.vocab_size(), len(scores))):
        scores[number] = pieces.get_score(number)
        if pieces.is_byte(number):
            kinds[number] = TokenType.BYTE
        elif pieces.is_control(number) or pieces.is_unknown(number):
            kinds[number] = TokenType.CONTROL
    prefixed = _settings(folder).get("add_prefix_space")
    if prefixed is None:
        prefixed = spaces != [_SPACES] and steps[0].get("prepend_scheme") != "never"
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(prefixed)
    writer.add_token_scores(scores)
    _add_vocabulary(writer, folder, config, tokenizer, kinds=kinds)


def add_word_pieces(writer: gguf.GGUFWriter, folder: Path, config: Config) -> None:
    tokenizer = _load(folder, "WordPiece")
    steps = _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer")
    uncased = {"type": "BertNormalizer", "lowercase": True, "handle_chinese_chars": True}
    if (
        not _matches(steps, [uncased, {"type": "BertPreTokenizer"}])
        or steps[0].get("strip_accents") is False
        or steps[0].get("clean_text") is False
        or tokenizer["model"].get("max_input_chars_per_word", 100) != 100
        or tokenizer["model"].get("continuing_subword_prefix") != "##"
    ):
        raise NotConvertibleError("a WordPiece tokenizer other than uncased BERT's")
    writer.add_tokenizer_model("bert")
    writer.add_tokenizer_pre("default")
    _add_vocabulary(writer, folder, config, tokenizer, rewrite=_mark_word_start)


def _mark_word_start(piece: str) -> str:
    """WordPiece marks the pieces that continue a word; llama.cpp marks those that start one."""
    return piece[2:] if piece.startswith("##") else _WORD_START + piece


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


def _settings(folder: Path) -> Any:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.is_file() else {}


def _matches(steps: Sequence[Any], rules: Sequence[Mapping[str, object]]) -> bool:
    return len(steps) == len(rules) and all(
        step | rule == step for step, rule in zip(steps, rules, strict=True)
    )


def _add_vocabulary(
    writer: gguf.GGUFWriter,
    folder: Path,
    config: Config,
    tokenizer: Any,
    rewrite: Callable[[str], str] = str,
    kinds: Mapping[int, TokenType] | None = None,
) -> None:
    entries = {
        number: (rewrite(text), (kinds or {}).get(number, TokenType.NORMAL))
        for text, number in tokenizer["model"]["vocab"].items()
    }
    added = {token["id"]: token for token in tokenizer.get("added_tokens", ())}
    added |= {int(n): t for n, t in _settings(folder).get("added_tokens_decoder", {}).items()}
    for number, token in added.items():
        text = token["content"]
        if any(token.get(option) for option in ("lstrip", "rstrip", "single_word")):
            raise NotConvertibleError(f"the token {text}, which depends on the spaces around it,")
        control = token["special"] or (text.startswith("<|") and text.endswith("|>"))
        entries[number] = (text, TokenType.CONTROL if control else TokenType.USER_DEFINED)
    size = config["vocab_size"]
    if max(entries) >= size:
        raise NotConvertibleError(f"a tokenizer with more than the model's {size} tokens")
    rows = [entries.get(number) or (f"[PAD{number}]", TokenType.UNUSED) for number in range(size)]
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([int(kind) for _, kind in rows])

    ranked = "merges" in tokenizer["model"] and kinds is None
    special = gguf.SpecialVocab(folder, load_merges=ranked, n_vocab=size)
    special.special_token_ids.pop("cls", None)
    _set_bos_and_eos(special, tokenizer)
    special.add_to_gguf(writer, quiet=True)
    if isinstance(tidy := _settings(folder).get("clean_up_tokenization_spaces"), bool):
        writer.add_bool("tokenizer.ggml.clean_spaces", tidy)


def _set_bos_and_eos(special: gguf.SpecialVocab, tokenizer: Any) -> None:
    """Sets whether BOS and EOS are added to a text. Left unset, llama.cpp applies its defaults."""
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
            special.add_special_token.setdefault(role, bool(ids))
    special.add_special_token = {"bos": False, "eos": False} | special.add_special_token
