"""`roost import`. test_real_ollama.py compares its result with Ollama itself."""

import json
import sys
from pathlib import Path

import jinja2
import pytest

from placement.config.catalogue import load_catalogue
from roost.importing.go_template import Untranslatable, to_jinja
from tests.roost.importing.ollama_stores import CHATML, write_model

LIBRARY = "registry.ollama.ai/library"


def imported(roost, origin):
    """The catalogue that was written, and all that was said of each model."""
    notes = {}
    for note in json.loads(roost("import", origin, "--json"))["not_carried"]:
        notes[note["model"]] = f"{notes.get(note['model'], '')} {note['message']}"
    return load_catalogue("models.yaml"), notes


def test_an_ollama_store_is_used_in_place_with_its_settings(roost, tiny, tmp_path):
    store, weights = tmp_path / "ollama" / "models", tiny.read_bytes()
    params = {"temperature": 0.2, "num_ctx": 10**8, "num_predict": -1, "stop": ["a,b"], "tfs_z": 1}
    system = 'Say "arr": # always\n\tand 1e3 ☠'
    layers = {
        "system": system,
        "params": params,
        "template": CHATML,
        "messages": [],
        "license": "x",
    }
    write_model(store, f"{LIBRARY}/pirate/latest", model=weights, **layers)
    write_model(store, "hf.co/org/repo/Q8_0", model=weights, template="{{ .Tools }}")
    write_model(
        store, "registry.ollama.ai/me/mine/v2", model=weights, params={"num_gpu": 0}, adapter="x"
    )
    write_model(store, f"{LIBRARY}/far/cloud")
    write_model(store, f"{LIBRARY}/cut/latest", model=weights[:5000])
    write_model(store, f"{LIBRARY}/torn/latest").write_text('{"layers": [')
    write_model(store, f"{LIBRARY}/odd/latest").write_text(
        json.dumps({"layers": [{"mediaType": "model", "digest": "../../x"}]})
    )
    catalogue, notes = imported(roost, store.parent)
    assert set(catalogue.models) == {"pirate", "hf.co/org/repo:Q8_0", "me/mine:v2"}
    pirate = catalogue.models[catalogue.resolve("pirate:latest")]
    assert Path(pirate.source).parent == store / "blobs"
    assert (pirate.system, pirate.stop, pirate.max_tokens) == (system, ("a,b",), None)
    assert pirate.args["temp"] == 0.2 and pirate.context.max < 10**8
    assert Path(pirate.args["chat-template-file"]).read_text() == to_jinja(CHATML)
    assert catalogue.models["me/mine:v2"].device == "cpu"
    assert Path(catalogue.models["me/mine:v2"].lora[0].source).read_text() == "x"
    said = {"pirate": "tfs_z", "far:cloud": "cloud", "cut": "truncated", "torn": "damaged"}
    said |= {"odd": "not a SHA-256", "hf.co/org/repo:Q8_0": ".Tools"}
    assert notes.keys() == said.keys() and all(said[name] in notes[name] for name in said)
    assert "MESSAGE" in notes["pirate"]


def test_an_import_changes_nothing_that_the_file_has(roost, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    assert "no Ollama store" in roost("import", status=2)
    for name in ("a", "b"):
        write_model(tmp_path / "store", f"{LIBRARY}/{name}/latest", model=tiny.read_bytes())
    Path("models.yaml").write_text(mine := "models:\n  A: {source: mine.gguf}  # mine\n")
    assert "Would add 1 model" in roost("import", "--dry-run")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "models.yaml", "store"]
    assert Path("models.yaml").read_text() == mine
    assert "a: not imported" in roost("import")
    once = Path("models.yaml").read_text()
    assert once.startswith(mine) and "Added 0 models" in roost("import")
    assert Path("models.yaml").read_text() == once


TALK = [("system", "S"), ("user", "U1"), ("user", "U2"), ("assistant", "A"), ("user", "{{ U3 }}")]


@pytest.mark.parametrize(
    ("go", "prompt"),
    [
        (
            "{{ if .System }}[{{ .System }}] {{ end }}Q: {{ .Prompt }} A:",
            "[S] Q: U1\n\nU2 A:AQ: {{ U3 }} A:",
        ),
        ("{{ .Prompt }}>{{ if .Response }}{{ .Response }}.{{ end }}|", "U1\n\nU2>A.|{{ U3 }}>"),
        (
            '{{ $s := "" }}{{ range $i, $m := .Messages }}{{ if eq .Role "system" "x" }}'
            '{{ $s = printf "<%s>" $m.Content }}{{ continue }}{{ end -}} \n {{ $s }}{{ $s = "" }}'
            '{{ if eq (len (slice $.Messages $i)) 1 }}"}}{% end'
            "{{ else }}{{ .Role }}{{ end }}{{ end }}",
            '<S>userassistant"}}{% end',
        ),
    ],
)
def test_a_go_template_writes_the_same_prompt_as_jinja(go, prompt):
    template = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).from_string(to_jinja(go))
    assert template.render(messages=[{"role": r, "content": c} for r, c in TALK]) == prompt


@pytest.mark.parametrize(
    "go",
    [
        *("{{ .Think }}", "{{ json .System }}", "{{ currentDate }}", "{{ .System | len }}"),
        *("{{ if .System }}", "{{ end }}", "{{ $x }}", "{{ .System"),
        *("{{ if .System }}" * 10_000, "{{ " + "(" * 10_000 + " }}"),
    ],
    ids=lambda go: go[:20],
)
def test_what_cannot_be_translated_is_refused(go):
    with pytest.raises(Untranslatable):
        to_jinja(go)


