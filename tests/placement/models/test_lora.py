"""The `lora` key: its forms, which entries share, and adapters that cannot be applied."""

import json
from dataclasses import replace

import pytest

import roost
from fit.launch import Engine
from placement.config.catalogue import Catalogue, ModelSpec, load_catalogue
from placement.config.yaml_file import load_record
from placement.errors import InputError, ModelError
from placement.models.store.fetching import fetch
from placement.models.store.inspection import inspect
from roost.doctor.models import check_models
from roost.planning import this_machine
from serve_apps.engines.request_checks import VARIANT
from serve_apps.gateway.profiles import ProfileUse
from tests.support.checkpoints import write_checkpoint
from tests.support.loras import write_lora, write_peft_lora
from tests.support.standins import SHAPES

LLAMA, VLLM = Engine.LLAMA_CPP, Engine.VLLM


@pytest.fixture
def base(tmp_path, tiny):
    (tmp_path / "base.gguf").write_bytes(tiny)
    return tmp_path / "base.gguf"


def catalogue_with(profiles=None, **models):
    entries = {name: {"source": "/base.gguf", **keys} for name, keys in models.items()}
    return load_record({"models": entries, "profiles": profiles or {}}, Catalogue)


def test_entries_share_only_if_nothing_but_their_adapters_and_aliases_differ():
    catalogue = catalogue_with(
        a={"lora": "/a.gguf", "aliases": ["first"]},
        base={},
        twin={},
        longer={"lora": "/a.gguf", "context": 9000},
    )
    assert {name: list(spec.variants) for name, spec in catalogue.models.items()} == {
        "base": ["a"],
        "twin": [],
        "longer": [],
    }
    assert (catalogue.resolve("First"), catalogue.resolve_listed("First")) == ("base", "a")
    assert catalogue.listed["a"] == ModelSpec(source="/base.gguf", lora="/a.gguf", aliases="first")
    assert Catalogue.model_validate_json(catalogue.model_dump_json()).models == catalogue.models


def test_many_adapters_are_shared_out_among_several_instances():
    catalogue = catalogue_with(**{f"m{n}": {"lora": f"/{n}.gguf"} for n in range(40)})
    assert [1 + len(spec.variants) for spec in catalogue.models.values()] == [16, 16, 8]


def test_a_profile_asks_the_shared_instance_for_its_own_entry():
    profile = {"model": "m", "max_tokens": 9, "max_input_chars": 9}
    use = ProfileUse(catalogue_with({"p": profile}, base={}, m={"lora": "/a.gguf"}), "p")
    call = use.call("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})
    assert (call.model, json.loads(call.body)[VARIANT]) == ("base", "m")


def test_a_profile_s_digest_follows_its_own_adapter():
    def digest(**models):
        profile = {"model": "m", "max_tokens": 9, "max_input_chars": 9}
        return catalogue_with({"p": profile}, **models).digests["p"]

    assert digest(m={}) == digest(m={}, other={"lora": "/a.gguf"})
    assert digest(m={"lora": "/a.gguf"}) == digest(base={}, m={"lora": "/a.gguf"})
    assert len({digest(m=keys) for keys in ({}, {"lora": "/a.gguf"}, {"lora": "/b.gguf"})}) == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora": ["/a.gguf", "/a.gguf"]}, "lora: an adapter is listed twice"),
        ({"lora": "/a.gguf", "engine": "llama-cpp-python"}, "lora: .*applies no adapters"),
        ({"lora": "/a.gguf", "args": {"lora": "/b.gguf"}}, "lora: `args` has an option"),
        ({"gpus": "0,1"}, r"gpus: write several as a list"),
        ({"gpus": ["cuda:0"]}, "gpus: write indices or UUIDs"),
        ({"gpus": [0, "0"]}, "gpus: a GPU is listed twice"),
        ({"gpus": [0], "device": "cpu"}, "gpus: `device: cpu` uses no GPU"),
        ({"gpus": [0], "gpu_layers": 0}, "gpu_layers: each of `gpus` needs a layer"),
        ({"gpu_layers": -1}, "gpu_layers: "),
    ],
)
def test_conflicting_settings_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        catalogue_with(m=keys)


