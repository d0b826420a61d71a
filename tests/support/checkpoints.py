"""Tiny Llama checkpoints with random weights, laid out as transformers saves them."""

import io
import json
from pathlib import Path

import numpy as np
from gguf.vocab import bytes_to_unicode

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50_000.0,
    "vocab_size": 320,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
_SPECIALS = ("<unk>", "<s>", "</s>")


def added_token(number, text):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": text, "special": True} | plain


def write_checkpoint(folder: Path, *, tokenizer=None, seed=0, tensors=None, **config) -> Path:
    """`tokenizer` and `tensors` replace entries; a tensor of None is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | config
    (folder / "config.json").write_text(json.dumps(config))
    words = [*_SPECIALS, *bytes_to_unicode().values(), "ab"]
    model = {"type": "BPE", "vocab": {w: n for n, w in enumerate(words)}, "merges": ["a b"]}
    _write_tokenizer(folder, {"model": model, "pre_tokenizer": BYTE_LEVEL} | (tokenizer or {}))
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(0, 0.3, shape) for name, shape in _shapes(config).items()}
    weights |= tensors or {}
    kept = {name: values for name, values in weights.items() if values is not None}
    (folder / "model.safetensors").write_bytes(safetensors(kept))
    return folder


def add_sentencepiece(folder: Path) -> Path:
    """Replaces the tokenizer with a freshly trained one of Llama 2's kind."""
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    proto = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over the lazy dog", "hello there"] * 9),
        model_writer=proto,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    pieces = SentencePieceProcessor(model_proto=proto.getvalue())
    vocab = {pieces.id_to_piece(number): number for number in range(pieces.vocab_size())}
    spaces = [
        {"type": "Prepend", "prepend": "\u2581"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
    ]
    tokenizer = {
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": []},
        "normalizer": {"type": "Sequence", "normalizers": spaces},
    }
    _write_tokenizer(folder, tokenizer, add_bos_token=True)
    return folder


def safetensors(tensors) -> bytes:
    header, data = {}, b""
    for name, values in tensors.items():
        raw = values.astype("<f2").tobytes()
        span = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": "F16", "shape": values.shape, "data_offsets": span}
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def _write_tokenizer(folder, tokenizer, **settings):
    added = [added_token(*token) for token in enumerate(_SPECIALS)]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added} | tokenizer))
    settings |= dict(zip(("unk_token", "bos_token", "eos_token"), _SPECIALS, strict=True))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    shapes |= {"lm_head.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    block = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    for layer in range(config["num_hidden_layers"]):
        for name, shape in block.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if config.get("attention_bias") and name.startswith("self_attn"):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    return shapes
