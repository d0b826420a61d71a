"""Profiles called through a live Roost, and the example's corpus."""

import json

import openai
import pytest
import yaml

from roost.cli import main
from roost.cli.commands.corpus import read_corpus
from tests import ROOT
from tests.support.models import smol_gguf
from tests.support.running import Roost, eventually
from tests.support.traffic import CANARY, PROMPT, chat_body, files_with_canary, post

EXAMPLE = ROOT / "examples/cvs"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Tokyo"]}}}
CITY |= {"required": ["city"], "additionalProperties": False}
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def roost(tmp_path_factory):
    catalogue = yaml.safe_load((EXAMPLE / "models.yaml").read_text())
    smol = {"source": str(smol_gguf()), "device": "cpu", "context": 4096}
    catalogue["models"] = {"smol": smol, "cold": smol, "absent": {"source": "absent.gguf"}}
    city = {"model": "smol", "system": f"Answer in JSON, {CANARY}.", "json_schema": CITY}
    city |= {"max_tokens": 40, "max_input_chars": 50}
    # No engine's grammar enforces `not`, and every answer that it allows breaks this one.
    impossible = CITY | {"not": {"required": ["city"]}}
    catalogue["profiles"] |= {
        "city": city,
        "cramped": city | {"max_tokens": 3},
        "impossible": city | {"json_schema": impossible},
        "unused": city | {"model": "cold"},
        "orphan": city | {"model": "absent"},
    }
    folder = tmp_path_factory.mktemp("profiles")
    with Roost(folder, catalogue) as running:
        yield running
    assert files_with_canary(folder) == [running.config]


def ask(roost, profile, text=QUESTION, **options):
    return roost.openai.chat.completions.create(**chat_body(profile, text), **options)


def test_a_profile_is_called_like_a_model_streamed_or_not(roost):
    response = post(roost, chat_body("City", QUESTION))
    text = response.json["choices"][0]["message"]["content"]
    assert json.loads(text) == {"city": "Paris"}
    assert response.getheader("x-roost-placement").startswith("model=smol;")
    listed = {model.id: model for model in roost.openai.models.list()}["city"]
    assert response.getheader("x-roost-profile") == f"city@{listed.digest}"

    (chunk,) = ask(roost, "city", stream=True)
    assert (chunk.choices[0].delta.content, chunk.choices[0].finish_reason) == (text, "stop")


def test_a_pin_serves_only_its_own_digest(roost):
    digest = roost.client.model("city")["digest"]
    assert ask(roost, f"city@{digest[:12]}").choices[0].finish_reason == "stop"
    response = post(roost, chat_body(f"cramped@{digest}"))
    assert (response.status, response.json["error"]["code"]) == (412, "profile_changed")


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (chat_body("unused", PROMPT * 2), "input_too_long", "takes 50"),
        (chat_body("unused", " \n"), "invalid_request", "empty"),
        (chat_body("unused", [{"type": "image_url"}]), "invalid_request", "of text"),
        (chat_body("unused", temperature=1), "invalid_request", "`temperature`"),
        (chat_body("unused", grammar="root ::= 'a'"), "invalid_request", "`grammar`"),
        (chat_body("unused@1"), "invalid_request", "12 digits"),
        (
            {"model": "unused", "messages": [{"role": "system", "content": PROMPT}]},
            "invalid_request",
            "one user message",
        ),
    ],
)
def test_bad_input_is_refused_before_any_load(roost, body, code, cause):
    response = post(roost, body)
    assert (response.status, response.json["error"]["code"]) == (400, code)
    assert cause in response.json["error"]["message"]
    assert not roost.instances("cold")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("profile", "code", "reason"),
    [("cramped", "output_truncated", "length"), ("impossible", "output_invalid", "stop")],
)
def test_output_that_is_cut_off_or_invalid_is_never_a_success(roost, profile, code, reason, stream):
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        ask(roost, profile, PROMPT, stream=stream)
    assert (caught.value.code, caught.value.body["finish_reason"]) == (code, reason)


def test_no_other_model_answers_for_one_that_fails(roost):
    ask(roost, "city")
    with pytest.raises(openai.InternalServerError, match=r"absent\.gguf"):
        ask(roost, "orphan")


def test_the_start_says_which_schemas_outgrow_their_budgets(roost):
    eventually(lambda: "Profile orphan" in roost.log.read_text())
    (warning,) = [line for line in roost.log.read_text().splitlines() if "more output" in line]
    assert "Profile cramped" in warning


def test_the_example_extracts_fields_and_a_corpus_counts_each_outcome(roost, tmp_path, capsys):
    (tmp_path / "long.txt").write_text(PROMPT * 200)
    (tmp_path / "scan.pdf").write_bytes(b"%PDF-1.7\n")
    out = tmp_path / "fields.jsonl"
    paths = [EXAMPLE / "documents/1-engineer.txt", tmp_path]
    command = ["corpus", "cv", *map(str, paths), "--url", roost.url, "--out", str(out), "--json"]
    assert main(command) == 1
    report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ("valid", "refused", "invalid", "failed")] == [1, 2, 0, 0]
    assert report["codes"] == {"input_too_long": 1, "unreadable": 1}
    assert report["latency"]["p50"] > 0
    first = json.loads(out.read_text().splitlines()[0])
    assert first["output"]["name"] == "Marit Ovesund"

    assert main(command) == 2
    assert "name a new file" in capsys.readouterr().err
    assert main(["corpus", "smol", str(tmp_path), "--url", roost.url]) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_documents_read_the_same_however_they_were_saved(tmp_path, encoding):
    text = (EXAMPLE / "documents/3-chef.txt").read_text(encoding="utf-8")
    (tmp_path / "a.txt").write_text(text, encoding=encoding, newline="\r\n")
    lines = json.dumps({"id": 7, "text": text}, ensure_ascii=False) + "\n\n[]\n"
    (tmp_path / "b.JSONL").write_text(lines, encoding=encoding, newline="\r\n")
    (tmp_path / ".DS_Store").write_bytes(b"\0\0")
    plain, line, bad = read_corpus([tmp_path])
    assert plain.text == line.text == text
    assert (line.id, bad.id.endswith("b.JSONL:3"), bool(bad.problem)) == ("7", True, True)