SWAP = """\
globalTTL: 300
startPort: 9000
apiKeys: [sk-secret]
macros:
  ctx: 4096
  server: >
    PROGRAM --port ${PORT} --api-key sk-secret
  common: "-c ${ctx} -fa on"
groups:
  always: {persistent: true, members: [embed]}
models:
  chat:
    macros: {ctx: 16384}
    cmd: |
      # ${not-a-macro} in a comment
      ${server} ${common} -np 2 \\
      -m "${env.SHELF}/a model.gguf" --mmproj mmproj.gguf -ngl 99
      -ctk q8_0 -ctv q8_0 --temp=0.6 --seed -1 --jinja --mlock
      --chat-template-kwargs '{"enable_thinking": false}'
    aliases: [gpt-4o, embed]
    env: ["GGML_X=1", "TOKEN=${env.SECRET}"]
    filters: {stripParams: top_p}
  embed:
    cmd: ${server} -hf org/${MODEL_ID}:Q8_0 --embeddings -ngl 0 -np many
    ttl: 0
  tuned:
    cmd: ${server} -m a.gguf --lora b.gguf --lora-scaled c.gguf:0.5
      --lora-scaled d.gguf 2 -ngl 20 --n-cpu-moe 4
    env: ["CUDA_VISIBLE_DEVICES=0,1"]
  batch:
    cmd: vllm serve org/repo --max-model-len 2048 --tensor-parallel-size 2 --enforce-eager
  Speech:
    cmd: whisper-server --port ${PORT} -m ggml-base.bin --inference-path /v1/audio/transcriptions
    checkEndpoint: /ready
    env: ["CUDA_VISIBLE_DEVICES=1", "A=b"]
  fixed: {cmd: "whisper-server --port 9001 -m ggml-base.bin"}
  unsized: {cmd: "server --port ${PORT} --model org/repo"}
  boxed: {cmd: "docker run --rm image -m /models/x.gguf"}
  loop: {macros: {a: "${a}${a}"}, cmd: "${a}"}
  unset: {cmd: "${server} -m ${env.NO_SUCH_VARIABLE}"}
"""


def test_a_llama_swap_config_becomes_keys_and_the_rest_is_listed(roost, tmp_path, monkeypatch):
    monkeypatch.setenv("SHELF", "/shelf")
    monkeypatch.setenv("SECRET", "sk-secret")
    (program := tmp_path / "llama-server").symlink_to(sys.executable)
    Path("swap.yaml").write_text(SWAP.replace("PROGRAM", str(program)))
    Path("ggml-base.bin").write_bytes(bytes(1000))
    catalogue, notes = imported(roost, "swap.yaml")
    chat, embed, tuned, batch, speech = catalogue.models.values()
    assert (chat.source, chat.projector) == ("/shelf/a model.gguf", f"{tmp_path}/mmproj.gguf")
    assert (chat.context.max, chat.slots, chat.kv_type, chat.idle_timeout) == (8192, 2, "q8_0", 300)
    assert chat.args == {
        "temp": 0.6,
        "seed": -1,
        "chat-template-kwargs": '{"enable_thinking": false}',
    }
    assert (chat.aliases, chat.env, chat.gpu_layers) == (("gpt-4o",), {"GGML_X": "1"}, None)
    assert (embed.source, embed.task, embed.device) == ("hf://org/embed:Q8_0", "embed", "cpu")
    assert embed.pinned
    assert (tuned.gpu_layers, tuned.cpu_moe, tuned.gpus) == (20, 4, (0, 1))
    scales = {Path(lora.source).name: lora.scale for lora in tuned.lora}
    assert scales == {"b.gguf": 1, "c.gguf": 0.5, "d.gguf": 2}
    assert (batch.source, batch.engine, batch.context.max) == ("hf://org/repo", "vllm", 2048)
    assert catalogue.engines["llama.cpp"].binary == program
    whisper = catalogue.engines[speech.engine]
    assert whisper.command[:5] == ("whisper-server", "--port", "{port}", "-m", "{model}")
    assert (whisper.health, whisper.env, speech.gpus) == ("/ready", {"A": "b"}, (1,))
    assert speech.source == f"{tmp_path}/ggml-base.bin" and speech.memory.gpu
    assert json.loads(roost("list", "--json"))["models"][-1]["bytes"] == 1000
    said = {
        "Speech": ["`memory` is a guess"],
        "fixed": ["{port}"],
        "unsized": ["no model file"],
        "chat": ["mlock", "api-key", "filters", "alias embed", "env.TOKEN", "not on this machine"],
        "embed": ["`slots` is left out"],
        "batch": ["tensor-parallel-size"],
        "boxed": ["docker"],
        "loop": ["limit"],
        "unset": ["NO_SUCH_VARIABLE"],
        None: ["apiKeys", "groups"],
    }
    assert [word for name in said for word in said[name] if word not in notes[name]] == []
    assert "sk-secret" not in repr(notes) + Path("models.yaml").read_text()


def test_another_kind_of_file_is_named(roost, tmp_path):
    Path("mine.yaml").write_text("models: {a: {source: a.gguf}}")
    assert "not a llama-swap config" in roost("import", "mine.yaml", status=2)
    assert "roost add" in roost("import", tmp_path, status=2)
