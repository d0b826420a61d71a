"""Local sources, digests and `roost pull`."""

import json
import os
import subprocess
import sys

import pytest

from fit.engines import BUILT_IN
from fit.launch import Engine
from placement.config.catalogue import ModelSpec
from placement.errors import ModelError
from placement.models.store import disk
from placement.models.store.disk import verify
from placement.models.store.fetching import fetch
from placement.models.store.inspection import inspect
from placement.models.store.layout import choose_gguf, safetensors_files
from roost.cli import main
from tests.support.checkpoints import CONFIG, write_checkpoint
from tests.support.hub import sha256

LLAMA = Engine.LLAMA_CPP


@pytest.fixture
def model(tmp_path, tiny):
    (tmp_path / "m.gguf").write_bytes(tiny)
    return tmp_path / "m.gguf"


def spec_of(path, **keys):
    return ModelSpec(source=str(path), **keys)


def test_a_gguf_file_is_for_the_llama_engines_only(model):
    found = inspect(spec_of(model))
    assert found.on_disk == found.shapes.keys() == {LLAMA, Engine.LLAMA_CPP_PYTHON}
    assert "does not read GGUF" in found.unusable[Engine.VLLM]
    assert fetch(spec_of(model.parent), LLAMA).path == model
    with pytest.raises(ModelError, match="does not read GGUF"):
        fetch(spec_of(model), Engine.VLLM)


def test_a_decoder_that_embeds_is_planned_as_an_encoder(model):
    assert not inspect(spec_of(model)).shapes[LLAMA].encoder
    assert inspect(spec_of(model, task="embed")).shapes[LLAMA].encoder


