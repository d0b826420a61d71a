"""Sources on a mock Hub, through the real client."""

import errno
import json
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from fit.launch import Engine
from placement.config.catalogue import ModelSpec
from placement.errors import ModelError
from placement.models.store.fetching import fetch
from placement.models.store.inspection import inspect
from roost.cli import main
from tests.support.checkpoints import write_checkpoint
from tests.support.hub import sha256
from tests.support.standins import shape_of

LLAMA = Engine.LLAMA_CPP
SPEC = ModelSpec(source="hf://org/m-GGUF:Q4_K_M")


@pytest.fixture
def hub(hub, tiny):
    hub.repos["org/m-GGUF"] = {"m-Q4_K_M.gguf": tiny, "m-Q8_0.gguf": b"other", "README.md": b"#"}
    return hub


def publish(hub, repo, folder):
    hub.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()}
    return ModelSpec(source=f"hf://{repo}")


def cached(hub, pattern="*.gguf"):
    return list(hub.cache.glob(f"*/snapshots/**/{pattern}"))


def flip_last_byte(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def test_inspection_reads_only_the_header(hub, tiny):
    before = inspect(SPEC)
    assert hub.sent_bytes < len(tiny) / 2
    assert (cached(hub), before.on_disk) == ([], frozenset())

    files = fetch(SPEC, LLAMA)
    after = inspect(SPEC)
    assert files.path.read_bytes() == tiny
    assert files.sha256 == sha256(tiny)
    assert before.shapes[LLAMA] == shape_of(files.path)
    assert (after.fingerprint, LLAMA in after.on_disk) == (before.fingerprint, True)


def test_a_mirror_that_ignores_ranges_gives_the_same_shape(hub, tiny, tmp_path):
    hub.honours_ranges = False
    (tmp_path / "m.gguf").write_bytes(tiny)
    assert inspect(SPEC).shapes[LLAMA] == shape_of(tmp_path / "m.gguf")


def test_cached_files_need_no_request_even_from_a_new_home(hub, tmp_path, monkeypatch):
    fetch(SPEC, LLAMA)
    hub.requests.clear()
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "another"))
    subprocess.run([sys.executable, "-m", "roost", "pull", SPEC.source], check=True)
    assert hub.requests == []


def test_the_download_is_an_ordinary_cache_entry_and_reports_nothing(hub, tiny):
    path = fetch(SPEC, LLAMA).path
    assert hub.sent_bytes < 1.5 * len(tiny)
    assert hf_hub_download("org/m-GGUF", "m-Q4_K_M.gguf", local_files_only=True) == str(path)
    assert scan_cache_dir(hub.cache).warnings == []
    assert all("org/m-GGUF" in path for _, path in hub.requests)
    assert not any("agent/" in agent or "torch" in agent for agent in hub.agents)


