"""Entries with LoRA adapters on one base, in a live Roost with a real llama.cpp."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.serve_apps.runner.test_returning import HISTORY, reused, stop
from tests.support.loras import write_lora
from tests.support.running import eventually

WORDS = {"sql": range(1000, 1016), "poet": range(1100, 1116)}
VOICES = {"base": "base", "sql": "sql", "poet": "poet", "most-sql": "sql", "most-poet": "poet"}


@pytest.fixture
def entries(tiny, tmp_path):
    sql = str(write_lora(tmp_path / 'sql, "v1":a.gguf', 1, words=WORDS["sql"]))
    poet = str(write_lora(tmp_path / "poet.gguf", 2, words=WORDS["poet"]))
    return {
        "sql": tiny | {"lora": sql, "aliases": ["queries"]},
        "base": tiny,
        "poet": tiny | {"lora": poet},
        "most-sql": tiny | {"lora": [sql, {"source": poet, "scale": 0.01}]},
        "most-poet": tiny | {"lora": [{"source": sql, "scale": 0.01}, poet]},
    }


def voice(text):
    """The adapter whose words make up the text."""
    said = set(text.split())
    voices = (name for name, words in WORDS.items() if said <= {f"w{n}" for n in words})
    return next(voices, "base") if said else "base"


def said(roost, model):
    return voice(roost.chat(model, max_tokens=4).choices[0].message.content)


def message(roost, model):
    """Anthropic's route, on which llama.cpp takes no adapter with the request."""
    body = {"model": model, "max_tokens": 4, "temperature": 0}
    body["messages"] = [{"role": "user", "content": "Say hello."}]
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{roost.url}/v1/messages", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return voice("".join(block["text"] for block in json.load(reply)["content"]))


def test_one_instance_answers_each_entry_with_its_own_adapters(serve, entries):
    roost = serve(**entries)
    asks = [(ask, name) for _ in range(3) for name in VOICES for ask in (said, message)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda each: each[0](roost, each[1]), asks))
    assert together == [VOICES[name] for _, name in asks]
    assert (said(roost, "Queries"), roost.chat("queries").model) == ("sql", "sql")
    eventually(lambda: [instance["model"] for instance in roost.instances()] == ["base"])
    assert {model.id for model in roost.openai.models.list()} == set(VOICES)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("first", "other"), [("sql", "base"), ("base", "poet")])
def test_a_conversation_is_reused_only_under_its_own_adapter(serve, entries, first, other, restart):
    one_slot = {"slots": 1, "prompt_cache": "64MiB"}
    roost = serve(**{name: entry | one_slot for name, entry in entries.items()})

    def after_the_first(name):
        reused(roost, first)
        if restart:
            stop(roost, "base")
        return reused(roost, name)

    assert after_the_first(first) == len(HISTORY) - 1
    assert after_the_first(other) == 0


def test_a_conversation_does_not_outlive_its_adapter_s_file(serve, entries, tmp_path):
    roost = serve(poet=entries["poet"])
    reused(roost, "poet")
    stop(roost, "poet")
    write_lora(tmp_path / "next.gguf", 3).replace(tmp_path / "poet.gguf")
    assert reused(roost, "poet") == 0


def test_a_missing_adapter_fails_its_own_entry_until_it_arrives(serve, tiny, tmp_path):
    roost = serve(base=tiny, late=tiny | {"lora": str(tmp_path / "late.gguf")})
    assert said(roost, "base") == "base"
    with pytest.raises(openai.BadRequestError, match=r"late\.gguf: no such file"):
        said(roost, "late")
    states = {model.id: model.state for model in roost.openai.models.list()}
    assert states["late"] == "unavailable" != states["base"]
    write_lora(tmp_path / "new.gguf", 1, words=WORDS["sql"]).replace(tmp_path / "late.gguf")
    assert said(roost, "late") == "sql"


def test_apply_refuses_an_entry_whose_adapter_is_missing(serve, tiny, tmp_path):
    roost = serve(base=tiny)
    roost.write({"models": {"base": tiny, "late": tiny | {"lora": str(tmp_path / "late.gguf")}}})
    refused = roost.command("apply", roost.config)
    assert refused.returncode != 0
    assert "late: lora: " in refused.stderr


def test_an_entry_that_is_added_is_never_answered_by_the_base(serve, entries):
    roost = serve(base=entries["base"])
    said(roost, "base")
    serve(**entries)
    assert said(roost, "sql") == "sql"
