"""Shapes read from GGUF and safetensors headers, and the errors for bad ones."""

import json
import struct
from io import BytesIO

import gguf
import numpy as np
import pytest

from fit.units import KiB, MiB
from placement.headers import (
    HeaderError,
    read_gguf,
    read_safetensors,
    shape_as_gguf,
    with_companions,
)
from placement.headers.gguf_file import BY_ID
from tests.support import configs, models
from tests.support.header_files import CountingFile, gguf_bytes, gguf_file
from tests.support.standins import save, shape_of, write_standin


def test_the_type_table_is_the_gguf_package_s():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind.name != "Q8_1":  # Only ever an operand in memory.
            assert BY_ID[kind.value] == (kind.name, *sizes)


def test_a_large_vocabulary_takes_few_reads(tmp_path):
    path = write_standin("gemma3-12b", tmp_path / "model.gguf", layers=1)
    with path.open("rb") as file:
        counted = CountingFile(file.read(20 * MiB))
    counted.seek = lambda *to, seek=counted.seek: path.stat().st_size if to[1:] else seek(*to)
    assert read_gguf([counted]).dims.vocab == 262_208
    assert counted.reads <= 3
    assert counted.read_bytes <= 16 * MiB


def test_shards_add_up_and_a_missing_one_is_named(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=2)
    for key in ("block_count", "context_length", "embedding_length"):
        writer.add_uint32(f"llama.{key}", 5)
    for layer in range(5):
        writer.add_tensor(f"blk.{layer}.ffn_up.weight", np.zeros(256, np.float32))
    save(writer)
    shards = [BytesIO(path.read_bytes()) for path in sorted(tmp_path.iterdir())]
    assert read_gguf(shards).weight_bytes == 5 * KiB
    with pytest.raises(HeaderError, match="3 shards, and 2 were found"):
        read_gguf(shards[:2])


def test_each_layer_may_have_its_own_heads_and_window():
    keys = {
        "block_count": 4,
        "attention.head_count_kv": [4, 1, 4, 1],
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": [1, 0, 1, 0],
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.key_length_swa": 32,
        "attention.value_length_swa": 32,
        "attention.shared_kv_layers": 1,
    }
    blocks = read_gguf([gguf_file("gemma4", keys)]).before[-1]
    assert (blocks.window_values, blocks.full_values) == (2 * 4 * 64, 128)


def test_an_encoder_has_no_cache_and_a_classifier_ranks():
    tensors = ["token_embd.weight", "blk.0.attn_q.weight", "cls.weight"]
    shape = read_gguf([gguf_file("bert", tensors=tensors)])
    assert (shape.encoder, shape.pooling, shape.before[-1].full_values) == (True, "rank", 0)
    assert read_gguf([gguf_file("qwen3", {"pooling_type": 3})]).encoder
    assert read_safetensors(configs.E5_LARGE, []).train_context == 512


