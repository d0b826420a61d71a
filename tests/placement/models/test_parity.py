"""Roost's converter against llama.cpp's own, on tensors, tokens and what the engine then says.

`parity.json` holds what the files of llama.cpp's converter gave. To compare with it live, and to
record it again, set LLAMA_CPP_SOURCE to a checkout and LLAMA_CPP_PYTHON to a Python that has its
requirements, and run `pytest -m optin tests/placement/models/test_parity.py` (RECORD=1 to record).
"""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

from fit.launch import Engine
from placement.config.catalogue import ModelSpec
from placement.headers.gguf_file import read_header
from placement.models.convert import tokenizer as rules
from placement.models.store.fetching import fetch
from tests.support import checkpoints, engines, models
from tests.support.checkpoints import add_sentencepiece, write_checkpoint

RECORD = Path(__file__).with_name("parity.json")
TEXTS = [
    "Hello world",
    "  the quick brown fox\n\n\tjumps   over ",
    "It's 12345.67, isn't it? WE'LL see...",
    "naïve Café 日本語 Привет 🦙",
    "def f(x):\r\n    return x**2  # ok",
    "<|im_start|>user\nhi<|im_end|> [SEP]",
]


def with_smol_tokenizer(folder, **config):
    write_checkpoint(folder, vocab_size=49152, **config)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(models.safetensors_folder() / name, folder / name)
    return folder


CASES = {
    "smol": (lambda folder: models.safetensors_folder(), "q8_0"),
    "minilm": (lambda folder: models.safetensors_folder(models.MINILM), "f32"),
    "llama3-rope": (
        lambda folder: with_smol_tokenizer(
            folder, rope_scaling=checkpoints.LLAMA3_ROPE, head_dim=32, attention_bias=True
        ),
        "f16",
    ),
    "sentencepiece": (
        lambda folder: add_sentencepiece(
            write_checkpoint(folder, rope_scaling={"type": "linear", "factor": 4.0})
        ),
        "f16",
    ),
}


def ours(case, folder):
    if case in ("smol", "minilm"):
        return models.smol_gguf() if case == "smol" else models.minilm_gguf()
    return fetch(ModelSpec(source=str(folder)), Engine.LLAMA_CPP).path


def contents(path):
    """The model's settings, and a digest of its tensors that does not depend on their order."""
    with path.open("rb") as file:
        header = read_header(file)
        sizes = [tensor.kind.size_bytes(tensor.dims) for tensor in header.tensors]
        file.seek(-sum(size + -size % 32 for size in sizes), os.SEEK_END)
        data = {
            tensor: file.read(size + -size % 32)
            for tensor, size in zip(header.tensors, sizes, strict=True)
        }
    family = header.values["general.architecture"]
    settings = {key: value for key, value in header.values.items() if key.startswith(family)}
    digest = hashlib.sha256()
    for tensor in sorted(data, key=lambda tensor: tensor.name):
        if tensor.name == "rope_freqs.weight":
            settings[tensor.name] = [round(float(x), 3) for x in np.frombuffer(data[tensor], "f4")]
        else:
            digest.update(f"{tensor.name}{tensor.dims}".encode() + data[tensor])
    return {"settings": settings, "tensors": digest.hexdigest()}


async def observe(case, path, log_dir, texts=TEXTS):
    seen = contents(path)
    async with engines.running_host(log_dir) as host:
        engine = await engines.load(host, engines.order_for(path, context=512))
        seen["tokens"] = []
        for text in texts:
            body = json.dumps({"content": text, "add_special": True}).encode()
            tokens = (await engines.post(engine, "/tokenize", body))["tokens"]
            seen["tokens"].append(" ".join(map(str, tokens)))
        if case == "smol":
            question = engines.chat("What is the capital of France?", max_tokens=7)
            seen["text"] = engines.text_of(await engines.post(engine, engines.CHAT, question))
        if case == "minilm":
            reply = await engines.post(engine, "/v1/embeddings", {"input": TEXTS[0]})
            seen["embedding"] = [round(x, 5) for x in reply["data"][0]["embedding"][:8]]
    return seen


def assert_same(seen, expected):
    if "embedding" in expected:
        expected = expected | {"embedding": pytest.approx(expected["embedding"], abs=2e-3)}
    assert seen == expected


@pytest.mark.parametrize("case", CASES)
async def test_the_result_is_what_llama_cpps_converter_gave(case, tmp_path):
    path = ours(case, CASES[case][0](tmp_path / "m"))
    assert_same(await observe(case, path, tmp_path), json.loads(RECORD.read_text())[case])


def theirs(folder, kind, out):
    script = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
    options = [folder, "--outtype", kind, "--outfile", out]
    subprocess.run([os.environ["LLAMA_CPP_PYTHON"], script, *options], check=True)
    return out


needs_llama_cpp = pytest.mark.skipif(
    "LLAMA_CPP_SOURCE" not in os.environ, reason="needs LLAMA_CPP_SOURCE and LLAMA_CPP_PYTHON"
)


@pytest.mark.optin
@needs_llama_cpp
@pytest.mark.parametrize("case", CASES)
async def test_the_result_is_what_llama_cpps_converter_gives(case, tmp_path):
    make, kind = CASES[case]
    folder = make(tmp_path / "m")
    expected = await observe(case, theirs(folder, kind, tmp_path / "theirs.gguf"), tmp_path)
    if os.environ.get("RECORD"):
        recorded = json.loads(RECORD.read_text()) | {case: expected}
        RECORD.write_text(json.dumps(recorded, indent=1) + "\n")
    assert_same(await observe(case, ours(case, folder), tmp_path), expected)


@pytest.mark.optin
@needs_llama_cpp
async def test_llama_3s_tokenizer_gives_the_tokens_that_llama_cpp_expects(tmp_path):
    """The tokenizer is rebuilt from the vocabulary in llama.cpp's own tests."""
    fixture = Path(os.environ["LLAMA_CPP_SOURCE"], "models/ggml-vocab-llama-bpe.gguf")
    fields = gguf.GGUFReader(fixture).fields
    words, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "merges"))
    vocab = {word: number for number, word in enumerate(words[:128_000])}
    tokenizer = {
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": True},
        "added_tokens": [checkpoints.added_token(n, words[n]) for n in range(128_000, len(words))],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": rules._SPLITTERS["llama-bpe"][0]},
    }
    ids = {"bos_token_id": 128_000, "eos_token_id": 128_001}
    folder = write_checkpoint(tmp_path / "m", tokenizer=tokenizer, vocab_size=len(words), **ids)
    texts = Path(f"{fixture}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [line.strip() for line in Path(f"{fixture}.out").read_text().splitlines()]
    seen = await observe("llama3", ours("llama3", folder), tmp_path, texts)
    assert seen["tokens"] == expected
