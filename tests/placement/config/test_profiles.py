"""Profiles in models.yaml: their digests, their mistakes and their budgets."""

import json

import pytest
import yaml

from placement.config.catalogue import Catalogue, load_catalogue
from placement.config.catalogue.profiles import Unbounded, longest_chars, validator_of
from placement.errors import InputError
from roost.cli.catalogue_file import profile_notices

TEXT = {"type": "string", "maxLength": 10}


def record(**fields):
    return {"type": "object", "properties": fields, "additionalProperties": False}


BASE = {
    "model": "m",
    "max_tokens": 64,
    "max_input_chars": 99,
    "json_schema": record(a=TEXT, b=TEXT),
}


@pytest.fixture
def load(tmp_path):
    def loaded(name="p", weights=None, **changes):
        models = {"m": {"source": "m.gguf", "aliases": ["other"], **(weights or {})}}
        content = {"models": models, "profiles": {name: BASE | changes}}
        (tmp_path / "models.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        return load_catalogue(tmp_path / "models.yaml")

    return loaded


def test_the_digest_changes_with_all_that_shapes_an_answer(load):
    changes = [
        {},
        {"system": "Be brief."},
        {"max_tokens": 65},
        {"max_input_chars": 100},
        {"sampling": {"temperature": 0.5}},
        {"json_schema": record(b=TEXT, a=TEXT)},
        {"weights": {"source": "n.gguf"}},
        {"weights": {"sha256": "a" * 64}},
        {"weights": {"quantize": "q8_0"}},
    ]
    assert len({load(**change).digests["p"] for change in changes}) == len(changes)


def test_the_digest_is_the_same_on_any_machine_and_in_any_release(load, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(BASE["json_schema"]), encoding="utf-16")
    pin = "c784ee79bba593dd115b116a75e72f86bf0c983cd224bd729e7546952e2ce244"
    for same in [
        load(digest=pin),
        load(model="OTHER", sampling={"temperature": 0}),
        load(json_schema="s.json"),
        load(weights={"source": "/elsewhere/m.gguf", "priority": 3}),
        Catalogue.model_validate(load().model_dump(mode="json")),
    ]:
        assert same.digests["p"] == pin


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"digest": "0" * 64}, r"profiles.p.digest: the profile has changed.* pin [0-9a-f]{64}"),
        ({"model": "mm"}, "profiles.p.model: no model has this name; did you mean 'm'"),
        ({"name": "Other"}, "profiles.Other: a model or another profile has this name"),
        ({"sampling": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"json_schema": "absent.json"}, "absent.json cannot be read"),
        ({"json_schema": "models.yaml"}, "models.yaml is not a JSON schema"),
        ({"json_schema": record(a={"type": "text"})}, "json_schema.properties.a.type: 'text'"),
        ({"json_schema": record(a={"maxlength": 3})}, "a.maxlength: .*did you mean 'maxLength'"),
        ({"json_schema": {"$ref": "http://localhost:9/s.json"}}, "a place in this schema"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "a place in this schema"),
        ({"json_schema": {"$schema": []}}, "not a JSON schema"),
    ],
)
def test_a_mistake_is_named(load, changes, message):
    with pytest.raises(InputError, match=message):
        load(**changes)


def test_the_longest_output_is_never_understated():
    schema = record(
        tags={"type": "array", "maxItems": 2, "items": {"$ref": "#/$defs/tag"}},
        day={"type": ["string", "null"], "format": "date"},
        size={"anyOf": [{"enum": ["small", "x"]}, {"type": "boolean"}]},
        age={"type": "integer", "minimum": 0, "maximum": 120},
    ) | {"$defs": {"tag": TEXT}}
    longest = json.dumps({"tags": ["x" * 10] * 2, "day": "2027-01-01", "size": "small", "age": 120})
    assert len(longest) <= longest_chars(schema) <= len(longest) + 4


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        (record(a={"type": "string"}), r"\$.a has no `maxLength`"),
        (record(a={"type": "array", "items": TEXT}), r"\$.a has no `maxItems`"),
        (record(a={"type": "array", "maxItems": 2}), r"\$.a\[\] may be anything"),
        ({"properties": {}}, "additionalProperties"),
        (record(child={"$ref": "#"}), "contains itself"),
    ],
)
def test_a_schema_without_a_bound_names_the_place(schema, place):
    with pytest.raises(Unbounded, match=place):
        longest_chars(schema)


def test_only_a_budget_that_is_too_small_gets_a_warning(load):
    assert "more output" not in "".join(profile_notices(load()))
    assert "(20) holds: 40 characters" in "".join(profile_notices(load(max_tokens=20)))


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        ("date-time", "2025-02-28T10:00:00Z", "2025-02-31T10:00:00Z"),
        ("time", "10:00:00Z", "25:00:00Z"),
        ("uri", "https://a.example/b", "a b"),
    ],
)
def test_output_in_a_format_is_checked(form, good, bad):
    validator = validator_of({"type": "string", "format": form})
    assert (validator.is_valid(good), validator.is_valid(bad)) == (True, False)