def test_a_file_s_paths_are_relative_to_it_and_its_fixed_settings_reach_the_planner(tmp_path):
    (tmp_path / "models.yaml").write_text(
        "models:\n  m: {source: b.gguf, lora: [a.gguf, {source: ../c.gguf, scale: 0.5}]}\n"
        "  n: {source: b.gguf, gpus: [1, GPU-ab12], gpu_layers: 30, cpu_moe: 4}\n"
        "  o: {source: b.gguf, gpu_layers: 0}\n  p: {source: b.gguf, gpus: 0}\n"
    )
    m, n, o, p = load_catalogue(tmp_path / "models.yaml").models.values()
    assert [(lora.source, lora.scale) for lora in m.lora] == [
        (f"{tmp_path}/a.gguf", 1),
        (f"{tmp_path}/../c.gguf", 0.5),
    ]
    assert (n.rules.gpus, n.rules.gpu_layers, n.rules.cpu_moe) == ((1, "GPU-ab12"), 30, 4)
    assert (n.rules.device, o.rules.device, p.rules.gpus) == ("gpu", "cpu", (0,))


def test_an_adapter_is_counted_on_the_devices_of_its_layers(base, tmp_path):
    lora = write_lora(tmp_path / "a.gguf", 1, rank=64)
    plain, tuned = (roost.estimate(base, gpu_layers=2, lora=path).json for path in (None, lora))
    more = [tuned[place]["weights"] - plain[place]["weights"] for place in ("gpu", "host")]
    assert sum(more) == pytest.approx(lora.stat().st_size, rel=0.01)
    assert more[1] == 3 * more[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arch": "qwen2"}, "another base model, a qwen2"),
        ({"width": 512}, "another base model, of width 512"),
        ({"layers": 9}, "another base model, with more layers"),
        (None, "is not a LoRA adapter"),
    ],
)
def test_doctor_names_the_entry_whose_adapter_is_not_for_its_base(base, tmp_path, change, message):
    lora = write_lora(tmp_path / "a.gguf", 1, replace(SHAPES["tiny"], **change)) if change else base
    keys = {"source": str(base), "device": "cpu", "context": 512}
    catalogue = catalogue_with(base=keys, tuned=keys | {"lora": str(lora)})
    fine, wrong = check_models(catalogue, tmp_path / "m.yaml", this_machine(catalogue).nodes[0])
    assert "lora" not in fine.message
    assert "models.tuned.lora: " in wrong.message
    assert message in wrong.message


def test_each_engine_takes_its_own_format_and_says_how_to_use_the_other(tmp_path):
    folder = write_checkpoint(tmp_path / "st")
    config = json.loads((folder / "config.json").read_text())
    peft = write_peft_lora(tmp_path / "peft", 1, config, rank=12)
    found = inspect(ModelSpec(source=folder, lora=peft))
    assert (found.shapes[VLLM].loras.count, found.shapes[VLLM].loras.rank) == (1, 12)
    assert "convert_lora_to_gguf.py" in found.unusable[LLAMA]
    assert roost.estimate(folder, lora=peft).gpu_bytes > roost.estimate(folder).gpu_bytes

    scaled = ModelSpec(source=folder, lora={"source": peft, "scale": 2})
    assert "with no `scale`" in inspect(scaled).unusable[VLLM]
    dora = write_peft_lora(tmp_path / "dora", 1, config, use_dora=True)
    assert "sets use_dora" in inspect(ModelSpec(source=folder, lora=dora)).unusable[VLLM]
    with pytest.raises(ModelError, match="is a LoRA adapter; name its base model"):
        inspect(ModelSpec(source=peft))


def test_an_adapter_on_the_hub_is_downloaded_with_its_model(hub, base, tmp_path):
    content = write_lora(tmp_path / "a.gguf", 1).read_bytes()
    hub.repos["org/tuned"] = {"tuned-f16.gguf": content}
    spec = ModelSpec(source=base, lora="hf://org/tuned")
    assert LLAMA not in inspect(spec).on_disk
    assert fetch(spec, LLAMA).loras["hf://org/tuned"].read_bytes() == content
