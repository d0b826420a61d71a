"""A store that Ollama made is imported, and Roost then gives Ollama's greedy text.

ROOST_TEST_OLLAMA names the `ollama` program.
"""

import contextlib
import json
import os
import subprocess
import urllib.request

import pytest

from placement.config.catalogue import ModelSpec
from placement.models.store.fetching import fetch
from tests.support.models import SMOL, minilm_gguf
from tests.support.running import Roost, eventually, free_port

pytestmark = pytest.mark.optin
MODELFILES = {
    "plain": "",
    "me/pirate:v2": 'SYSTEM "You are a pirate. Say arr."\nPARAMETER repeat_penalty 1.3\n'
    'PARAMETER num_ctx 1024\nPARAMETER num_predict 20\nPARAMETER stop "!"',
    "turns": 'TEMPLATE """{{ if .System }}{{ .System }}\n{{ end }}Q: {{ .Prompt }}\n'
    'A: The{{ .Response }}\n"""\nSYSTEM Answer briefly.\nPARAMETER stop "Q:"',
    "gathered": 'TEMPLATE """{{- $s := "" }}{{ range $i, $_ := .Messages }}'
    '{{- $last := eq (len (slice $.Messages $i)) 1 }}{{ if eq .Role "system" }}'
    '{{ $s = printf "%s%s\\n" $s .Content }}{{ continue }}{{ end }}<|im_start|>{{ .Role }}\n'
    '{{ $s }}{{ $s = "" }}{{ .Content }}<|im_end|>\n{{ if $last }}<|im_start|>assistant\n'
    '{{ end }}{{ end }}"""',
}
TALKS = [
    [("user", "What is the capital of France?")],
    [("user", "Tell me about the sea.")],
    [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", "Name a fruit.")],
]


def post(url, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, json.dumps(body).encode(), 120) as response:
        return json.load(response)


def messages(talk):
    return [{"role": role, "content": content} for role, content in talk]


@contextlib.contextmanager
def running_ollama(folder):
    program, address = os.environ["ROOST_TEST_OLLAMA"], f"127.0.0.1:{free_port()}"
    env = os.environ | {"HOME": str(folder), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_MODELS"] = str(folder / "store")

    def run(*arguments):
        return subprocess.run([program, *arguments], env=env, capture_output=True, text=True)

    with (folder / "ollama.log").open("w") as log:
        server = subprocess.Popen([program, "serve"], env=env, stdout=log, stderr=log)
    try:
        eventually(lambda: run("list").returncode == 0, 60)
        # With quantised weights, two llama.cpp builds round differently and diverge at ties.
        weights = fetch(ModelSpec(source=f"hf://{SMOL}"), "llama.cpp").path
        files = {name: f"FROM {weights}\n{text}" for name, text in MODELFILES.items()}
        for name, text in (files | {"embed": f"FROM {minilm_gguf()}"}).items():
            (folder / "Modelfile").write_text(f"{text}\nPARAMETER num_thread 1\n")
            created = run("create", name, "-f", folder / "Modelfile")
            assert created.returncode == 0, created.stderr
        yield f"http://{address}"
    finally:
        server.terminate()
        server.wait()


def test_an_imported_store_gives_ollamas_text(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "home"))
    cases = [(name, talk) for name in MODELFILES for talk in TALKS]
    limit = {name: None if "num_predict" in text else 24 for name, text in MODELFILES.items()}
    with running_ollama(tmp_path) as url:
        theirs = []
        for name, talk in cases:
            options = {"temperature": 0} | ({"num_predict": limit[name]} if limit[name] else {})
            body = {"model": name, "messages": messages(talk), "stream": False, "options": options}
            reply = post(f"{url}/api/chat", body)
            theirs.append((reply["prompt_eval_count"], reply["message"]["content"].strip()))
        (vector,) = post(f"{url}/api/embed", {"model": "embed", "input": "A hen"})["embeddings"]
    roost = Roost(tmp_path / "roost", {"models": {}})
    done = roost.command("import", tmp_path / "store", "--json")
    assert json.loads(done.stdout)["not_carried"] == [], done.stderr
    with roost:
        ours = []
        for name, talk in cases:
            reply = roost.openai.chat.completions.create(
                model=name, messages=messages(talk), temperature=0, max_tokens=limit[name]
            )
            ours.append((reply.usage.prompt_tokens, reply.choices[0].message.content.strip()))
        embedded = roost.openai.embeddings.create(model="embed:latest", input="A hen")
    print(*zip(theirs, ours, strict=True), sep="\n")
    assert ours == theirs
    assert embedded.data[0].embedding == pytest.approx(vector, abs=0.01)
