"""When conversion runs, what it refuses, and what it leaves behind."""

import errno
import json
import tracemalloc

import gguf
import numpy as np
import pytest

from fit.engines import BUILT_IN
from fit.launch import Engine
from fit.units import MiB
from placement.config.catalogue import ModelSpec
from placement.errors import ModelError
from placement.models.store.fetching import fetch
from placement.models.store.inspection import inspect
from tests.support.checkpoints import BYTE_LEVEL, added_token, write_checkpoint
from tests.support.hub import sha256
from tests.support.models import MINILM, safetensors_folder

LLAMA = Engine.LLAMA_CPP


def convert(folder, **keys):
    return fetch(ModelSpec(source=str(folder), **keys), LLAMA).path


def test_a_model_is_converted_once_and_again_when_it_changes(tmp_path, home):
    folder = write_checkpoint(tmp_path / "m")
    spec = ModelSpec(source=str(folder))
    assert inspect(spec).on_disk == {Engine.VLLM}
    first = convert(folder)
    made = first.stat().st_ctime_ns
    assert inspect(spec).on_disk == set(BUILT_IN)
    assert convert(folder).stat().st_ctime_ns == made

    write_checkpoint(folder, seed=1)
    assert [convert(folder)] == list(home.glob("converted/*/*.gguf")) != [first]


def test_precision_is_kept_unless_quantize_is_set(tmp_path):
    folder = write_checkpoint(tmp_path / "m")
    paths = convert(folder), convert(folder, quantize="q8_0")
    kinds = [{t.tensor_type.name for t in gguf.GGUFReader(path).tensors} for path in paths]
    assert kinds == [{"F16", "F32"}, {"Q8_0", "F32"}]
    with pytest.raises(ModelError, match="GGUF already"):
        convert(paths[0], quantize="q8_0")


def test_a_damaged_conversion_is_made_again(tmp_path):
    folder = write_checkpoint(tmp_path / "m")
    path = convert(folder)
    whole = path.read_bytes()
    path.write_bytes(whole[:-5000])
    assert convert(folder).read_bytes() == whole


def test_a_pin_covers_the_converted_copy(tmp_path):
    folder = write_checkpoint(tmp_path / "m")
    pin = sha256((folder / "model.safetensors").read_bytes())
    path = convert(folder, sha256=pin)
    whole = path.read_bytes()
    path.write_bytes(whole[:-64] + b"\1" * 64)
    assert convert(folder, sha256=pin).read_bytes() == whole
    with pytest.raises(ModelError, match="not the pinned"):
        convert(folder, sha256="0" * 64)


def test_a_full_disk_leaves_no_partial_file(tmp_path, home, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = write_checkpoint(tmp_path / "m")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(ModelError, match=r"the disk is full.*ROOST_HOME"):
        convert(folder)
    assert {path.name for path in home.glob("converted/*/*")} <= {"lock"}


def test_memory_does_not_grow_with_a_tensor(tmp_path):
    convert(write_checkpoint(tmp_path / "imports"))
    large = {"model.layers.0.mlp.up_proj.weight": np.zeros((2**18, 64))}
    large["model.layers.0.mlp.gate_proj.weight"] = np.zeros((2**18, 64))
    large["model.layers.0.mlp.down_proj.weight"] = np.zeros((64, 2**18))
    folder = write_checkpoint(tmp_path / "m", num_hidden_layers=1, tensors=large)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 2**18}))
    tracemalloc.start()
    try:
        assert convert(folder).stat().st_size > 96 * MiB
        assert tracemalloc.get_traced_memory()[1] < 16 * MiB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["Qwen2ForCausalLM"]}, "the architecture Qwen2ForCausalLM"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "the rope scaling 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "the rope scaling 'yarn'"),
        ({"hidden_act": "gelu"}, "hidden_act = gelu"),
        ({"architectures": ["MistralForCausalLM"], "sliding_window": 64}, "sliding_window = 64"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised"),
    ],
)
def test_an_architecture_is_refused_by_name_and_left_to_vllm(tmp_path, change, message):
    found = inspect(ModelSpec(source=str(write_checkpoint(tmp_path / "m", **change))))
    assert found.shapes.keys() == {Engine.VLLM}
    assert message in found.unusable[LLAMA]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokenizer": {"model": {"type": "Unigram"}}}, "a Unigram tokenizer"),
        ({"tokenizer": {"pre_tokenizer": {"type": "Whitespace"}}}, "splits text by .*Whitespace"),
        ({"tokenizer": {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}}, "splits text"),
        ({"tokenizer": {"post_processor": {"type": "RobertaProcessing"}}}, "RobertaProcessing"),
        ({"tokenizer": {"added_tokens": [added_token(1, "<s>") | {"rstrip": True}]}}, "token <s>"),
        ({"tokenizer": {"model": None}}, "malformed"),
        ({"vocab_size": 100}, "more than the model's 100 tokens"),
        ({"tensors": {"model.layers.0.self_attn.q_norm.weight": np.ones(16)}}, "tensor .*q_norm"),
        ({"tensors": {"lm_head.weight": None}}, "lack the tensor lm_head.weight"),
        ({"tensors": {"model.norm.weight": np.ones(3)}}, r"has shape \(3,\)"),
    ],
)
def test_files_that_would_not_convert_exactly_are_refused(tmp_path, home, change, message):
    with pytest.raises(ModelError, match=message):
        convert(write_checkpoint(tmp_path / "m", **change))
    assert list(home.glob("converted/*/*.gguf")) == []


def test_an_encoder_needs_its_pooling_rule(tmp_path):
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (tmp_path / name).symlink_to(safetensors_folder(MINILM) / name)
    with pytest.raises(ModelError, match="no pooling rule"):
        convert(tmp_path)
