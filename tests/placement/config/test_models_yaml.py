"""`models.yaml` as people write and save it."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fit.launch import Engine
from placement.config.catalogue import Catalogue, EngineSettings, ModelSpec, Policy, load_catalogue
from placement.errors import InputError
from tests import ROOT

CLEAN = f"""\
models:
  café:
    source: hf://org/repo:Q4_K_M
    engine: llama.cpp
    context: {{min: 8192, max: 32768}}
    device: cpu
    flash_attn: false
    idle_timeout: 30m
    sha256: {"ab" * 32}
    aliases: [gpt-4o-mini]
  local:
    source: weights/a.gguf
    context: 4096
engines:
  vllm: {{binary: bin/vllm}}
policy:
  gpu_headroom: 512MiB
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "models.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_catalogue(path)

    return load


def test_values_come_out_in_bytes_seconds_and_absolute_paths(load, tmp_path):
    catalogue = load(CLEAN)
    chat, local = catalogue.models.values()
    assert (chat.engine, chat.idle_timeout) == (Engine.LLAMA_CPP, 1800)
    assert (local.rules.context_min, local.rules.context_max) == (4096, 4096)
    assert local.source == str(tmp_path / "weights/a.gguf")
    assert catalogue.engines[Engine.VLLM].binary == tmp_path / "bin/vllm"
    assert catalogue.policy.gpu_headroom == 512 * 2**20
    assert Catalogue.model_validate(catalogue.model_dump(mode="json")) == catalogue


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("cpu", "CPU").replace("llama.cpp", "Llama.cpp").replace("MiB", " mib"),
        CLEAN.replace("false", "off").replace("4096", '"4096"').replace("30m", "0.5 h"),
        CLEAN.replace("ab" * 32, "sha256:" + "AB" * 32).replace("[gpt-4o-mini]", "gpt-4o-mini"),
        CLEAN.replace("    context: 4096\n", "    context: 4096\n    aliases:\n    env:\n"),
    ],
    ids=range(9),
)
def test_other_ways_of_saving_give_the_same_catalogue(load, saved):
    assert load(saved) == load(CLEAN)


def test_text_that_looks_like_a_number_stays_as_written(load):
    text = (
        f"models:\n  3.10: {{source: a, aliases: [no, 007], sha256: {'1' * 64}, env: {{A: 1.0}}}}"
    )
    spec = load(text).models["3.10"]
    assert (spec.aliases, spec.sha256, spec.env) == (("no", "007"), "1" * 64, {"A": "1.0"})


