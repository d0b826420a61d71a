"""PEFT adapters on vLLM: the command line, and with ROOST_TEST_VLLM the real engine."""

import json
from dataclasses import replace

import pytest

from fit.launch import Engine
from placement.config.catalogue import Catalogue
from placement.models.store.fetching import fetch
from serve_apps.engines.request_checks import VARIANT
from serve_apps.engines.vllm.command import lora_arguments
from tests.serve_apps.engines.vllm.test_server import real_case
from tests.support.engines import CHAT, chat, load, order_for, post, running_host, text_of
from tests.support.loras import write_peft_lora
from tests.support.models import safetensors_folder


@pytest.fixture
def spec(tmp_path):
    folder = safetensors_folder()
    config = json.loads((folder / "config.json").read_text())
    loras = {"a": write_peft_lora(tmp_path / "a", 1, config, rank=12), "lost": tmp_path / "lost"}
    models = {name: {"source": folder, "lora": lora} for name, lora in loras.items()}
    return Catalogue.model_validate({"models": {"chat": {"source": folder}, **models}}).models[
        "chat"
    ]


def test_each_sound_adapter_is_loaded_under_its_entry_s_name(spec, tiny, tmp_path):
    order = replace(order_for(tiny), spec=spec, files=fetch(spec, Engine.VLLM))
    *options, module = lora_arguments(order)
    assert json.loads(module) == {"name": "a", "path": str(tmp_path / "a")}
    assert {"--enable-lora", "--max-loras=1", "--max-lora-rank=16"} < set(options)


@pytest.mark.optin
@pytest.mark.timeout(900)
async def test_real_vllm_applies_an_adapter_only_to_its_entry(spec, tmp_path):
    case = real_case(safetensors_folder())
    spec = spec.model_copy(update={"args": case.order.spec.args})
    order = replace(case.order, spec=spec, files=fetch(spec, Engine.VLLM))
    question = chat("What is the capital of France?")
    async with running_host(tmp_path / "logs", case.settings) as host:
        engine = await load(host, order)
        for _ in range(2):
            tuned = await post(engine, CHAT, question | {VARIANT: "a"})
            assert (tuned["model"], "Paris" in text_of(tuned)) == ("a", False)
            assert "Paris" in text_of(await post(engine, CHAT, question | {"model": "a"}))
