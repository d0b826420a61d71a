"""What /v1/models says of each model."""

import asyncio

from placement.config.catalogue import Catalogue
from serve_apps.gateway import models
from tests.support.running import eventually


def test_each_model_has_its_context_task_abilities_and_state(roost):
    def listed():
        found = {each.id: each for each in roost.openai.models.list()}
        return found if all(each.task or each.problem for each in found.values()) else None

    roost.chat("chat")
    eventually(lambda: roost.openai.models.retrieve("chat:latest").state == "ready")
    found = eventually(listed)
    facts = {name: (m.task, m.context_length, m.abilities) for name, m in found.items()}
    assert facts["chat"] == ("generate", 2048, ["tools", "thinking"])
    assert facts["seeing"] == ("generate", 1024, ["vision"])
    assert facts["embed"] == ("embed", 512, [])
    assert facts["rank"] == ("rerank", 512, [])
    assert (found["never"].state, found["never"].problem) == ("unloaded", None)
    assert found["lost"].state == "unavailable"
    assert "no such file" in found["lost"].problem


async def test_the_list_still_comes_when_the_controller_hangs(monkeypatch):
    monkeypatch.setattr(models, "ANSWER_S", 0.01)
    catalogue = Catalogue.model_validate({"models": {"m": {"source": "/m.gguf"}}})
    listed = await models.Models(lambda: catalogue, lambda *_: asyncio.Future()).listed()
    assert {name: model.state for name, model in listed.items()} == {"m": "unknown"}