def test_models_can_share_settings(load):
    text = "models:\n  a: &a {source: a, slots: 2, device: cpu}\n  b: {slots: 3, <<: *a}\n"
    b = load(text).models["b"]
    assert (b.slots, b.device) == (3, "cpu")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("contxt: 1", "contxt: unknown key; did you mean 'context'?"),
        ("Pinned: true", "Pinned: unknown key; did you mean 'pinned'?"),
        ("context: {mx: 1}", "context.mx: unknown key; did you mean 'max'?"),
        ("zzz: 1", "zzz: unknown key; use one of: source, engine"),
        ("engine: llamacpp", "engine: 'llamacpp' is not known; did you mean 'llama.cpp'?"),
        ("context: {min: 9, max: 8}", "context: min (9) is above max (8)"),
        ("context: 32k", "context: write the number in full, such as 32768"),
        ("slots: 0", "slots: should be greater than or equal to 1"),
        ("slots: true", "slots: expected a number"),
        ("slots:", "slots: has no value"),
        ("idle_timeout: soon", "idle_timeout: 'soon' is not a duration"),
        ("sha256: abc", "sha256: a digest is 64 hexadecimal digits"),
        ("aliases: a; b", "aliases: write several as a list"),
        ("draft: hf://repo", "draft: 'hf://repo' is not a source; write hf://org/repo"),
        (
            "draft: https://huggingface.co/a/b",
            "draft: 'https://huggingface.co/a/b' is not a source",
        ),
        ("draft: hf://a/b/../c.gguf", "draft: 'hf://a/b/../c.gguf' is not a source"),
        ("env: {A=B: c}", "env.A=B: a variable's name"),
    ],
)
def test_a_bad_value_names_the_file_the_line_the_key_and_the_fix(load, tmp_path, line, message):
    with pytest.raises(InputError) as caught:
        load(f"models:\n  a:\n    source: a.gguf\n    {line}\n")
    assert str(caught.value).startswith(f"{tmp_path}/models.yaml:4: models.a.{message}")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no keys; start with `models:`"),
        ("models:\n  a:\n", ":2: models.a: the key 'source' is missing"),
        ("models:\n  - source: a\n", ":1: models: expected `key: value` lines"),
        (
            "models:\n  a: {source: a}\n  a: {source: b}\n",
            ":3: the key 'a' is repeated from line 2",
        ),
        ("models:\n  a: {source: a}\n  A-GGUF: {source: b}\n", ":3: .* already means .*'a'"),
        ("models:\n  a: {source: a, aliases: [b]}\n  b: {source: b}\n", ":2: models.a.aliases"),
        ("models:\n  a: {source: a, pinned: true, idle_timeout: 1m}\n", "never unloaded"),
        ("models:\n\ta: {source: a}\n", ":2: .*spaces, not tabs"),
        ("```yaml\nmodels: {}\n```\n", ":1: .*remove the ``` lines"),
        ("models:\n  a:\n    source:\xa0a\n    slots: 1\n", "no-break space"),
        ("models:\n  a: {source: a\n", "not valid YAML.*from line 2"),
        ("models: {}\n# café\n".encode("cp1252"), ":2: .*save the file as UTF-8"),
        ("models: {}\n---\nmodels: {}\n", ":3: a second document"),
        ("models: !!python/object:os.system x\n", "tag .* is not supported"),
        ("models: &a {b: *a}\n", r"\*a needs a finished &a"),
        ("models: {}\nengines: {vlm: {}}\n", ":2: engines.vlm: .*did you mean 'vllm'"),
        (f"models: {{}}\nengines:\n  vllm: {{sha256: {'a' * 64}}}\n", ":3: .*add `binary`"),
        ("models: " + "[" * 100_000, "deeper than the limit of 64"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "deeper"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "limit of 500,000 values, aliases expanded",
        ),
        ("#" * 9 * 2**20, "larger than the limit of 8 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_names_the_cause(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.yaml: cannot be read: No such file"):
        load_catalogue(tmp_path / "absent.yaml")


PIECES = [*"{}[],:-\n\t'\"~?|%", "&a ", "*a", "<<: ", "!x ", "null", "1e99", "-1", "\0", " ", "x"]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 12), st.sampled_from(PIECES))))
def test_a_damaged_file_loads_or_raises_an_input_error(tmp_path_factory, edits):
    text = CLEAN
    for at, removed, piece in edits[:3]:
        text = text[:at] + piece + text[at + removed :]
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(text)
    try:
        catalogue = load_catalogue(path)
    except InputError as error:
        assert str(error).startswith(str(path))
    else:
        assert Catalogue.model_validate(catalogue.model_dump(mode="json")) == catalogue


def test_the_shipped_file_and_its_commented_examples_load(load):
    text = (ROOT / "models.yaml").read_text()
    assert {name: spec.device for name, spec in load(text).models.items()} == {"smol": "any"}
    examples = re.sub(r"(?m)^  # (?=\w+:|  )", "  ", text)
    assert len(load(examples).models) == 6


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs/reference/configuration.md").read_text()
    keys = [key for section in (ModelSpec, EngineSettings, Policy) for key in section.model_fields]
    assert [key for key in keys if f"`{key}`" not in manual] == []
