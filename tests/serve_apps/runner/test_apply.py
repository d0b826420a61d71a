"""Changing the catalogue of a live Roost, and reading its logs."""

import json
import os
from pathlib import Path

import pytest
import yaml

from roost.cli import main
from roost.client import Refused
from tests.support.running import eventually, free_port
from tests.support.traffic import PROMPT, post, ready


@pytest.fixture
def roost_command(live, monkeypatch, capsys):
    """Runs a command in this process. Gives its status, and all that it printed."""
    monkeypatch.setenv("ROOST_HOME", str(live.home))
    monkeypatch.setenv("ROOST_URL", live.url)

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    return run


def write(folder, models, **sections):
    (folder / "models.yaml").write_text(yaml.safe_dump({"models": models, **sections}))
    return folder / "models.yaml"


def listed(roost):
    return [model["name"] for model in roost.client.status()["models"]]


def test_a_file_from_another_machine_means_what_it_did_where_roost_started(
    serve, tiny, roost_command, tmp_path, monkeypatch
):
    roost = serve()
    (roost.folder / "beside.gguf").symlink_to(tiny["source"])
    from_home = "~/" + os.path.relpath(tiny["source"], Path.home())
    models = {"beside": tiny | {"source": "beside.gguf"}, "home": tiny | {"source": from_home}}
    serve(**models)
    pid = ready(roost, "beside")["pid"]
    # On a laptop, the home folder is another, and Roost's machine does not have the file.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("roost.cli.catalogue_file.file_digest", lambda _: "0" * 64)
    assert roost_command("apply", write(tmp_path, models)) == (0, "Applied; no model changed.\n")
    assert ready(roost, "beside")["pid"] == pid


def test_a_file_on_the_same_machine_keeps_its_own_folder(serve, tiny, roost_command, tmp_path):
    roost = serve()
    (tmp_path / "near.gguf").symlink_to(tiny["source"])
    file = write(tmp_path, {"near": tiny | {"source": "near.gguf"}})
    assert roost_command("apply", file) == (0, "added: near\n")
    assert ready(roost, "near")


@pytest.mark.parametrize(
    ("change", "policy", "said"),
    [
        ({"source": "typo.gguf"}, {}, "no such file"),
        ({"args": {"ngl": 99}}, {}, "args.ngl is refused"),
        ({"prompt_cache": "64GiB"}, {}, "can never fit"),
        ({}, {"ram_headroom": "4096GiB"}, "can never fit"),
    ],
)
def test_a_change_that_would_break_a_model_changes_nothing(
    serve, tiny, roost_command, tmp_path, change, policy, said
):
    roost = serve(a=tiny, b=tiny)
    pid = ready(roost, "a")["pid"]
    file = write(tmp_path, {"a": tiny | change}, policy=policy)
    for options in (["--dry-run"], []):
        status, output = roost_command("apply", file, *options)
        assert status == 2
        assert said in output and "Nothing was changed" in output
    assert listed(roost) == ["a", "b"]
    assert ready(roost, "a")["pid"] == pid


def test_a_model_that_is_broken_already_blocks_no_change(serve, tiny, roost_command, tmp_path):
    broken = {"source": str(tmp_path / "gone.gguf")}
    serve()
    assert roost_command("apply", "--force", write(tmp_path, {"broken": broken}))[0] == 0
    assert roost_command("apply", write(tmp_path, {"broken": broken, "a": tiny}))[0] == 0


def test_a_dry_run_tells_and_undo_goes_back(serve, tiny, roost_command, tmp_path):
    roost = serve(a=tiny, b=tiny)
    ready(roost, "a")
    file = write(tmp_path, {"a": tiny | {"context": 512}, "c": tiny})
    told = json.loads(roost_command("apply", file, "--dry-run", "--json")[1])
    assert told == {"added": ["c"], "removed": ["b"], "changed": ["a"], "stopped": ["a"]}
    assert listed(roost) == ["a", "b"]
    for _ in range(2):
        assert roost_command("apply", file)[0] == 0
    assert "would be added: b" in roost_command("apply", "--undo", "--dry-run")[1]
    assert listed(roost) == ["a", "c"]
    assert roost_command("apply", "--undo") == (0, "added: b\nremoved: c\nchanged: a\n")
    eventually(lambda: {model.id for model in roost.openai.models.list()} == {"a", "b"})
    eventually(lambda: ready(roost, "a")["context"] == tiny["context"])


def test_logs_are_of_the_one_model_and_outlast_it_and_roost(
    serve, tiny, roost_command, monkeypatch
):
    roost = serve(**{"log/a": tiny | {"aliases": ["other"]}, "log_a": tiny})
    instance = ready(roost, "log/a")["id"]
    roost.client.unload("log/a")
    (log,) = json.loads(roost_command("logs", "other", "--json")[1])["logs"]
    assert log["instance"] == instance
    assert "tiny.gguf" in log["text"] and PROMPT not in log["text"]
    assert len(roost_command("logs", "log/a", "-n", 1)[1].splitlines()) == 2
    assert roost_command("logs", "log_a") == (0, "No engine has been started for log_a.\n")
    assert roost_command("logs", "missing")[0] == 2
    with pytest.raises(Refused, match="from 1 to 10,000"):
        roost.client.logs("log/a", 10_001)
    monkeypatch.setenv("ROOST_URL", f"http://127.0.0.1:{free_port()}")
    assert "tiny.gguf" in roost_command("logs", "log/a")[1]


def test_add_and_rm_reach_the_roost_that_serves_the_file(serve, tiny, roost_command, tmp_path):
    roost = serve()
    config = ("--config", roost.config)
    assert roost_command("add", "other", tiny["source"], "--config", tmp_path / "x.yaml")[0] == 0
    assert roost_command("add", "new", tiny["source"], "--set", "device=cpu", *config)[0] == 0
    eventually(lambda: [model.id for model in roost.openai.models.list()] == ["new"])
    ready(roost, "new")
    (model,) = json.loads(roost_command("list", "--json", "--url", roost.url)[1])["models"]
    assert (model["state"], model["bytes"]) == ("ready", Path(tiny["source"]).stat().st_size)
    assert roost_command("rm", "new", *config)[0] == 0
    assert listed(roost) == []


def test_a_models_system_prompt_and_stop_yield_to_a_requests_own(serve, endless):
    system, asked = "You are a helpful assistant who likes the sea.", "Count from 1 to 9."
    roost = serve(m=endless | {"system": system, "stop": " "})
    user, short = {"role": "user", "content": asked}, "Hi."
    chat = {"messages": [user]}, {"messages": [{"role": "system", "content": short}, user]}
    cases = {
        "/v1/chat/completions": chat,
        "/v1/messages": ({"messages": [user]}, {"messages": [user], "system": short}),
        "/v1/responses": ({"input": asked}, {"input": asked, "instructions": short}),
    }

    def prompt_tokens(path, body):
        limit = "max_output_tokens" if "input" in body else "max_tokens"
        usage = post(roost, {"model": "m", limit: 1, **body}, path).json["usage"]
        cached = usage.get("cache_read_input_tokens", 0)
        return usage.get("prompt_tokens") or usage["input_tokens"] + cached

    spelled_out = {"messages": [{"role": "system", "content": system}, user]}
    expected = [prompt_tokens("/v1/chat/completions", body) for body in (spelled_out, chat[1])]
    assert expected[0] > expected[1]
    for path, bodies in cases.items():
        assert [prompt_tokens(path, body) for body in bodies] == expected, path
    assert " " not in roost.chat("m", asked).choices[0].message.content
    assert " " in roost.chat("m", asked, stop="never").choices[0].message.content