def test_a_changed_file_is_read_again(model, tiny):
    inspect(spec_of(model))
    model.write_bytes(tiny[: len(tiny) // 2])
    with pytest.raises(ModelError, match=f"^{model}: .*truncated"):
        inspect(spec_of(model))


def test_a_config_alone_can_be_planned_but_not_served(tmp_path):
    (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(CONFIG).encode())
    found = inspect(spec_of(tmp_path))
    assert (found.shapes.keys(), found.on_disk) == (set(BUILT_IN), frozenset())
    with pytest.raises(ModelError, match="planned but not served"):
        fetch(spec_of(tmp_path), Engine.VLLM)


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({}, "absent.gguf", "no such file or folder; correct the path"),
        ({}, "Qwen/Qwen3-8B", "write hf://Qwen/Qwen3-8B"),
        ({"notes.txt": ""}, ".", "neither a GGUF file nor a config.json"),
        ({"a.gguf": "", "b.gguf": ""}, ".", "several GGUF files; name one of: a.gguf, b.gguf"),
        ({"a-00001-of-00002.gguf": ""}, "a-00001-of-00002.gguf", "00002-of-00002.gguf is missing"),
        ({"config.json": "{"}, ".", "not valid JSON"),
        ({"config.json": "[]"}, ".", "JSON object"),
        ({"config.json": "{}", "model-00001-of-00002.safetensors": ""}, ".", "1 of 2"),
    ],
)
def test_a_wrong_source_is_explained(tmp_path, files, source, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(ModelError, match=message):
        inspect(spec_of(tmp_path / source))


def test_a_pipe_is_refused_without_being_opened(tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    with pytest.raises(ModelError, match="not a regular file"):
        inspect(spec_of(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [
        (None, "m-Q4_K_M.gguf"),
        ("f16", "m.F16.gguf"),
        ("BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("Q6_K", "m_Q6_K.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
    ],
)
def test_a_quantisation_names_exactly_one_file(quant, chosen):
    names = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m-IQ4_K_M.gguf"]
    names += ["m.F16.gguf", "mmproj-F16.gguf", "m_Q6_K.gguf", "m-Q6_K_L.gguf"]
    names += ["BF16/m-BF16-00002-of-00002.gguf", "BF16/m-BF16-00001-of-00002.gguf"]
    assert choose_gguf(names, quant, projector=False) == chosen


def test_a_draft_head_is_never_taken_for_the_model():
    names = ["gpt-oss-20b-MXFP4.gguf", "eagle3-gpt-oss-20b-Q8_0.gguf", "mtp-m-Q4_K_M.gguf"]
    assert choose_gguf(names, None, projector=False) == "gpt-oss-20b-MXFP4.gguf"
    with pytest.raises(ModelError, match=r"no Q8_0 file; name one of: gpt-oss-20b-MXFP4\.gguf$"):
        choose_gguf(names, "Q8_0", projector=False)
    assert choose_gguf(names[1:], "Q8_0", projector=False) == names[1]


def test_a_label_may_stand_inside_a_name_and_q8_0_is_the_second_choice():
    names = ["m-MTP-Q8_0-imat.gguf", "m-BF16.gguf", "m.imatrix.gguf"]
    assert choose_gguf(names, None, projector=False) == "m-MTP-Q8_0-imat.gguf"


def test_a_second_copy_of_the_weights_is_left_out():
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert (
        safetensors_files(["consolidated.safetensors", "original/x.safetensors", *shards]) == shards
    )


def test_a_users_file_that_misses_its_pin_is_refused_and_left_alone(model, tiny):
    before = model.stat()
    with pytest.raises(ModelError, match=f"is {sha256(tiny)}, not the pinned 0+;"):
        fetch(spec_of(model, sha256="0" * 64), LLAMA)
    assert (model.stat().st_ctime_ns, model.read_bytes()) == (before.st_ctime_ns, tiny)


def test_a_file_is_hashed_once_even_across_restarts(model, tiny, monkeypatch):
    verify(model, sha256(tiny))
    monkeypatch.setattr(disk, "_known", {})
    monkeypatch.setattr(disk, "hash_file", lambda path: pytest.fail("hashed again"))
    assert fetch(spec_of(model, sha256=sha256(tiny)), LLAMA).sha256 == sha256(tiny)


def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path):
    binary = tmp_path / "llama-server"
    binary.write_bytes(b"one")
    verify(binary, sha256(b"one"))
    before = binary.stat()
    binary.write_bytes(b"two")
    os.utime(binary, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ModelError, match=f"{binary}: its sha256 is {sha256(b'two')}"):
        verify(binary, sha256(b"one"))


@pytest.mark.parametrize("record", [b"", b"\xff", b"[]", b'{"version": 1, "stamp": 3}'])
def test_a_corrupt_digest_record_is_replaced(model, tiny, home, monkeypatch, record):
    verify(model, sha256(tiny))
    (path,) = home.glob("digests/*")
    path.write_bytes(record)
    monkeypatch.setattr(disk, "_known", {})
    verify(model, sha256(tiny))
    assert json.loads(path.read_text())["sha256"] == sha256(tiny)


def test_pull_goes_on_past_a_broken_model(model, tiny, tmp_path, capsys):
    config = tmp_path / "models.yaml"
    config.write_text("models:\n  bad: {source: absent.gguf}\n  good: {source: m.gguf}\n")
    assert main(["pull", "--config", str(config), "--json"]) == 2
    output = capsys.readouterr()
    bad, good = json.loads(output.out)["models"]
    assert "no such file" in bad["error"] and "bad: " in output.err
    assert (good["path"], good["sha256"]) == (str(model), sha256(tiny))

    assert main(["pull", "--config", str(config), "GOOD"]) == 0
    assert main(["pull", "--config", str(config), "goood"]) == 2
    assert "did you mean good?" in capsys.readouterr().err


def test_inspecting_loads_nothing_heavy(tmp_path):
    script = (
        "import sys; from placement.config.catalogue import ModelSpec; "
        "from placement.models.store.inspection import inspect;"
        "inspect(ModelSpec(source=sys.argv[1]));"
        "print(sorted({'numpy', 'gguf', 'huggingface_hub.hf_api', 'ray'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, write_checkpoint(tmp_path / "st")]
    assert subprocess.check_output(command, text=True) == "[]\n"