def test_a_cache_that_another_tool_filled_serves_offline(hub, monkeypatch):
    path = hf_hub_download("org/m-GGUF", "m-Q4_K_M.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(fetch(SPEC, LLAMA).path) == path
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        inspect(ModelSpec(source="hf://org/absent"))


def test_shards_in_a_folder_are_all_fetched_and_pinned_together(hub, tiny, tmp_path):
    (tmp_path / "whole.gguf").write_bytes(tiny)
    whole = gguf.GGUFReader(tmp_path / "whole.gguf")
    writer = gguf.GGUFWriter(
        tmp_path / "s-Q4_K_M.gguf", "llama", split_max_tensors=len(whole.tensors) // 2 + 1
    )
    for key, field in whole.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    shards = {f"Q4_K_M/{p.name}": p.read_bytes() for p in sorted(tmp_path.glob("s-*.gguf"))}
    hub.repos["org/big"] = shards
    pin = sha256("".join(f"{sha256(shard)}\n" for shard in shards.values()).encode())

    files = fetch(ModelSpec(source="hf://org/big:q4_k_m", sha256=pin), LLAMA)
    assert files.path.name == "s-Q4_K_M-00001-of-00002.gguf"
    assert [path.read_bytes() for path in files.weights] == list(shards.values())
    assert (files.shape, files.sha256) == (shape_of(tmp_path / "whole.gguf"), pin)


def test_a_projector_and_a_draft_come_with_the_model(hub, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "mmproj.gguf", "clip")
    writer.add_tensor("v.patch_embd.weight", np.ones((8, 8), "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    hub.repos["org/m-GGUF"]["mmproj-m-f16.gguf"] = (tmp_path / "mmproj.gguf").read_bytes()
    draft = publish(hub, "org/draft", write_checkpoint(tmp_path / "draft")).source

    files = fetch(ModelSpec(source=SPEC.source, projector="hf://org/m-GGUF", draft=draft), LLAMA)
    assert (files.path.name, files.projector.name) == ("m-Q4_K_M.gguf", "mmproj-m-f16.gguf")
    assert files.shape.projector.weight_bytes == 256
    assert files.shape.draft == shape_of(files.draft)


def test_safetensors_are_planned_by_range_and_only_the_needed_files_come(hub, tmp_path):
    spec = publish(hub, "org/st", write_checkpoint(tmp_path / "st", vocab_size=8000))
    hub.repos["org/st"] |= {"pytorch_model.bin": b"x", "onnx/model.onnx": b"x"}
    planned = inspect(spec).shapes
    assert hub.sent_bytes < len(hub.repos["org/st"]["model.safetensors"]) / 4

    assert fetch(spec, LLAMA).shape.weight_bytes == planned[LLAMA].weight_bytes
    folder = fetch(spec, Engine.VLLM).path
    assert {p.name for p in folder.iterdir()} == {p.name for p in (tmp_path / "st").iterdir()}


def test_a_tokenizer_is_refused_before_the_weights_are_downloaded(hub, tmp_path):
    folder = write_checkpoint(tmp_path / "st", tokenizer={"normalizer": {"type": "NFKC"}})
    with pytest.raises(ModelError, match="normalizer NFKC"):
        fetch(publish(hub, "org/st", folder), LLAMA)
    assert cached(hub, "*.safetensors") == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf://org/absent", "no such repository"),
        ("hf://org/m-GGUF@v9", "no such revision"),
        ("hf://org/m-GGUF:Q4_K", "has no Q4_K file; name one of: m-Q4_K_M.gguf, m-Q8_0.gguf"),
        ("hf://org/m-GGUF/absent.gguf", "has no file absent.gguf"),
        ("hf://org/m-GGUF:Q8_0", "not a GGUF file"),
    ],
)
def test_a_wrong_source_is_explained(hub, source, message):
    with pytest.raises(ModelError, match=f"^{source}: .*{message}"):
        inspect(ModelSpec(source=source))


def test_a_gated_repository_asks_for_a_token(hub):
    hub.gated = True
    for _ in range(2):  # The first try leaves a trace in the cache.
        with pytest.raises(ModelError, match=r"gated.*HF_TOKEN"):
            inspect(SPEC)
    hub.gated = False
    assert inspect(SPEC).shapes


def test_a_header_is_read_again_after_a_rate_limit(hub):
    hub.rate_limited = 1
    assert inspect(SPEC).shapes
    assert hub.rate_limited == 0


def test_a_hub_that_is_down_is_named_and_not_remembered(hub):
    hub.down = True
    with pytest.raises(ModelError, match=f"{hub.url}.*503"):
        inspect(SPEC)
    hub.down = False
    assert inspect(SPEC).shapes


def test_a_hub_that_never_answers_is_given_up(hub, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
        with pytest.raises(ModelError, match="timed out"):
            inspect(SPEC)


def test_a_broken_download_resumes_where_it_stopped(hub, tiny):
    inspect(SPEC)
    hub.break_after = len(tiny) * 3 // 4
    with pytest.raises(ModelError, match=r"cannot download m-Q4_K_M\.gguf.*will resume"):
        fetch(SPEC, LLAMA)
    assert cached(hub) == []

    hub.down, hub.sent_bytes = False, 0
    assert fetch(SPEC, LLAMA).path.read_bytes() == tiny
    assert hub.sent_bytes < len(tiny) / 3


def test_a_corrupt_download_is_quarantined_and_the_next_one_serves(hub, tiny):
    hub.damage = flip_last_byte
    with pytest.raises(ModelError, match="quarantined"):
        fetch(SPEC, LLAMA)
    assert cached(hub) == []
    assert [p.read_bytes() for p in hub.cache.glob("*/quarantine/*")] == [flip_last_byte(tiny)]

    hub.damage = None
    assert fetch(SPEC, LLAMA).path.read_bytes() == tiny


def test_a_download_that_misses_its_pin_is_quarantined(hub, tiny):
    hub.declares_digests = False
    with pytest.raises(ModelError, match=f"is {sha256(tiny)}, not the pinned 0+;.*quarantined"):
        fetch(ModelSpec(source=SPEC.source, sha256="0" * 64), LLAMA)
    assert cached(hub) == list(hub.cache.glob("*/blobs/*")) == []
    assert len(list(hub.cache.glob("*/quarantine/*"))) == 1


def test_a_pin_that_the_hub_contradicts_costs_no_download(hub, tiny):
    with pytest.raises(ModelError, match=f"is {sha256(tiny)}, not the pinned"):
        fetch(ModelSpec(source=SPEC.source, sha256="0" * 64), LLAMA)
    assert hub.sent_bytes < len(tiny) / 2


def test_a_cached_file_that_changes_is_caught_by_its_pin(hub, tiny):
    spec = ModelSpec(source=SPEC.source, sha256=sha256(tiny))
    fetch(spec, LLAMA).path.write_bytes(flip_last_byte(tiny))
    with pytest.raises(ModelError, match="quarantined"):
        fetch(spec, LLAMA)
    assert fetch(spec, LLAMA).path.read_bytes() == tiny


def test_a_cached_file_that_was_cut_short_is_downloaded_again(hub, tiny):
    fetch(SPEC, LLAMA).path.write_bytes(tiny[:1000])
    assert fetch(SPEC, LLAMA).path.read_bytes() == tiny


def test_disk_room_is_checked_before_the_download(hub, tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    with pytest.raises(ModelError, match=r"needs 6\d MiB in .* has 1 MiB free.*HF_HOME"):
        fetch(SPEC, LLAMA)
    assert hub.sent_bytes < len(tiny) / 2


def test_a_disk_that_fills_during_a_download_loses_nothing(hub, tiny, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    inspect(SPEC)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(ModelError, match="the disk is full"):
            fetch(SPEC, LLAMA)
    hub.sent_bytes = 0
    assert fetch(SPEC, LLAMA).path.read_bytes() == tiny
    assert hub.sent_bytes == 0


def test_processes_that_pull_together_download_and_convert_once(hub, tmp_path, home):
    spec = publish(hub, "org/st", write_checkpoint(tmp_path / "st", vocab_size=8000))
    command = [sys.executable, "-m", "roost", "pull", "--json", spec.source]
    pulls = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(pull.communicate()[0]) for pull in pulls)
    assert first == second
    assert [first["models"][0]["path"]] == list(map(str, home.glob("converted/*/*.gguf")))
    assert hub.sent_bytes < 1.5 * len(hub.repos["org/st"]["model.safetensors"])


def test_a_model_moves_to_a_new_commit_only_when_asked(hub, tiny, capsys):
    old = inspect(SPEC).fingerprint
    fetch(SPEC, LLAMA)
    hub.repos["org/m-GGUF"]["m-Q4_K_M.gguf"] = flip_last_byte(tiny)
    assert fetch(SPEC, LLAMA).path.read_bytes() == tiny

    assert main(["pull", "--update", SPEC.source]) == 0
    assert sha256(flip_last_byte(tiny)) in capsys.readouterr().out
    assert inspect(SPEC).fingerprint != old
