"""How a requested name is matched to a model, and how sources on a command line are named."""

import pytest

from placement.config.catalogue import Catalogue, catalogue_of
from placement.errors import InputError

NAMES = ["X-GGUF", "Qwen3-8B", "org/m:Q4 <b>"]
CATALOGUE = Catalogue.model_validate(
    {"models": {name: {"source": "a.gguf", "aliases": [f"alias{len(name)}"]} for name in NAMES}}
)


@pytest.mark.parametrize(
    ("asked", "model"),
    [
        ("X-GGUF", "X-GGUF"),
        ("x", "X-GGUF"),
        ("qwen3-8b-gguf", "Qwen3-8B"),
        ("ALIAS8", "Qwen3-8B"),
        ("org/m:q4 <B>", "org/m:Q4 <b>"),
        ("X-GGUF:latest", "X-GGUF"),
        ("alias8:latest", "Qwen3-8B"),
        ("Qwen3-8B:8b", None),
        ("X-Distill-GGUF", None),
        ("X-GGUF-GGUF", None),
        ("Qwen3_8B", None),
        ("Qwen3-8B ", None),
        ("Qwen3", None),
        ("", None),
    ],
)
def test_names_match_exactly_but_for_case_and_a_trailing_gguf_or_latest(asked, model):
    assert CATALOGUE.resolve(asked) == model


def test_near_names_are_found_among_many():
    models = {f"model-{number}": {"source": "a.gguf"} for number in range(500)}
    catalogue = Catalogue.model_validate(
        {"models": models | {"Qwen3-8B-Instruct": models["model-0"]}}
    )
    assert catalogue.near("qwen3_8b-instrct") == catalogue.near("qwen") == ["Qwen3-8B-Instruct"]
    assert catalogue.near("z" * 100_000) == []


def test_sources_on_a_command_line_take_their_shortest_distinct_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    catalogue = catalogue_of(
        ["hf://org/A-GGUF", "big-00001-of-00002.gguf", "x/m.gguf", "y/m.gguf", "x/m.gguf"]
    )
    assert list(catalogue.models) == ["A-GGUF", "big", "x/m.gguf", "y/m.gguf"]
    assert catalogue.resolve("org/a") == catalogue.resolve("hf://org/A-GGUF") == "A-GGUF"
    assert catalogue.resolve("m") is None
    assert catalogue.models["x/m.gguf"].source == str(tmp_path / "x/m.gguf")


def test_a_web_address_is_turned_into_the_source_to_write():
    with pytest.raises(InputError, match="write hf://org/repo-GGUF,"):
        catalogue_of(["https://huggingface.co/org/repo-GGUF/tree/main"])
