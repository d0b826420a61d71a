"""`roost add`, `rm`, `list` and `--version`, with no Roost running."""

import json
import tomllib
from pathlib import Path

import pytest

from placement.config.catalogue import catalogue_of, load_catalogue
from placement.models.store.fetching import fetch
from tests import ROOT
from tests.placement.models.conftest import hub  # noqa: F401
from tests.support.checkpoints import write_checkpoint

FILE = Path("models.yaml")
WRITTEN = """\
# Café's models 🐔
models:   # all of them
    # about a
    a:
        source: a.gguf   # trailing
        # inner
        draft: |  # opening
            # not a comment

    b: {source: "b#1.gguf"}  # last

    # c: {source: c.gguf}

policy: {queue_timeout: 5m}
"""
ADDED = "    new:\n      source: ./new.gguf\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_add_and_rm_leave_every_other_byte(roost, encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    Path("real.yaml").write_bytes(saved(WRITTEN))
    Path("real.yaml").chmod(0o640)
    FILE.symlink_to("real.yaml")
    roost("add", "new.gguf", "--force")
    assert FILE.read_bytes() == saved(WRITTEN.replace("# last\n", f"# last\n{ADDED}"))
    roost("rm", "NEW")
    assert FILE.read_bytes() == saved(WRITTEN)
    assert FILE.is_symlink() and FILE.stat().st_mode & 0o777 == 0o640


def test_rm_keeps_the_comments_of_what_it_removes(roost):
    FILE.write_text(WRITTEN)
    roost("rm", "a", "b")
    assert FILE.read_text() == (
        "# Café's models 🐔\nmodels:   # all of them\n    # about a\n    # trailing\n    # inner\n"
        "    # opening\n\n    # last\n\n    # c: {source: c.gguf}\n\npolicy: {queue_timeout: 5m}\n"
    )
    roost("add", "new.gguf", "--force")
    assert list(load_catalogue(FILE).models) == ["new"]


@pytest.mark.parametrize(
    "text",
    [
        "models:",
        "models: {}  # none\n",
        "models: ~\npolicy: {}\n",
        "models: {a: {source: a.gguf}}",
        "models: {\n  a: {source: a.gguf},  # none\n}\n",
        '{"models": {}}',
        '{\n "models": {\n  "a": {"source": "a.gguf"}\n }\n}',
        "---\nmodels:\n  a: &base {source: a.gguf}\n  b: *base\n...\n",
        "models:\n  a:\n    source: a.gguf\n    draft: >\n      Be\n      brief.\n",
        "models:\n  a:\n    source: a.gguf\n    aliases:\n    - x\n    engine: auto",
    ],
)
def test_any_way_of_writing_the_file_can_be_edited(roost, text):
    FILE.write_text(text)
    before = load_catalogue(FILE).models
    for name in ("1e3", "no: #x"):
        roost("add", name, "new.gguf", "--force", "--set", "context={min: 512}")
    assert list(load_catalogue(FILE).models) == [*before, "1e3", "no: #x"]
    roost("rm", "1e3")
    roost("rm", "no: #x")
    assert load_catalogue(FILE).models == before
    assert ("# none" in text) == ("# none" in FILE.read_text())


@pytest.mark.parametrize(
    ("rest", "said"),
    [
        ("  b: {<<: *a}\n", "anchor"),
        ("profiles: {p: {model: a, max_tokens: 1, max_input_chars: 1}}", "profiles.p.model"),
    ],
)
def test_a_model_that_others_depend_on_stays(roost, rest, said):
    FILE.write_text(text := f"models:\n  a: &a {{source: a.gguf}}\n{rest}")
    assert said in roost("rm", "a", status=2)
    assert FILE.read_text() == text


def test_an_entry_that_shares_an_instance_is_listed_and_removed_by_itself(roost):
    FILE.write_text("models:\n  base: {source: a.gguf}\n  tuned: {source: a.gguf, lora: b.gguf}\n")
    assert [m["name"] for m in json.loads(roost("list", "--json"))["models"]] == ["base", "tuned"]
    roost("rm", "tuned")
    assert FILE.read_text() == "models:\n  base: {source: a.gguf}\n"


def test_add_reads_the_model_first_and_takes_a_folder(roost, tiny):
    assert "no such file" in roost("add", "typo.gguf", status=2)
    assert "did you mean 'context'" in roost("add", tiny, "--set", "contxt=512", status=2)
    assert not FILE.exists()
    Path("shelf").mkdir()
    Path("shelf/good.gguf").symlink_to(tiny)
    Path("shelf/bad.gguf").write_text("<html>")
    assert "bad was not added" in roost("add", "shelf", "--config", "conf/models.yaml")
    (good,) = load_catalogue("conf/models.yaml").models.values()
    assert Path(good.source).samefile(tiny)
    assert "already has 'good'" in roost("add", "shelf", "--config", "conf/models.yaml", status=2)


def test_rm_frees_conversions_and_never_the_users_files(roost, tmp_path):
    folders = [write_checkpoint(tmp_path / name) for name in ("kept", "gone")]
    own = {path: path.stat().st_size for folder in folders for path in folder.iterdir()}
    for name, folder in zip(("a", "twin", "b"), (folders[0], *folders), strict=True):
        roost("add", name, folder)
    made = {n: fetch(spec, "llama.cpp").path for n, spec in load_catalogue(FILE).models.items()}
    size = made["a"].stat().st_size
    FILE.write_text(FILE.read_text().partition("  b:")[0])
    listed = json.loads(roost("list", "--json"))
    assert [model["converted_bytes"] for model in listed["models"]] == [size, size]
    assert listed["disk"]["own_bytes"] == sum(own.values()) / 2
    assert listed["disk"]["unused_bytes"] == made["b"].stat().st_size
    assert "roost rm --unused" in roost("list")
    roost("rm", "--unused", "twin")
    assert made["a"].exists() and not made["b"].exists()
    assert json.loads(roost("rm", "a", "--json"))["freed_bytes"] == size
    assert not made["a"].exists()
    assert {path: path.stat().st_size for path in own} == own


def test_downloads_go_only_when_asked_and_list_never_calls_the_hub(roost, tiny, hub):  # noqa: F811
    content = tiny.read_bytes()
    hub.repos["org/repo"] = {"m-Q4_0.gguf": content, "m-Q8_0.gguf": content + bytes(32)}
    for name, quant in (("a", "Q4_0"), ("b", "Q8_0"), ("twin", "Q8_0")):
        roost("add", name, f"hf://org/repo:{quant}", "--force")
    assert roost("list").count("not downloaded") == 3 and not hub.requests
    paths = {n: fetch(spec, "llama.cpp").path for n, spec in load_catalogue(FILE).models.items()}
    assert "roost rm --downloads hf://org/repo:Q4_0" in roost("rm", "a")
    assert paths["a"].exists()
    report = json.loads(roost("rm", "--downloads", "hf://org/repo:Q4_0", "twin", "--json"))
    assert report["freed_bytes"] == len(content)
    assert not paths["a"].exists() and paths["b"].exists()
    assert fetch(catalogue_of(["hf://org/repo:Q4_0"]).models["repo:Q4_0"], "llama.cpp")


def test_version(roost, capsys):
    with pytest.raises(SystemExit) as raised:
        roost("--version")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert raised.value.code == 0
    assert capsys.readouterr().out == f"roost {declared['project']['version']}\n"