def _counts(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def _array(kind, count):
    return _counts(0, 1) + struct.pack("<Q1sIIQ", 1, b"k", 9, kind, count)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "web page"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (gguf_bytes()[:100], "truncated"),
        (gguf_bytes()[:-1], "truncated"),
        (_counts(2**40, 0), "tensors; the limit is 65,536"),
        (_counts(0, 2**40), "keys; the limit is 4,096"),
        (_array(8, 2**40), "strings; the limit is 4,000,000"),
        (_array(4, 2**60), "truncated or corrupt"),
        (_array(9, 1), "corrupt"),
        (gguf_bytes(keys={"block_count": 2000}, tensors=["a"]), "from 1 to 1,024, not 2000"),
        (gguf_bytes(keys={"embedding_length": None}), "no llama.embedding_length"),
        (gguf_bytes(keys={"context_length": "long"}), "must be a whole number"),
        (gguf_bytes(tensors=["blk.9.ffn_up.weight"]), "layer 9, but the model has 2"),
        (gguf_bytes(tensors=["token_embd.weight"]), "no weights"),
        (gguf_bytes("clip"), "is a projector"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_gguf_file_gets_its_cause(data, cause):
    with pytest.raises(HeaderError, match=cause):
        read_gguf([BytesIO(data)])


def test_headers_past_the_size_limits_are_refused_unread(tmp_path):
    path = tmp_path / "huge"
    for start, read in (
        (_array(0, 200 * MiB), read_gguf),
        (
            struct.pack("<Q", 200 * MiB) + b"{",
            lambda files: read_safetensors(configs.QWEN_7B, files),
        ),
    ):
        with path.open("w+b") as file:
            file.write(start)
            file.truncate(300 * MiB)
            with pytest.raises(HeaderError, match="MiB, the limit"):
                read([file])
            assert file.tell() <= MiB


def test_a_model_is_not_taken_for_a_projector():
    with pytest.raises(HeaderError, match="not a projector"):
        with_companions(read_gguf([gguf_file()]), gguf_file(), None)


@pytest.mark.parametrize("repo", [models.SMOL, models.MINILM])
def test_a_config_alone_agrees_with_the_real_checkpoint(repo):
    folder = models.safetensors_folder(repo)
    config = json.loads((folder / "config.json").read_text())
    with (folder / "model.safetensors").open("rb") as file:
        stored = read_safetensors(config, [file])
    implied = read_safetensors(config, [])
    assert implied.weight_bytes == pytest.approx(stored.weight_bytes, rel=0.01)
    assert implied.before[-1].full_values == stored.before[-1].full_values


def test_a_config_alone_agrees_with_the_converted_file():
    config = json.loads((models.safetensors_folder() / "config.json").read_text())
    implied, real = shape_as_gguf(config, "Q8_0"), shape_of(models.smol_gguf())
    assert implied.weight_bytes == pytest.approx(real.weight_bytes, abs=MiB)
    assert implied.dims == real.dims


def _safetensors(header, data=b""):
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    return BytesIO(struct.pack("<Q", len(header)) + header + data)


def test_safetensors_are_sorted_by_what_vllm_does_with_them():
    names = {
        "model.language_model.embed_tokens.weight": "BF16",
        "lm_head.weight": "BF16",
        "model.language_model.layers.0.mlp.experts.3.up_proj.weight": "F32",
        "model.language_model.layers.1.mlp.up_proj.weight_scale": "F32",
        "model.language_model.layers.34.eh_proj.weight": "BF16",
        "model.vision_tower.encoder.layers.0.fc1.weight": "BF16",
    }
    header = {name: {"dtype": dtype, "data_offsets": [0, 64]} for name, dtype in names.items()}
    file = _safetensors(header | {"__metadata__": {"format": "pt"}}, bytes(64))
    shape = read_safetensors(configs.GEMMA3_4B, [file])
    assert (shape.tied_bytes, shape.expert_bytes, shape.weight_bytes) == (64, 32, 64 + 32 + 64)
    assert shape.projector.weight_bytes == 64


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (BytesIO(b"PK\x03\x04 a pickle in a zip"), "not a safetensors file"),
        (BytesIO(b"version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (_safetensors({"a": {"dtype": "F16", "data_offsets": [0, 8]}}, bytes(7)), "truncated"),
        (_safetensors({"a": {"dtype": "F16", "data_offsets": [8, 0]}}), "ends before it begins"),
        (_safetensors({"a": {"dtype": "F16"}}), "corrupt"),
        (_safetensors(b'{"a":' + b"[" * 100_000), "corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_safetensors_file_gets_its_cause(file, cause):
    with pytest.raises(HeaderError, match=cause):
        read_safetensors(configs.LLAMA_8B, [file])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": None}, "no model_type"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads in config.json must be a whole number"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1,024"),
        ({"layer_types": ["full_attention"]}, "each of the 32 layers"),
    ],
)
def test_a_bad_config_names_its_key(change, cause):
    with pytest.raises(HeaderError, match=cause):
        read_safetensors(configs.LLAMA_8B | change, [])
